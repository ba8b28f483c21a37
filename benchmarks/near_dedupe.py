"""Builds texts with and without `near_dedupe`, at two sizes and beside datatrove. The difference is the cost."""

import argparse
import json
import pathlib
import shutil
import tempfile
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import prebatch
from benchmarks import measure
from benchmarks.peers.client import REPOSITORY

_NEAR = "--set", "near_dedupe=text"
_WORDS = 50_000
_DOCUMENTS_AT_ONCE = 1_000
_COPIES = 0.1  # The share of documents that are copies.
_EDITS = 0.005  # The share of a copy's words that differ.

# Its first three stages, in one process. The fourth would write the texts, as a build does with or without the key.
_DATATROVE = """
import json, sys, time
from datatrove.data import Document
from datatrove.pipeline.dedup.minhash import MinhashDedupBuckets, MinhashDedupCluster, MinhashDedupSignature
from pathlib import Path
path, folder = sys.argv[1:]
documents = [Document(json.loads(line)["text"], str(number)) for number, line in enumerate(open(path))]
signing = MinhashDedupSignature(folder + "/signatures")
signing.get_shingles("Loads the tokenizer before the clock starts.")
started = time.process_time()
signing.run(documents)
for band in range(14):
    MinhashDedupBuckets(folder + "/signatures", folder + "/pairs").run(None, band, 14)
MinhashDedupCluster(folder + "/pairs", folder + "/dropped").run(None, 0, 1)
print(time.process_time() - started, sum(file.stat().st_size for file in Path(folder, "dropped").glob("*.remove")) // 4)
"""


def _documents(size: float, length: int) -> Iterator[str]:
    """Made-up words by Zipf's law."""
    random, letters = np.random.default_rng(0), list("etaoinshrdlucmfwyp")
    words = pa.array(["".join(random.choice(letters, 2 + number.bit_length() // 3)) for number in range(_WORDS)])
    offsets = pa.array(np.arange(_DOCUMENTS_AT_ONCE + 1) * length, pa.int32())
    while size > 0:
        chosen = (_WORDS ** random.random((_DOCUMENTS_AT_ONCE, length))).astype(int) - 1
        copies = int(_COPIES * _DOCUMENTS_AT_ONCE)
        chosen[:copies] = np.where(random.random((copies, length)) < _EDITS, chosen[:copies], chosen[-copies:])
        texts = pc.binary_join(pa.ListArray.from_arrays(offsets, words.take(chosen.ravel())), " ")
        yield from texts.to_pylist()
        size -= texts.nbytes


def _write(path: pathlib.Path, texts: Iterator[str]) -> float:
    """Returns the megabytes."""
    with path.open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    return path.stat().st_size / 1e6


def _build(path: pathlib.Path, *settings: str) -> tuple[measure.Usage, int]:
    """With the number of rows that it dropped."""
    output = path.with_name("built")
    usage = measure.run_watched([*measure.PREBATCH, "build", "table", "--input", path, "--output", output, *settings])
    dropped = sum(prebatch.open(output).manifest.splits["train"].filtered.values())
    shutil.rmtree(output)
    return usage, dropped


def _beside_datatrove(path: pathlib.Path, python: str) -> str:
    plain, _ = _build(path)
    ours, dropped = _build(path, *_NEAR)
    added = ours.cpu - plain.cpu
    printed = measure.run_watched([python, "-c", _DATATROVE, path, path.with_name("peer")]).output
    seconds, theirs = map(float, printed.split()[-2:])
    return (
        f"| CPU added for {path.stat().st_size / 1e6:,.0f} MB ({added:.1f} s, dropping {dropped:,}), beside datatrove "
        f"({seconds:.0f} s, dropping {theirs:,.0f}) | {added / seconds:.3f} x | at most 0.1 x |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--megabytes", type=float, default=100, help="of the smaller text; the larger has ten times that"
    )
    parser.add_argument("--words", type=int, default=500, help="in a document")
    parser.add_argument(
        "--copies", type=int, default=1_000_000, help="of one text, in a build of their own; 0 for none"
    )
    parser.add_argument("--peer-python", default=REPOSITORY / ".cache/datatrove/bin/python", help="with datatrove")
    parser.add_argument("--peer-megabytes", type=float, default=30, help="of the text that both are timed on")
    options = parser.parse_args()
    print("| Measure | Figure | Target |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        path, peaks = pathlib.Path(scratch) / "train.jsonl", []
        _write(path, _documents(options.peer_megabytes * 1e6, options.words))
        print(_beside_datatrove(path, options.peer_python), flush=True)
        for size in (options.megabytes, 10 * options.megabytes):
            megabytes = _write(path, _documents(size * 1e6, options.words))
            (plain, _), (ours, dropped) = _build(path), _build(path, *_NEAR)
            added = ours.cpu - plain.cpu
            print(
                f"| CPU added to a build of {megabytes:,.0f} MB | {added:.1f} s, dropping {dropped:,} | |", flush=True
            )
            peaks.append((ours.peak_bytes / 1e9, plain.peak_bytes / 1e9))
        (small, plain_small), (large, plain_large) = peaks
        print(
            f"| Memory at ten times {options.megabytes:g} MB | {large / small:.2f} x, {large:.2f} GB | at most 1.3 x |"
        )
        print(f"| ... without `near_dedupe` | {plain_large / plain_small:.2f} x, {plain_large:.2f} GB | |", flush=True)
        if options.copies:
            _write(path, ("one text with all too many copies" for _ in range(options.copies)))
            flood, dropped = _build(path, *_NEAR)
            print(f"| Memory for {dropped:,} copies of one text | {flood.peak_bytes / 1e9:.2f} GB | |")


if __name__ == "__main__":
    main()
