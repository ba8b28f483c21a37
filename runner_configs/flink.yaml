# A Flink job server, with a pool of Python workers beside each task manager. `make flink` starts both here.
# Keys are Beam's pipeline options; flags after `--` override them.
runner: PortableRunner
job_endpoint: localhost:8099
environment_type: EXTERNAL
environment_config: localhost:50000
parallelism: 2
sdk_worker_parallelism: 2  # Python processes for each task manager.
# Keeps those processes between stages; starting one takes seconds.
environment_cache_millis: 60000
