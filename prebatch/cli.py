"""The commands that need only the reader, and the frame that the full command line adds its own to."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import prebatch
from prebatch import storage
from prebatch.errors import PrebatchError, describe
from prebatch.format import manifest as manifests
from prebatch.format.manifest import Manifest
from prebatch.format.verify import verify
from prebatch.report import history, show_command, summary

Commands = Any  # What `add_subparsers` returns has no public type.


class _Once(argparse.Action):
    """Stores a flag's value. argparse's own action would let a second value replace the first without a word."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        first = vars(namespace).setdefault("_first_values", {}).setdefault(self.dest, value)
        if first != value:
            parser.error(f"{flag} was given twice, as {first!r} and {value!r}. Give it once")
        setattr(namespace, self.dest, value)


class _Parser(argparse.ArgumentParser):
    """Also the parser of every command, whoever adds it."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for action in (None, "store"):
            self.register("action", action, _Once)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None, add_commands: Callable[[Commands], None] | None = None) -> int:
    parser = _Parser(prog="prebatch", description="Build shuffled, pre-batched datasets once; read them fast.")
    parser.add_argument("--version", action="version", version=f"prebatch {prebatch.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    if add_commands:
        add_commands(commands)
    _add_reader_commands(commands)
    history.add_command(commands)

    words = list(sys.argv[1:] if argv is None else argv)
    command = commands.choices.get(words[0]) if words else None
    runs_beam = command is not None and command.get_default("beam_flags") is not None
    cut = words.index("--") if runs_beam and "--" in words else len(words)
    arguments = parser.parse_args(words[:cut] or ["--help"])
    arguments.beam_flags = words[cut + 1 :]
    try:
        arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("\nInterrupted. The same command goes on from where this one stopped.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # As in `prebatch inspect DIR | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if os.environ.get("PREBATCH_DEBUG"):
            raise
        hint = "" if isinstance(error, PrebatchError | OSError) else " PREBATCH_DEBUG=1 shows more."
        print(f"error: {summary.printable(describe(error))}{hint}", file=sys.stderr)
        return 1
    return 0


def take_beam_flags(command: argparse.ArgumentParser) -> None:
    """Declares that the words after `--` reach this command as `arguments.beam_flags`."""
    command.set_defaults(beam_flags=[])
    command.epilog = "Flags after `--` override the runner config, Beam's or Slurm's, as in: -- --direct_num_workers=4"


def print_summary(root: str, manifest: Manifest, *, columns: bool) -> None:
    print(summary.as_text(root, manifest, columns=columns), flush=True)
    for warning in manifest.warnings:
        warn(warning)


def warn(text: str) -> None:
    print(f"WARNING: {summary.printable(text)}", file=sys.stderr)


def _add_reader_commands(commands: Commands) -> None:
    inspect = commands.add_parser("inspect", help="show a dataset's splits, counts and columns")
    inspect.add_argument("dataset", metavar="DIR", help="a dataset's folder or URL")
    inspect.add_argument("--json", action="store_true", help="print JSON instead of a table")
    inspect.add_argument("--html", metavar="FILE", help="also write a page with examples, plots and the recipe")
    inspect.set_defaults(run=_inspect)

    show_command.add_command(commands)

    check = commands.add_parser("verify", help="check every byte of a dataset")
    check.add_argument("dataset", metavar="DIR", help="a dataset's folder or URL")
    check.set_defaults(run=_verify)

    for command in (inspect, check):
        command.add_argument("--version", type=int, metavar="N", help="an earlier version of the dataset")


def _inspect(arguments: argparse.Namespace) -> None:
    root = storage.absolute(arguments.dataset)
    manifest = manifests.read(root, arguments.version)
    if arguments.json:
        print(json.dumps(summary.as_json(manifest), indent=2))
    else:
        print_summary(root, manifest, columns=True)
    if arguments.html is not None:
        from prebatch.report import page

        url = storage.absolute(arguments.html)
        page.write(root, manifest, url)
        print(f"Wrote {summary.printable(url)}", file=sys.stderr)


def _verify(arguments: argparse.Namespace) -> None:
    root = storage.absolute(arguments.dataset)
    manifest = manifests.read(root, arguments.version)
    total = manifest.total_bytes
    done = []

    def show(size: int) -> None:
        done.append(size)
        print(f"Checked {sum(done) / total:.0%}", end="\r", file=sys.stderr)

    verify(root, manifest, show if sys.stderr.isatty() else None)
    print(f"OK: {len(manifest.files):,} files, {summary.size_text(total)}, all match their checksums.")
