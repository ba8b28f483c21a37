"""What a launch on Dataflow needs beyond Beam's options: checks, the workers' packages, and the job's warnings."""

import contextlib
import logging
import os
import pathlib
import re
import sys
import urllib.parse
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from beam_jobs.recipe.settings import HUB
from beam_jobs.steps import versions
from prebatch import storage
from prebatch.errors import UsageError

_REQUIRED = {"project": "ID", "region": "REGION", "temp_location": "gs://BUCKET/tmp"}
_SETUP_FILE = pathlib.Path(__file__).parents[2] / "setup.py"
_REACH_S3 = "PREBATCH_WORKERS_REACH_S3"
_JOB_MESSAGE = re.compile(r"JOB_MESSAGE_(?:WARNING|ERROR): (.*)", re.DOTALL)


def check(options: Mapping[str, Any], files: Mapping[str, Sequence[str]]) -> None:
    """Left to itself, Beam would run `gcloud` for a region and create a bucket.

    `files` has all that workers must reach, by the flag or key that names it.
    """
    if missing := [f"--{name}={example}" for name, example in _REQUIRED.items() if not options[name]]:
        raise UsageError(f"Dataflow needs {' and '.join(missing)}. Add that after `--`, or to the runner config.")
    for name in ("temp_location", "staging_location"):
        if options[name] and not options[name].startswith("gs://"):
            raise UsageError(f"--{name} must be a folder in a bucket, such as gs://BUCKET/tmp, not {options[name]}.")
    for name, urls in files.items():
        for url in urls:
            _check_reach(name, url)
    try:
        probe = storage.join(storage.absolute(options["temp_location"]), f"prebatch-{uuid.uuid4().hex}")
        storage.write(probe, b"")
        storage.remove(probe)
    except OSError as error:
        raise UsageError(f"Cannot write to --temp_location={options['temp_location']}: {error}") from None
    if options["requirements_file"] and not os.path.isfile(options["requirements_file"]):
        raise UsageError(f"--requirements_file={options['requirements_file']} does not exist.")
    if not (_brings_prebatch(options) or options["setup_file"] or _SETUP_FILE.exists()):
        raise UsageError(
            "Dataflow's workers need prebatch. Pass --sdk_container_image with an image built from "
            "runner_configs/Dockerfile, or --setup_file with the setup.py of a checkout."
        )


def _check_reach(name: str, url: str) -> None:
    if storage.is_local(url):
        raise UsageError(
            f"Dataflow's workers cannot reach {url} ({name}). Put it in a bucket, or in the workers' image."
        )
    if url.startswith("s3://") and os.environ.get(_REACH_S3) != "1":
        raise UsageError(
            f"Dataflow's workers cannot reach {url} ({name}): they get none of your AWS credentials or settings. Use "
            f"gs://. If the bucket is public, or the workers' image signs in to it, set {_REACH_S3}=1."
        )


def installing_flags(options: Mapping[str, Any], files: Mapping[str, Sequence[str]], scratch: str) -> list[str]:
    """Has workers with no image of their own install prebatch, and the launcher's versions of its libraries."""
    if options["sdk_container_image"]:
        return []
    requirements = pathlib.Path(scratch, "requirements.txt")
    requirements.write_text(_requirements(options, files), "utf-8")
    flags = [f"--requirements_file={requirements}"]
    if not (options["requirements_file"] or options["requirements_cache"]):
        flags.append("--requirements_cache=skip")  # Workers download them, as they do prebatch's other needs.
    if _brings_prebatch(options) or not _SETUP_FILE.exists():
        return flags
    if not options["setup_file"]:
        return [*flags, f"--setup_file={_SETUP_FILE}"]
    if pathlib.Path(options["setup_file"]).resolve() != _SETUP_FILE.resolve():  # Beam takes only one.
        from apache_beam.runners.portability.stager import Stager

        flags.append(f"--extra_package={Stager._build_setup_package(str(_SETUP_FILE), scratch)}")
    return flags


def _brings_prebatch(options: Mapping[str, Any]) -> bool:
    """Whether the user has seen to it."""
    packages = [storage.name(package) for package in options["extra_packages"] or ()]
    is_packaged = any(re.match(r"prebatch-\d", name) for name in packages)
    return bool(options["sdk_container_image"]) or is_packaged or "prebatch" in _names(_own_requirements(options))


def _requirements(options: Mapping[str, Any], files: Mapping[str, Sequence[str]]) -> str:
    """The user's own, and a pin for each of our libraries that those leave out."""
    frameworks = ["tensorflow", "tensorflow_transform", "keras"]
    lines = _own_requirements(options)
    named = _names(lines)
    if any(location.startswith(HUB) for location in files.get("teacher", ())):
        frameworks.append("keras_hub")
        lines.append("safetensors")
    lines += [f"{name}=={version}" for name, version in versions.pins(frameworks).items() if name not in named]
    return "".join(f"{line}\n" for line in lines)


def _own_requirements(options: Mapping[str, Any]) -> list[str]:
    file = options["requirements_file"]
    return pathlib.Path(file).read_text("utf-8-sig").splitlines() if file else []


def _names(requirements: list[str]) -> set[str]:
    return {re.split(r"[^\w.-]", line.strip())[0].lower().replace("_", "-") for line in requirements}


class _JobWarnings(logging.Handler):
    """Prints each once. A worker's traceback is left out: if it ends the job, the worker's own message is shown."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = _JOB_MESSAGE.search(record.getMessage())
        if message and "Traceback" not in message[1] and message[1] not in self._shown:
            self._shown.add(message[1])
            tqdm.write(f"WARNING: Dataflow: {message[1]}", sys.stderr)


@contextlib.contextmanager
def showing_warnings() -> Iterator[None]:
    """Shows what the service says of a job, such as a quota that holds it back, while all other logs are off."""
    from apache_beam.runners.dataflow import dataflow_runner

    if logging.root.manager.disable < logging.WARNING:  # Beam's logs are on show.
        yield
        return
    logger = logging.getLogger(dataflow_runner.__name__)
    handler = _JobWarnings()
    logger.isEnabledFor = lambda level: level >= logging.WARNING  # type: ignore[method-assign]
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.propagate = True
        logger.removeHandler(handler)
        del logger.isEnabledFor


def announcement(options: Mapping[str, Any], job_id: str) -> str:
    query = urllib.parse.urlencode({"project": options["project"]})
    path = "/".join(urllib.parse.quote(name, safe="") for name in (options["region"], job_id))
    return f"Dataflow job {job_id}: https://console.cloud.google.com/dataflow/jobs/{path}?{query}"
