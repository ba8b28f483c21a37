"""The CPU cost of one ranged request to a server on loopback, beside `http.client` reading into a reused buffer."""

import argparse
import contextlib
import functools
import http.client
import multiprocessing
import os
import pathlib
import statistics
import tempfile
from collections.abc import Callable

from benchmarks.measure import cpu_seconds
from benchmarks.servers import file_server
from prebatch import storage
from prebatch.storage.session import Policy, Session

SIZES = {"128 KiB": 128 << 10, "512 KiB": 512 << 10, "6 MiB": 6 << 20}
ROUND_BYTES = 64 << 20


def bare(connection: http.client.HTTPConnection, buffer: memoryview) -> None:
    connection.request("GET", "/file", headers={"Range": f"bytes=0-{len(buffer) - 1}"})
    connection.getresponse().readinto(buffer)


def cost(request: Callable[[], object], count: int) -> float:
    return cpu_seconds(lambda: [request() for _ in range(count)]) / count


def report(port: int, rounds: int) -> None:
    print("| Range | `read_into`, µs | x `http.client` | Target |\n|---|---|---|---|")
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection, Session(Policy()).applied():
        for name, size in SIZES.items():
            buffer = memoryview(bytearray(size))
            count = ROUND_BYTES // size
            ours = functools.partial(storage.read_into, f"http://127.0.0.1:{port}/file", 0, buffer)
            pairs = [
                (cost(ours, count), cost(functools.partial(bare, connection, buffer), count)) for _ in range(rounds)
            ]
            ratio = statistics.median(first / second for first, second in pairs)
            seconds = statistics.median(first for first, _ in pairs)
            print(f"| {name} | {seconds * 1e6:.0f} | {ratio:.2f} | at most 1.5 |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=41)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder, file_server(folder) as server:
        pathlib.Path(folder, "file").write_bytes(os.urandom(max(SIZES.values())))
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            report(server.server_port, rounds)
        finally:
            process.terminate()
            process.join()


if __name__ == "__main__":
    main()
