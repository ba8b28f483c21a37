"""The flags of `prebatch show`, and the run that they describe."""

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import prebatch
from prebatch import storage
from prebatch.errors import UsageError
from prebatch.reader.dataset import Dataset
from prebatch.reader.source import BatchSource
from prebatch.report import summary

T = TypeVar("T")

_OF_A_RUN = ("batch_size", "seed", "weights", "by", "per", "where", "weighted")


def add_command(commands: Any) -> None:
    show = commands.add_parser("show", help="show the rows of a training step, or of given keys")
    show.add_argument("datasets", metavar="DIR", nargs="+", help="a dataset's folder or URL; several for a mix")
    which = show.add_mutually_exclusive_group(required=True)
    which.add_argument("--step", type=int, metavar="S", help="a step of ds.train, counted from 0")
    which.add_argument(
        "--key",
        action="extend",
        nargs="+",
        metavar="KEY",
        help="rows or documents by their keys, such as paths",
    )
    show.add_argument(
        "--batch-size", nargs="+", metavar="B", help="that run's batch size over all hosts, or as in 0:256 2000:1024"
    )
    show.add_argument("--seed", type=int, metavar="N", help="that run's seed (default: 0)")
    show.add_argument("--weights", nargs="+", metavar="W", help="a mix's, as in 8,2 or 0:8,2 5000:4,6")
    show.add_argument("--by", choices=("rows", "tokens"), help="what a mix's weights share out (default: rows)")
    show.add_argument("--per", choices=("row", "batch"), help="how often a mix chooses a dataset (default: row)")
    for flag, name, text in (
        ("--split", "NAME", "the split to read (default: train)"),
        ("--version", "N", "the version that the run read"),
        ("--where", "CONDITION", "as given to ds.where"),
        ("--weighted", "WEIGHTS", "as given to ds.weighted: a column, a number or balanced"),
    ):
        show.add_argument(flag, action="append", metavar=name, help=f"{text}; once, or once for each DIR")
    show.add_argument("--html", metavar="FILE", help="write a page with pictures, in place of the text")
    show.add_argument(
        "--ops",
        nargs="?",
        const="",
        metavar="OPS",
        help="with --html, draw the rows after these ops or this preset (default: the recipe's online)",
    )
    show.set_defaults(run=_show)


def _show(arguments: argparse.Namespace) -> None:
    from prebatch.report import augmented, page, show

    if arguments.ops is not None and arguments.html is None:
        raise UsageError("--ops draws pictures, so it needs --html FILE.")
    datasets = _opened(arguments)
    seed = arguments.seed or 0
    chosen: show.RowsToShow | show.ChosenDocuments
    if arguments.key is None:
        if arguments.batch_size is None:
            raise UsageError("--step needs --batch-size: the global batch size of that run.")
        batch_size = _schedule("--batch-size", arguments.batch_size, int)
        source = _source(datasets, arguments)
        chosen = show.of_step(source, arguments.step, batch_size, seed)
    elif given := [name for name in _OF_A_RUN if getattr(arguments, name) is not None]:
        raise UsageError(f"Flags such as --{given[0].replace('_', '-')} go with --step. Leave them out beside --key.")
    elif len(datasets) > 1:
        raise UsageError("A key names a row of one dataset. Give --key one DIR.")
    else:
        chosen = show.of_keys(datasets[0], arguments.key)

    if arguments.html is None:
        for text in show.as_texts(chosen):
            print(summary.printable(text))
        return
    url = storage.absolute(arguments.html)
    for dataset in datasets:
        page.check_target(dataset.root, dataset.manifest, url)
    if arguments.ops is None:
        html = show.as_page(chosen)
    elif not isinstance(chosen, show.RowsToShow):
        raise UsageError("--ops draws images, and these are documents. Leave it out.")
    elif arguments.key is None:
        batch = augmented.of_step(source, arguments.step, batch_size, seed)
        html = augmented.as_page(chosen.title, source, batch, arguments.ops, seed)
    else:
        batch = augmented.of_keys(datasets[0], chosen.counters["_index"])
        html = augmented.as_page(chosen.title, datasets[0], batch, arguments.ops, seed)
    storage.write(url, html.encode())
    print(summary.printable(chosen.title))
    print(f"Wrote {summary.printable(url)}", file=sys.stderr)


def _opened(arguments: argparse.Namespace) -> list[Dataset]:
    datasets = []
    for path, split, version in zip(
        arguments.datasets, _for_each(arguments, "split"), _for_each(arguments, "version"), strict=True
    ):
        number = _parsed("--version", version, int) if version else None
        dataset = prebatch.open(path, split or "train", version=number)
        if arguments.key is None and dataset.is_version_in_doubt:
            raise UsageError(
                f"{dataset.root} has been changed since its build, and step {arguments.step:,} can have other rows in "
                f"each version. Add the --version that the run read. The latest is --version {dataset.version}, and "
                "`prebatch history` lists them."
            )
        datasets.append(dataset)
    return datasets


def _source(datasets: Sequence[Dataset], arguments: argparse.Namespace) -> BatchSource:
    """What the run trained on."""
    parts: list[Any] = []
    for dataset, condition, weights in zip(
        datasets, _for_each(arguments, "where"), _for_each(arguments, "weighted"), strict=True
    ):
        rows = dataset.where(condition) if condition else dataset
        is_number = weights.replace(".", "", 1).isdecimal() and weights not in rows.spec
        parts.append(rows.weighted(float(weights) if is_number else weights) if weights else rows)
    if arguments.weights is None:
        if len(parts) > 1 or arguments.by or arguments.per:
            raise UsageError("A mix needs --weights: one for each DIR, as in --weights 0.8,0.2.")
        return parts[0]
    is_schedule = any(":" in word for word in arguments.weights)
    words = arguments.weights if is_schedule else [",".join(word.strip(",") for word in arguments.weights)]
    shares = _schedule("--weights", words, lambda text: [float(part) for part in text.split(",")])
    by, per = arguments.by or "rows", arguments.per or "row"
    return prebatch.mix(parts, shares, by=by, per=per, same_classes=False, same_tokenizer=False)


def _for_each(arguments: argparse.Namespace, name: str) -> list[str]:
    """A flag's value for each dataset, or "" where there is none."""
    values = getattr(arguments, name) or [""]
    count = len(arguments.datasets)
    if len(values) not in (1, count):
        raise UsageError(f"--{name} was given {len(values)} times. Give it once, or once for each DIR.")
    return values * (count // len(values))


def _schedule(flag: str, words: Sequence[str], parse: Callable[[str], T]) -> dict[int, T]:
    """Each word is STEP:VALUE, or a VALUE from step 0."""
    by_step = {}
    for word in words:
        step, _, value = word.rpartition(":")
        by_step[_parsed(flag, step or "0", int)] = _parsed(flag, value, parse)
    if len(by_step) < len(words):
        raise UsageError(f"{flag} has two values for one step. Write a schedule as 0:VALUE STEP:VALUE.")
    return by_step


def _parsed(flag: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text)
    except ValueError:
        raise UsageError(f"{flag} cannot take {text!r:.80}. See `prebatch show --help`.") from None
