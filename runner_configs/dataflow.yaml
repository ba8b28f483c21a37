# Google Cloud Dataflow. Add --project, --region and --temp_location after `--`, or in a copy of this file.
# Keys are Beam's pipeline options.
runner: DataflowRunner
machine_type: n2-standard-8  # 4 GB a core. A core that writes a shard holds a little more than its size.
disk_size_gb: 100  # The image is several gigabytes, and each core spools an upload of up to 256 MB.
max_num_workers: 50
