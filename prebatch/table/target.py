"""A dataset that is written from a program's own rows: its options, its steps and its manifest."""

import dataclasses
import re
import uuid
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import prebatch
from prebatch import storage
from prebatch.errors import UsageError
from prebatch.execute import Step
from prebatch.format import roles as column_roles
from prebatch.format.fingerprints import fingerprint_of
from prebatch.format.manifest import Manifest
from prebatch.ops.by_split import check_stored
from prebatch.reader.hosts import whole_number
from prebatch.table.state import RowSet, SplitPlan, State
from prebatch.writer import class_names, cuts, encoders, folder, sequence
from prebatch.writer.accounts import Staged
from prebatch.writer.intake import Intake
from prebatch.writer.staging import Staging
from prebatch.writer.write_phase import Write, Written

_SPLIT_NAME = re.compile(r"(?!.*(\.\.|\.$|\.training$))\w[\w.-]{0,99}", re.ASCII)


def check_split_name(name: Any) -> None:
    if not isinstance(name, str) or not _SPLIT_NAME.fullmatch(name):
        raise UsageError(f"{name!r:.100} cannot name a split: use letters, digits, _, - and inner dots.")


@dataclasses.dataclass(frozen=True)
class Target:
    output: str
    splits: list[str]
    seed: int
    classes: list[str] | None
    codecs: dict[str, Any]
    stored_batch: int | None
    online: str | dict[str, Any]
    roles: dict[str, str]
    generation: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def of(
        cls,
        output: Any,
        splits: Iterable[str],
        seed: int,
        classes: Iterable[Any] | None,
        codecs: Mapping[str, Any] | None,
        stored_batch: int | None,
        online: str | Mapping[str, Any] | None,
        roles: Mapping[str, str | None] | None = None,
    ) -> "Target":
        """Checks the options before any row is read."""
        names = class_names.listed(classes)
        if not isinstance(codecs or {}, Mapping):
            raise UsageError(f"codecs maps a column to its codec, as in {{'image': 'jpeg'}}: not {codecs!r}.")
        for setting in (codecs or {}).values():
            encoders.encoder(setting)
        if stored_batch is not None:
            stored_batch = whole_number("stored_batch", stored_batch, 1)
            if stored_batch > cuts.MAX_STORED_BATCH:
                raise UsageError(f"stored_batch must be at most {cuts.MAX_STORED_BATCH:,}, not {stored_batch:,}.")
        online = dict(online) if isinstance(online, Mapping) else online or ""
        check_stored(online, "s4l")
        url = storage.absolute(output)
        seed = whole_number("seed", seed)
        declared = column_roles.checked({} if roles is None else roles)
        return cls(url, [], seed, names, dict(codecs or {}), stored_batch, online, declared).for_splits(splits)

    def for_splits(self, splits: Iterable[str]) -> "Target":
        names = list(splits)
        for name in names:
            check_split_name(name)
        if not names:
            raise UsageError("There is no split to write.")
        return dataclasses.replace(self, splits=names)

    @property
    def staging(self) -> Staging:
        return Staging(storage.join(self.output, folder.STAGING, self.generation))

    @property
    def write(self) -> Write:
        return Write(self.staging, self.output, self.generation, len(self.classes or ()))

    def intake(self, split: str, is_numbered: bool = True) -> Intake:
        return Intake(split, self.codecs, self.classes, is_numbered, self.roles)

    def steps(self) -> list[Step]:
        """From staged rows to written shards."""
        writing = sequence.keeping_all(self.write, dict.fromkeys(self.splits, self.stored_batch), cuts.SHARD_BYTES)
        return [self._with_fitting_roles, *writing] if self.roles else writing

    def _with_fitting_roles(self, staged: Staged) -> Staged:
        if staged.specs:
            column_roles.check_fit(self.roles, [spec for spec, _ in staged.specs.values()])
        return staged

    def described(self, written: Written, numbered: Collection[str] = ()) -> Manifest:
        """`numbered` has the splits whose rows came without keys."""
        splits = {}
        files = written.files
        state = State([], {})
        for name in self.splits:
            split, files[self.write.path(f"{name}.index")] = self.write.split(written, name, [name])
            split = dataclasses.replace(split, training=name == "train")
            plan = SplitPlan([name], split.training, split.stored_batch)
            splits[name] = split
            state.splits[name] = plan
            state.row_sets.append(RowSet(name, plan.purpose, split.all_segments()[0], name in numbered))
        keys = {key: getattr(self, key) for key in ("seed", "codecs", "stored_batch", "online")}
        if self.roles:
            keys["roles"] = self.roles
        provenance = {"libraries": {"prebatch": prebatch.__version__}}
        manifest = Manifest("", {"dialect": "s4l", **keys}, splits, files, self.classes, provenance=provenance)
        return dataclasses.replace(manifest, fingerprint=fingerprint_of(manifest), table=state.to_json())
