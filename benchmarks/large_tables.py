"""Builds tables that are large in each way: one long file, repeated values, many columns and long rows."""

import argparse
import json
import pathlib
import tempfile
import time
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from beam_jobs import cutting
from beam_jobs.sources.tables.table import TableSource
from benchmarks import measure

_MEGABYTES = 286
_BLOCK_ROWS = 5000


def _blocks(megabytes: float) -> Iterator[pa.Table]:
    """Texts of 500 random letters, with a quote and a line break in each."""
    random = np.random.default_rng(0)
    for first in range(0, int(megabytes * 2**20 / 510), _BLOCK_ROWS):
        letters = random.integers(ord("a"), ord("z"), (_BLOCK_ROWS, 500), np.uint8)
        letters[:, 100], letters[:, 200] = ord('"'), ord("\n")
        texts = pa.array(letters.view("S500").ravel()).cast(pa.string())
        yield pa.table({"text": texts, "n": np.arange(first, first + _BLOCK_ROWS)})


def _long_file(path: pathlib.Path, scale: float) -> None:
    table = pa.concat_tables(_blocks(_MEGABYTES * scale))
    if path.suffix == ".csv":
        pyarrow.csv.write_csv(table, path)
    elif path.suffix == ".parquet":
        pq.write_table(table, path)
    else:
        with path.open("w") as file:
            for batch in table.to_batches():
                file.writelines(json.dumps(row) + "\n" for row in batch.to_pylist())


def _repeated(path: pathlib.Path, scale: float) -> None:
    texts = pa.DictionaryArray.from_arrays(np.zeros(int(16_000 * scale), np.int32), ["word " * 20_000])
    pq.write_table(pa.table({"body": texts}), path, store_schema=False)


def _wide(path: pathlib.Path, scale: float) -> None:
    values = np.random.default_rng(0).integers(0, 1000, (5000, int(2000 * scale)))
    table = pa.table({f"c{n}": column for n, column in enumerate(values)})
    (pq.write_table if path.suffix == ".parquet" else pyarrow.csv.write_csv)(table, path)


def _long_rows(path: pathlib.Path, scale: float) -> None:
    texts = (f"{n:4} " * 4_000_000 for n in range(max(int(40 * scale), 1)))
    if path.suffix == ".parquet":
        with pq.ParquetWriter(path, pa.schema({"body": pa.string()})) as writer:
            for text in texts:
                writer.write_table(pa.table({"body": [text]}))
        return
    with path.open("w") as file:
        if path.suffix == ".csv":
            file.write("body\n")
            file.writelines(text + "\n" for text in texts)
        else:
            file.writelines(json.dumps({"body": text}) + "\n" for text in texts)


def _one_page(path: pathlib.Path, scale: float) -> None:
    """PyArrow's defaults put all forty in one page, which its reader decodes whole."""
    _long_rows(path, scale)
    pq.write_table(pq.read_table(path).combine_chunks(), path)


_CASES: dict[str, tuple[str, Callable[[pathlib.Path, float], None], list[str]]] = {
    "file": (f"One file of {_MEGABYTES} MiB", _long_file, ["csv", "jsonl", "parquet"]),
    "repeated": ("A text of 100 KB, 16,000 times", _repeated, ["parquet"]),
    "wide": ("5,000 columns of 2,000 rows", _wide, ["csv", "parquet"]),
    "rows": ("Forty rows of 20 MB", _long_rows, ["csv", "jsonl", "parquet"]),
    "page": ("Forty rows of 20 MB in one page", _one_page, ["parquet"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="a factor for the number of rows")
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=list(_CASES))
    parser.add_argument("--formats", nargs="+", default=["csv", "jsonl", "parquet"])
    options = parser.parse_args()
    print("| Table | Shares | Planning | Build | Peak memory | Target |\n|---|---|---|---|---|---|")
    for case in options.cases:
        title, write, formats = _CASES[case]
        for format in filter(options.formats.__contains__, formats):
            with tempfile.TemporaryDirectory() as folder:
                path = pathlib.Path(folder) / f"table.{format}"
                write(path, options.scale)
                started = time.process_time()
                (unit,) = TableSource().plan(str(path)).units
                shares = cutting.stretch_count(TableSource(), unit, unit.size)
                planning = time.process_time() - started
                arguments = ["build", "table", "--input", str(path), "--output", f"{folder}/built"]
                usage = measure.run_watched([*measure.PREBATCH, *arguments])
            target = "several shares" if case == "file" else "under 1 GB"
            figures = f"{shares} | {planning:.1f} s CPU | {usage.cpu:.0f} s CPU | {usage.peak_bytes / 1e9:.2f} GB"
            print(f"| {title}, {format} | {figures} | {target} |", flush=True)


if __name__ == "__main__":
    main()
