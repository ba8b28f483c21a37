"""The function that `prebatch derive` is given: its settings, how it is known again, and how a worker calls it."""

import dataclasses
import functools
import json
import shlex
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pydantic

from beam_jobs.labels.stored import overlays
from beam_jobs.labels.teacher import files as model_files
from beam_jobs.recipe import plugins
from beam_jobs.recipe.keys import Names, OpStrings
from beam_jobs.recipe.settings import Settings, SideFile
from beam_jobs.recipe.watched_files import WatchedFiles
from prebatch.errors import UsageError
from prebatch.format import manifest as manifests
from prebatch.format import roles
from prebatch.format.fingerprints import combined
from prebatch.reader.dataset import Dataset
from prebatch.reader.gather import Batch
from prebatch.table import functions
from prebatch.table.commit import Change
from prebatch.table.derive import Feeding
from prebatch.table.functions import WatchedBatch
from prebatch.table.state import Derivation


class DeriveKeys(Settings):
    """What `--set` takes. docs/building/deriving.md describes each."""

    reads: Names = []
    online: OpStrings = ""
    batch_size: pydantic.PositiveInt = 64
    depends: list[SideFile] = []
    roles: dict[str, str | None] = {}

    @pydantic.field_validator("depends", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


def described(location: str, keys: DeriveKeys) -> dict[str, Any]:
    """As a `Derivation` keeps it."""
    if isinstance(keys.online, dict):
        raise UsageError("online is one string of ops here. For other ops in another split, derive with --split.")
    roles.checked(keys.roles)
    settings = keys.model_dump(mode="json", exclude={"roles"}, exclude_defaults=True)
    return {"location": location, "code": model_files.identify(location, keys.depends).fingerprint, **settings}


def is_same(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    """Whether two described functions are to give the same values."""
    return all(ours.get(key) == theirs.get(key) for key in ("code", "online", "reads"))


def command(derivation: Derivation) -> str:
    """The one that makes its columns again."""
    words = ["prebatch", "derive", "DIR", "--function", derivation.function["location"]]
    for key in DeriveKeys.model_fields:
        if value := derivation.function.get(key):
            words += ["--set", f"{key}={value if isinstance(value, str) else json.dumps(value)}"]
    for source in derivation.sources or ():
        words += ["--split", source]
    return shlex.join(words)


def call_of(change: Change, derivation: Derivation) -> Feeding:
    """For a derivation that the dataset has. Refuses one whose code is gone or has changed."""
    function = derivation.function
    try:
        code = model_files.identify(function["location"], function.get("depends", ())).fingerprint
        problem = "" if code == function["code"] else f"{function['location']} has changed since it made them."
    except (UsageError, OSError) as error:
        problem = str(error)
    if problem:
        raise UsageError(
            f"Some rows need new values in {derivation.columns[0]!r}, so nothing was changed. {problem} "
            f"Run `{command(derivation)}` first, so that all rows have their values from the same code."
        )
    return new_call(change, function, ["key", *derivation.reads], is_watched=not function.get("reads"))


def new_call(change: Change, function: Mapping[str, Any], offered: list[str], *, is_watched: bool) -> Feeding:
    change.executor.needs({"--function": model_files.needed(function["location"])})
    own = _UsersFunction(function["location"], function.get("batch_size", 64), change.commit.generation)
    if function.get("online"):
        offered = [*offered, "height", "width"]  # Crops of a squeezed photo need them.
        splits = tuple((source, _split_like(change, source)) for source in change.sources_of(()))
        own = dataclasses.replace(own, ops=_StoredOps(function["online"], change.root, change.before.version, splits))
    identity = combined([function["code"], function.get("online"), function.get("reads")])
    files = WatchedFiles.of((), function["location"], function.get("depends", ()))
    return Feeding(own, identity, list(dict.fromkeys(offered)), is_watched, files.check)


def _split_like(change: Change, source: str) -> str:
    """The published split whose rows are stored as this source's are, squeezed or not."""
    is_squeezed = any(plan.whole_image and source in plan.sources for plan in change.state.splits.values())
    splits = change.before.splits
    return max(splits, key=lambda name: (splits[name].whole_image == is_squeezed, name == source))


class _StoredOps(NamedTuple):
    """Ops with the settings of a published version's splits."""

    text: str
    root: str
    version: int
    splits: tuple[tuple[str, str], ...]  # Each source, and the split whose settings it takes.


@functools.lru_cache(16)
def _online(ops: _StoredOps, source: str, run: str) -> Callable[[Batch], Batch]:
    dataset = Dataset(ops.root, manifests.read(ops.root, ops.version), dict(ops.splits)[source])
    return dataset.online(ops.text, training=False)


@dataclasses.dataclass(frozen=True)
class _UsersFunction:
    name: str
    rows_at_once: int
    run: str  # Each run loads it anew, since the weights may have changed in between.
    ops: _StoredOps | None = None

    def call(self, batch: Batch, source: str) -> Mapping[str, Any]:
        model, lock = functions.loaded_once((self.name, self.run), self._load)
        ops = self.ops and _online(self.ops, source, self.run)
        where = f"At record {batch['key'][0]}, or another of its batch."
        if ops and isinstance(batch, WatchedBatch):  # What ops read cannot be seen, and a label is seldom among it.
            plain = dict(dict.items(batch))
            batch.read.update(name for name in plain if name not in overlays.COLUMNS)
            batch = WatchedBatch(ops(plain), batch.read)
        elif ops:
            batch = ops(batch)
        with lock, functions.blaming(where):  # A user's model need not be safe for threads.
            return model(batch)

    def _load(self) -> tuple[Callable[[Batch], Any], threading.Lock]:
        make = plugins.load(self.name)
        with functions.blaming(f"While loading {self.name}."):
            model = make() if callable(make) else None
        if not callable(model):
            raise UsageError(
                f"{self.name} must take no arguments, and return a function from a batch to a dict of arrays."
            )
        return model, threading.Lock()
