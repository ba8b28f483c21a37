import argparse
import contextlib
import signal

from runner_configs.flink_server import running

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Runs Flink on this machine for `--runner-config flink`.")
    parser.add_argument("jars", help="the folder of the job server's jars")
    parser.add_argument("--job-port", type=int, default=8099)
    parser.add_argument("--pool-port", type=int, default=50000)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        running(arguments.jars, arguments.job_port, arguments.pool_port) as server,
    ):
        print(f"Flink takes jobs at localhost:{arguments.job_port}. Ctrl-C stops it.", flush=True)
        raise SystemExit(server.wait())
