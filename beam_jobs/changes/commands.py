"""The command line of the changes. Each imports its work when it runs, and Beam only if it needs it."""

import argparse
import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from beam_jobs.launch import flags
from prebatch import cli, storage

if TYPE_CHECKING:
    from beam_jobs.changes.finishing import Outcome


def add(commands: cli.Commands) -> None:
    def command(name: str, run: Callable[[argparse.Namespace], "Outcome"], text: str) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
        parser.add_argument("dataset", metavar="DIR", help="a dataset's folder or URL")
        parser.set_defaults(run=lambda arguments: _report(run, arguments))
        return parser

    label = command("label", _label, "relabel a dataset in place: a new teacher, table, list or threshold")
    flags.add_set(label, "set `labelled`, `pseudo_labels.KEY` or `depends`; the others stay as they are")
    label.add_argument("--force", action="store_true", help="run the teacher again, even if its predictions are kept")
    flags.add_runner(label)

    append = command("append", _append, "add rows to a dataset, by its own recipe")
    flags.add_input(append)
    append.add_argument("--skip-stored", action="store_true", help="pass over the rows that the dataset has")
    append.add_argument("--table", metavar="FILE", help="the new rows' values for columns that `annotate` added")
    flags.add_set(append, "set a recipe key for this input")
    flags.add_runner(append)

    annotate = command("annotate", _annotate, "add or replace columns, from a table with a `key` column")
    annotate.add_argument("--table", required=True, metavar="FILE", help="a table: a file, folder or glob")
    flags.add_set(annotate, "give a column a role, as with roles.sam=mask, or say how the table is read")
    flags.add_runner(annotate)

    remove = command("remove", _remove, "remove rows from a dataset, by their keys")
    remove.add_argument("--keys", required=True, metavar="FILE", help="one key a line, or a JSON list")
    flags.add_runner(remove)

    derive = command("derive", _derive, "store what a function or a model gives for each row, as columns")
    derive.add_argument("--function", required=True, metavar="FILE.py:NAME", help="it returns a callable on batches")
    flags.add_set(derive, "set `reads`, `online`, `batch_size`, `depends` or `roles.NAME`")
    derive.add_argument("--force", action="store_true", help="compute every row again")
    flags.add_runner(derive)

    select = command("select", _select, "show only the rows that meet a condition")
    which = select.add_mutually_exclusive_group(required=True)
    which.add_argument("--where", metavar="CONDITION", help="such as 'score >= 3'; it replaces the one before")
    which.add_argument("--all", action="store_true", help="show all rows again")
    flags.add_runner(select)

    compact = command("compact", _compact, "delete removed rows and earlier versions")
    compact.add_argument("--drop-hidden", action="store_true", help="also delete the rows that are only hidden")
    flags.add_runner(compact)

    dropped = commands.add_parser("dropped", help="list the records that were filtered, by key and reason")
    dropped.add_argument("dataset", metavar="DIR", help="a dataset's folder or URL")
    dropped.add_argument("--json", action="store_true", help="print a JSON list instead of text")
    dropped.add_argument("--version", type=int, metavar="N", help="an earlier version of the dataset")
    dropped.set_defaults(run=_dropped)
    for parser in (annotate, remove, derive, select, dropped):
        parser.add_argument("--split", action="append", default=[], metavar="NAME", help="only this split; may repeat")


def _report(run: Callable[[argparse.Namespace], "Outcome"], arguments: argparse.Namespace) -> None:
    from prebatch.report import summary

    started = time.monotonic()
    manifest, is_changed, warnings = run(arguments)
    if is_changed:
        size = summary.size_text(manifest.history[-1]["bytes_written"])
        print(f"Wrote version {manifest.version} ({size}) in {time.monotonic() - started:,.0f} s:", end=" ")
    else:
        print(f"Nothing to change in version {manifest.version}:", end=" ")
    print(summary.as_text(storage.absolute(arguments.dataset), manifest, columns=False), flush=True)
    for warning in warnings:
        cli.warn(warning)


def _running(arguments: argparse.Namespace) -> dict[str, Any]:
    return {"runner_config": arguments.runner_config, "beam_flags": arguments.beam_flags, "show_progress": True}


def _label(arguments: argparse.Namespace) -> "Outcome":
    from beam_jobs.changes.labelling import label

    return label(arguments.dataset, flags.settings(arguments.set), force=arguments.force, **_running(arguments))


def _append(arguments: argparse.Namespace) -> "Outcome":
    from beam_jobs.changes.appending import append

    options = {"skip_stored": arguments.skip_stored, "table": arguments.table, **_running(arguments)}
    return append(arguments.dataset, arguments.input, flags.settings(arguments.set), **options)


def _annotate(arguments: argparse.Namespace) -> "Outcome":
    from beam_jobs.changes.annotating import annotate

    return annotate(
        arguments.dataset, arguments.table, flags.settings(arguments.set), splits=arguments.split, **_running(arguments)
    )


def _remove(arguments: argparse.Namespace) -> "Outcome":
    from beam_jobs.changes.removing import remove

    return remove(arguments.dataset, arguments.keys, splits=arguments.split, **_running(arguments))


def _compact(arguments: argparse.Namespace) -> "Outcome":
    from beam_jobs.changes.compacting import compact

    return compact(arguments.dataset, drop_hidden=arguments.drop_hidden, **_running(arguments))


def _derive(arguments: argparse.Namespace) -> "Outcome":
    from beam_jobs.changes.deriving import derive

    options = {"splits": arguments.split, "force": arguments.force, **_running(arguments)}
    return derive(arguments.dataset, arguments.function, flags.settings(arguments.set), **options)


def _select(arguments: argparse.Namespace) -> "Outcome":
    from beam_jobs.changes.selecting import select

    return select(arguments.dataset, arguments.where, splits=arguments.split, **_running(arguments))


def _dropped(arguments: argparse.Namespace) -> None:
    """A line for each record, also in JSON, so that no list is held whole."""
    from beam_jobs.changes.listing import dropped
    from prebatch.report.summary import printable

    records = dropped(arguments.dataset, splits=arguments.split, version=arguments.version)
    if arguments.json:
        print("[", end="")
        for number, record in enumerate(records):
            separator = ",\n" if number else "\n"
            print(separator + json.dumps(record._asdict()), end="")
        print("\n]")
        return
    for record in records:
        if record.benchmark:
            match = f"matches {record.kept} in {record.kept_split}" if record.kept else f"matches {record.benchmark}"
        else:
            match = f"kept {record.kept} in {record.kept_split}" if record.kept else ""
        cells = [record.split, record.key, record.reason, *filter(None, (match, record.detail))]
        cells += (f"{name}={value}" for name, value in (record.columns or {}).items())
        print("\t".join(printable(cell).replace("\t", "\\t").replace("\n", "\\n") for cell in cells))
