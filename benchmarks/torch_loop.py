"""What `prebatch.torch.train` costs over `ds.train`. Run it where PyTorch is installed."""

import argparse
import pathlib
import tempfile

import prebatch.torch
from benchmarks import loops


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=400, help="of each dataset")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    print("| Measure | Figure | Target |\n|---|---|---|")
    for title, shape in loops.SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            ds = loops.written(pathlib.Path(folder) / "rows", shape, arguments.megabytes << 20)
            plain = ds.train(loops.BATCH)
            loader = prebatch.torch.train(ds, loops.BATCH)
            with plain, loader:
                base, ratio = loops.compared(plain, loader, 4 * len(ds), arguments.rounds)
        figure = f"{ratio:.2f} x `ds.train`'s {base:.3g} µs"
        print(f"| `prebatch.torch.train`, CPU a row, {title} | {figure} | at most 1.1 x |", flush=True)


if __name__ == "__main__":
    main()
