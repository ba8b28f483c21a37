"""A Flink cluster on this machine: Beam's job server, and a pool that starts Python workers for it."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO

_START_SECONDS = 120
# Flink's serialisers reach into these parts of the JDK, which Java 17 closes.
_OPENED = ("lang", "net", "io", "nio", "util", "util.concurrent", "util.concurrent.atomic", "time")


@contextlib.contextmanager
def running(jars: str, job_port: int, pool_port: int, log: IO[str] | None = None) -> Iterator[subprocess.Popen[bytes]]:
    """Listens on loopback only. `jars` is the folder that `make flink-jars` fills."""
    with _worker_pool(pool_port):
        command = [
            "java",
            "-Xmx2g",
            "-XX:TieredStopAtLevel=1",  # Java only moves pointers here; compiling it further costs more than it saves.
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            *(f"--add-opens=java.base/java.{package}=ALL-UNNAMED" for package in _OPENED),
            *("-cp", os.path.join(jars, "*"), "org.apache.beam.runners.flink.FlinkJobServerDriver"),
            *("--job-host=localhost", f"--job-port={job_port}", "--artifact-port=0", "--expansion-port=-1"),
            "--flink-master=[local]",
        ]
        with subprocess.Popen(command, stdout=log, stderr=log) as server:
            try:
                _wait_for(job_port, server)
                yield server
            finally:
                server.terminate()


@contextlib.contextmanager
def _worker_pool(port: int) -> Iterator[None]:
    """Beam's own `worker_pool_main` would listen on every interface."""
    import grpc
    from apache_beam.portability.api import beam_fn_api_pb2_grpc
    from apache_beam.runners.worker.worker_pool_main import BeamFnExternalWorkerPoolServicer

    # The pool starts whatever `python` means, which must be this environment's.
    os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    pool, server = BeamFnExternalWorkerPoolServicer(use_process=True), grpc.server(ThreadPoolExecutor(4))
    beam_fn_api_pb2_grpc.add_BeamFnExternalWorkerPoolServicer_to_server(pool, server)
    server.add_insecure_port(f"localhost:{port}")
    server.start()
    try:
        yield
    finally:
        server.stop(None).wait()
        for worker in list(pool._worker_processes.values()):
            worker.kill()
            worker.communicate()


def _wait_for(port: int, server: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("localhost", port), 1):
            return
        time.sleep(0.2)
    raise RuntimeError("The Flink job server did not start. See its log.")
