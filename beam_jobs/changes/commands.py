"""The command line of the changes. Each imports its work when it runs, and only `append` needs Beam."""

import argparse
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from beam_jobs.launch import flags
from prebatch import cli, storage

if TYPE_CHECKING:
    from beam_jobs.changes.change import Outcome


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
    append.add_argument("--skip-stored", action="store_true", help="pass over keys that the dataset has, undecoded")
    append.add_argument("--table", metavar="FILE", help="the new rows' values for columns that `annotate` added")
    flags.add_set(append, "set a recipe key for this input")
    flags.add_runner(append)

    annotate = command("annotate", _annotate, "add or replace columns, from a table with a `key` column")
    annotate.add_argument("--table", required=True, metavar="FILE", help="a table: a file, folder or glob")
    flags.add_set(annotate, "say how the table is read, as with columns.NAME.type=float32")

    remove = command("remove", _remove, "remove rows from a dataset, by their keys")
    remove.add_argument("--keys", required=True, metavar="FILE", help="one key a line, or a JSON list")
    for parser in (annotate, remove):
        parser.add_argument("--split", action="append", default=[], metavar="NAME", help="only this split; may repeat")

    flags.add_runner(command("compact", _compact, "rewrite a dataset without hidden rows, and delete earlier versions"))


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

    return annotate(arguments.dataset, arguments.table, flags.settings(arguments.set), splits=arguments.split)


def _remove(arguments: argparse.Namespace) -> "Outcome":
    from beam_jobs.changes.removing import remove

    return remove(arguments.dataset, arguments.keys, splits=arguments.split)


def _compact(arguments: argparse.Namespace) -> "Outcome":
    from beam_jobs.changes.compacting import compact

    return compact(arguments.dataset, **_running(arguments))
