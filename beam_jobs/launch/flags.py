"""The flags that several commands share."""

import argparse
from collections.abc import Sequence
from typing import Any

from prebatch import cli


def add_input(command: argparse.ArgumentParser) -> None:
    text = "a folder, archive, file, glob or URL; may repeat"
    command.add_argument("--input", required=True, action="append", metavar="PATH", help=text)


def add_set(command: argparse.ArgumentParser, text: str) -> None:
    text = f"{text}; VALUE is YAML; may repeat"
    command.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=text)


def add_runner(command: argparse.ArgumentParser) -> None:
    cli.take_beam_flags(command)
    text = "where to run: local (the default), slurm, flink, dataflow, or a YAML file of their settings"
    command.add_argument("--runner-config", default="local", metavar="NAME|FILE", help=text)


def settings(assignments: Sequence[str]) -> dict[str, Any]:
    """Reads each `--set`. Of two for one key the later counts, as scripts expect, but never without a word."""
    from beam_jobs.recipe import yaml_files

    overrides: dict[str, Any] = {}
    for key, value in map(yaml_files.parse_assignment, assignments):
        replaced = [name for name in overrides if f"{name}.".startswith(f"{key}.")]
        for earlier in replaced:
            dropped = overrides.pop(earlier)
            if dropped != value:
                cli.warn(f"--set {key}={value} replaces --set {earlier}={dropped}. To give several, write [a, b].")
        overrides[key] = value
    return overrides
