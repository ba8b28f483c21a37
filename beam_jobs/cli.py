"""The full command line. Each command imports what it needs when it runs, so that `--help` answers at once."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

from beam_jobs.changes import commands as changes
from beam_jobs.launch import flags, supervisor
from prebatch import cli, storage
from prebatch.errors import unknown

_SUPERVISED = {"build", "label", "append"}  # Commands that run decoders or the user's code.


def main(argv: Sequence[str] | None = None) -> int:
    return cli.main(argv, _add_commands)


def run_and_exit() -> NoReturn:
    """The installed command. After a failure it does not wait for the local runner's other workers."""
    status = supervisor.supervised(main) if set(sys.argv[1:2]) & _SUPERVISED else main()
    if status:
        sys.stderr.flush()
        os._exit(status)
    sys.exit(0)


def _add_commands(commands: cli.Commands) -> None:
    build = commands.add_parser("build", help="build a dataset from raw files")
    build.description = "Decode raw files once, and store them shuffled. After a failure, the same command goes on."
    build.add_argument("recipe", metavar="RECIPE", help="how to read the input: one of `prebatch recipes`, or a file")
    flags.add_input(build)
    build.add_argument("--output", required=True, metavar="DIR", help="the dataset's folder or URL")
    flags.add_set(build, "change a key of the recipe, as in max_bad=10 or codecs.image=jpeg")
    flags.add_runner(build)
    build.add_argument("--overwrite", action="store_true", help="replace a different or damaged dataset in DIR")
    build.add_argument("--force", action="store_true", help="build from scratch, even if nothing seems to have changed")
    build.add_argument("--dry-run", action="store_true", help="estimate examples, bytes and time from a sample")
    build.set_defaults(run=_build)
    changes.add(commands)

    recipes = commands.add_parser("recipes", help="list the built-in recipes, or print one to copy")
    recipes.add_argument("name", nargs="?", metavar="NAME", help="the recipe to print, as YAML")
    recipes.set_defaults(run=_recipes)

    demo = commands.add_parser("demo", help="generate small archives, build them and read them back")
    demo.add_argument("--output", default="prebatch-demo", metavar="DIR", help="where to work (default: %(default)s)")
    demo.set_defaults(run=_demo)


def _build(arguments: argparse.Namespace) -> None:
    from beam_jobs import build

    started = time.monotonic()
    what = arguments.recipe, arguments.input, arguments.output, flags.settings(arguments.set)
    if arguments.dry_run:
        estimate, warnings = build.dry_run(*what)
        print(estimate, flush=True)
        for warning in warnings:
            cli.warn(warning)
        return
    outcome = build.build(
        *what,
        runner_config=arguments.runner_config,
        beam_flags=arguments.beam_flags,
        overwrite=arguments.overwrite,
        force=arguments.force,
        show_progress=True,
    )
    if outcome.manifest is None:
        print(f"Wrote the template {outcome.template}. It can run once; then repeat this command to tidy up.")
        return
    print("Already built:" if outcome.was_built_already else f"Built in {time.monotonic() - started:,.0f} s:", end=" ")
    cli.print_summary(storage.absolute(arguments.output), outcome.manifest, columns=False)


def _recipes(arguments: argparse.Namespace) -> None:
    from beam_jobs.recipe import yaml_files

    texts = yaml_files.built_in()
    if arguments.name is None:
        for name, text in texts.items():
            print(f"{name:<{max(map(len, texts))}}  {yaml_files.read_mapping(text, name)['description']}")
    elif arguments.name in texts:
        print(texts[arguments.name], end="")
    else:
        raise unknown("recipe", arguments.name, texts)


def _demo(arguments: argparse.Namespace) -> None:
    from beam_jobs import demo

    demo.run(arguments.output)


if __name__ == "__main__":
    run_and_exit()
