"""Checks a Dataflow launch up front. Left to itself, Beam would run `gcloud` for a region and create a bucket."""

import pathlib
import urllib.parse
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from prebatch import storage
from prebatch.errors import UsageError

_REQUIRED = {"project": "ID", "region": "REGION", "temp_location": "gs://BUCKET/tmp"}
_SETUP_FILE = pathlib.Path(__file__).parents[2] / "setup.py"


def extra_flags(options: Mapping[str, Any], files: Mapping[str, Sequence[str]]) -> list[str]:
    """`files` has all that workers must reach, by the flag or key that names it."""
    if missing := [f"--{name}={example}" for name, example in _REQUIRED.items() if not options[name]]:
        raise UsageError(f"Dataflow needs {' and '.join(missing)}. Add that after `--`, or to the runner config.")
    for name in ("temp_location", "staging_location"):
        if options[name] and not options[name].startswith("gs://"):
            raise UsageError(f"--{name} must be a folder in a bucket, such as gs://BUCKET/tmp, not {options[name]}.")
    for name, url in ((name, url) for name, urls in files.items() for url in urls if storage.is_local(url)):
        raise UsageError(
            f"Dataflow's workers cannot reach {url} ({name}). Put it in a bucket, or in the workers' image."
        )
    try:
        probe = storage.join(storage.absolute(options["temp_location"]), f"prebatch-{uuid.uuid4().hex}")
        storage.write(probe, b"")
        storage.remove(probe)
    except OSError as error:
        raise UsageError(f"Cannot write to --temp_location={options['temp_location']}: {error}") from None

    if any(options[name] for name in ("sdk_container_image", "setup_file", "extra_packages")):
        return []
    if not _SETUP_FILE.exists():
        raise UsageError(
            "Dataflow's workers need prebatch. Pass --sdk_container_image with an image built from "
            "runner_configs/Dockerfile, or --setup_file with the setup.py of a checkout."
        )
    return [f"--setup_file={_SETUP_FILE}"]


def announcement(options: Mapping[str, Any], job_id: str) -> str:
    query = urllib.parse.urlencode({"project": options["project"]})
    path = "/".join(urllib.parse.quote(name, safe="") for name in (options["region"], job_id))
    return f"Dataflow job {job_id}: https://console.cloud.google.com/dataflow/jobs/{path}?{query}"
