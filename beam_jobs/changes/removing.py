"""`prebatch remove`: hides rows for good, by their keys."""

import os
from collections.abc import Iterable, Sequence

from beam_jobs.changes import finishing, opening
from beam_jobs.changes.finishing import Outcome
from beam_jobs.changes.opening import Path
from beam_jobs.formats import keylists
from beam_jobs.launch.executors import RunOptions
from prebatch import storage
from prebatch.errors import InputError, UsageError
from prebatch.table import select

_KEYS_SHOWN = 3


def remove(
    dataset: Path,
    keys: Path | Iterable[str | int],
    *,
    splits: Sequence[str] = (),
    runner_config: Path = "local",
    beam_flags: Sequence[str] = (),
    show_progress: bool = False,
) -> Outcome:
    """Takes rows out of a dataset, as `prebatch remove` does. `compact` then deletes their bytes.

    Args:
        dataset: The dataset's folder or URL.
        keys: A file that lists the rows' keys, or the keys themselves. Dropped records' keys count too.
        splits: Which splits' rows are meant. Needed only where a key names a row in each of several.
        runner_config: Where documents are packed anew: the name of a runner's settings, or a YAML file.
        beam_flags: Further flags for Beam.
        show_progress: Whether to show progress.

    Example:
        remove("built", ["cat/17.jpg"])
    """
    if isinstance(keys, str | os.PathLike):
        if storage.stat(url := storage.absolute(keys)) is None:
            raise UsageError(f"There is no list of keys at {url}.")
        listed = keylists.read_keys(url)
    else:
        url = ""
        listed = list(dict.fromkeys(map(str, keys)))
    with opening.changing(dataset, RunOptions(runner_config, beam_flags, show_progress)) as change:
        sources = change.sources_of(splits)
        matches = select.remove(change, sources, listed)
        if not splits:
            matches.refuse_shared()
        if len(unmatched := matches.unmatched()):
            if url:
                keylists.refuse_padded(url, (listed[line] for line in unmatched))
            shown = ", ".join(repr(listed[line][:100]) for line in unmatched[:_KEYS_SHOWN])
            if len(unmatched) == len(listed):
                key = change.files.first_key(change.stored_of(sources)[0])
                raise InputError(
                    f"No row has any of the keys to remove, such as {shown}. The dataset's look like {key!r}."
                )
            change.warnings.append(f"No row has {len(unmatched):,} of the {len(listed):,} keys, such as {shown}.")
        return finishing.finish(change, {"command": "remove", "keys": url or None, "listed": len(listed)})
