# A Flink job server, with a pool of Python workers beside each task manager. `make flink` starts both here.
# Keys are Beam's pipeline options; flags after `--` override them.
runner: PortableRunner
job_endpoint: localhost:8099
environment_type: EXTERNAL
environment_config: localhost:50000
number_of_execution_retries: 3  # Flink would otherwise end the job when one worker is lost.
execution_retry_delay: 1000
parallelism: 2
sdk_worker_parallelism: 2  # Python processes for each task manager.
# Keeps those processes between stages; starting one takes seconds.
environment_cache_millis: 60000
