"""The results as Markdown. A figure is the median of the rounds, with the least and the most in brackets."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from benchmarks.building import POOL
from benchmarks.programs import PROGRAMS
from benchmarks.reading import COPY, PIXELS
from benchmarks.rows import TITLES

Results = dict[str, dict[str, Any]]

_TRAINING = """\
Read raw 256 px photos in a shuffled order, crop at random, resize to 224 and flip, in batches of 128 as NumPy arrays;
for float32, also scale to -1..1. prebatch, FFCV and tf.data use their own ops. The others use bare OpenCV, with boxes
drawn beforehand and, where that is safe, a batch that is reused. Each first epoch was checked, untimed, for shapes,
types and colours, and to hold each row once. Figures are for whole epochs after it, from the page cache, in the setting
that cost the least CPU. CPU is that of all processes. Ratios are taken within a round."""

_READING = """\
Batches of 128, as NumPy arrays. Every reader's first epoch was checked, untimed, to hold each stored row once and
in a shuffled order. CPU is that of all processes. Ratios are taken within a round. Each peer stores a row as one raw
record, and is measured in the setting that cost it the least CPU. Warm figures are for whole epochs after the first.
Cold figures are for the first epoch, from opening to its end, after the files were dropped from the page cache; a
virtual machine's host may still cache them. They include start-up, which for FFCV is mostly compiling. No figure
includes imports. Memory is what reading adds, with its queues full and mapped files aside.
"tf.data, JPEGs" decodes and resizes as it reads, so it has only the images."""


def markdown(results: dict[str, Any]) -> str:
    parts = ["# Benchmarks", ", ".join(map(str, results["machine"].values())) + ". " + __doc__.partition(". ")[2]]
    if training := results.get("training"):
        parts += ["## The training loop", _TRAINING]
        for pixels, readers in training.items():
            count = max(reader.get("rows", 0) for reader in readers.values())
            parts += [f"### {PIXELS[pixels]}, {count:,} rows", _loop(readers), _tried(readers)]
    if reading := results.get("reading"):
        parts += ["## Reading alone", _READING]
        for kind, readers in reading.items():
            parts += [
                f"### {TITLES[kind]}, {readers[COPY]['rows']:,} rows",
                _warm(readers),
                _cold(readers),
                _tried(readers),
            ]
    if compared := [*(training or {}).values(), *(reading or {}).values()]:
        about = {name: each for readers in compared for name, each in readers.items() if "versions" in each}
        parts += ["## Formats and versions", _formats(about)]
    if resume := results.get("resume"):
        parts += ["## Resuming", _resume(resume)]
    if building := results.get("building"):
        parts += [
            "## Building, beside peers",
            "Whole commands with the same kernels. Only prebatch and TFDS shuffle.",
            _building(building),
        ]
    for name, program in PROGRAMS.items():
        if result := results.get("programs", {}).get(name):
            parts += [f"## {program.title}", *_printed(result)]
    return "\n\n".join(parts) + "\n"


def number(value: float) -> str:
    """Three significant digits, or all the whole ones."""
    return f"{value:,.{max(2 - math.floor(math.log10(abs(value))), 0) if value else 0}f}"


def spread(values: Sequence[float]) -> str:
    middle = number(statistics.median(values))
    return f"{middle} ({number(min(values))} to {number(max(values))})" if len(values) > 1 else middle


def figures(result: dict[str, Any], name: str) -> list[float]:
    return [each[name] for each in result.get("rounds", []) if name in each]


def ratios(values: Sequence[float], bases: Sequence[float]) -> list[float]:
    return [value / base for value, base in zip(values, bases, strict=False)]


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def cell(value: object) -> str:
        if isinstance(value, list):
            return spread(value) if value else ""
        return " ".join(str(value).replace("|", "/").split())

    lines = [[*row, *[""] * (len(head) - len(row))] for row in (head, ["---"] * len(head), *rows)]
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines)


def _by_name(head: Sequence[str], results: Results, row: Callable[[dict[str, Any]], Sequence[object]]) -> str:
    return _table(
        head, ([name, *([each["error"]] if "error" in each else row(each))] for name, each in results.items())
    )


def _median(result: dict[str, Any], name: str) -> list[float]:
    values = figures(result, name)
    return [statistics.median(values)] if values else []


def _printed(result: dict[str, str]) -> list[str]:
    text = result["printed"]
    is_markdown = "|---" in text or "| ---" in text
    return [f"`{result['command']}` {result.get('error', '')}".strip(), text if is_markdown else f"```\n{text}\n```"]


def _loop(readers: Results) -> str:
    def row(reader: dict[str, Any]) -> list[object]:
        cpu = figures(reader, "cpu_us")
        fastest = max(each["per_second"] for each in reader["settings"])
        return [cpu, ratios(cpu, figures(readers["prebatch"], "cpu_us")), _median(reader, "per_second"), [fastest]]

    head = "CPU µs an example", "x prebatch", "Examples a second", "The same in its fastest setting, once"
    return _by_name(["Reader", *head], readers, row)


def _warm(readers: Results) -> str:
    def row(reader: dict[str, Any]) -> list[object]:
        cpu = figures(reader, "cpu_us")
        against = (ratios(cpu, figures(readers[name], "cpu_us")) for name in (COPY, "prebatch"))
        medians = (_median(reader, name) for name in ("per_second", "first_batch_ms", "memory_mb"))
        return [cpu, *against, *medians, f"{reader['stored_bytes_per_example']:,.0f}"]

    head = "CPU µs an example", "x a memory copy", "x prebatch", "Examples a second", "First batch, ms", "Memory, MB"
    return _by_name(["Warm", *head, "Stored bytes an example"], readers, row)


def _cold(readers: Results) -> str:
    head = {
        "cold_cpu_us": "CPU µs an example",
        "cold_per_second": "Examples a second",
        "cold_first_batch_ms": "First batch, ms",
    }
    on_disk = {name: reader for name, reader in readers.items() if name != COPY}
    return _by_name(["Cold", *head.values()], on_disk, lambda reader: [figures(reader, name) for name in head])


def _tried(readers: Results) -> str:
    rows = []
    for name, reader in readers.items():
        for tried in reader.get("settings", []):
            setting = ", ".join(f"{key}={value}" for key, value in tried["setting"].items()) or "its defaults"
            measured = "yes" if tried["setting"] == reader["setting"] else ""
            rows.append([name, setting, [tried["cpu_us"]], [tried["per_second"]], measured])
    return _table(["Tried once, warm", "Setting", "CPU µs an example", "Examples a second", "Measured above"], rows)


def _formats(readers: Results) -> str:
    def row(reader: dict[str, Any]) -> list[object]:
        return [", ".join(map(" ".join, reader["versions"].items())), reader["format"]]

    return _by_name(["Reader", "Versions", "Format"], readers, row)


def _resume(resume: dict[str, Any]) -> str:
    start, resumed = figures(resume, "start_ms"), figures(resume, "resumed_ms")
    rows = [["Step 0", start], [f"Step {resume['step']:,}", resumed, ratios(resumed, start)]]
    return _table([f"A split of {resume['rows']:,} rows", "First batch, ms", "x step 0"], rows)


def _building(builders: Results) -> str:
    def further(builder: dict[str, Any], name: str) -> list[float]:
        return [(b[name] - a[name]) / (b["images"] - a["images"]) * 1e3 for a, b in builder.get("rounds", [])]

    def row(builder: dict[str, Any]) -> list[object]:
        wall = further(builder, "wall_s")
        by_size = list(zip(*builder["rounds"], strict=True))

        def medians(name: str) -> str:
            return " and ".join(number(statistics.median(run[name] for run in runs)) for runs in by_size)

        return [
            wall,
            *(ratios(wall, further(builders[name], "wall_s")) for name in (POOL, "prebatch")),
            further(builder, "cpu_s"),
            medians("wall_s"),
            medians("memory_mb"),
        ]

    sizes = " and ".join(f"{run['images']:,}" for run in builders[POOL].get("rounds", [[]])[0])
    head = (
        "Each further image, ms",
        "x the pool",
        "x prebatch",
        "Its CPU, ms",
        f"Seconds for {sizes}",
        "Peak memory, MB",
    )
    return _by_name(["Builder", *head], builders, row)
