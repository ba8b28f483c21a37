# This machine, on every core. Keys are Beam's pipeline options.
runner: FnApiRunner
direct_num_workers: 0  # One for each core.
