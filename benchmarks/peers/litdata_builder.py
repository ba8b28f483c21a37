"""Builds with LitData's `optimize`, a process on every core. It does not shuffle what it stores."""

import sys

import litdata

from benchmarks.peers import CORES, class_tars

if __name__ == "__main__":
    tar, output = sys.argv[1:]
    numbered = dict(enumerate(class_tars.units(tar)))

    def examples(number: int) -> object:  # Given a path, LitData would take it for a file to fetch.
        yield from class_tars.examples(numbered[number])

    litdata.optimize(
        examples, list(numbered), output_dir=output, chunk_bytes="64MB", num_workers=CORES, start_method="fork"
    )
    print(f"\nexamples: {len(litdata.StreamingDataset(output))}")
