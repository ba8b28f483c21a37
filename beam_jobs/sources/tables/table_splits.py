"""Which split a row of a user's table is in: by a column, by the path of its image, or by the name of its file."""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_jobs.formats.tables import Table
from beam_jobs.formats.tables.batch import Batch, flags, fold
from beam_jobs.source import NOT_DECLARED
from beam_jobs.sources import cards, split_flags, split_names
from beam_jobs.sources.split_names import DEFAULT, WORDS
from beam_jobs.sources.tables.survey import Survey
from prebatch.errors import InputError

_MAY_HOLD_SPLITS = re.compile(r"(.*[._ -])?(splits?|(sub|data)?set|usage|partition|fold|phase|stage|mode)(_?name)?")
_CAPITAL = re.compile(r"(?<=[a-z])(?=[A-Z])")


def of_rows(batch: Batch, column: str, names: Mapping[str, str], fallback: str = DEFAULT) -> pa.Array:
    """By the values of `column`. A row with no known split is noted, and is counted in `fallback`."""
    return _of_words(batch, column, batch.words(column), split_flags.meanings(column) | dict(names), fallback)


def _of_words(batch: Batch, column: str, cells: pa.Array, names: Mapping[str, str], fallback: str) -> pa.Array:
    words = cells.dictionary_encode()
    splits = [split if word else fallback for word, split in _splits_of(words, names)]
    unknown = np.array([split is None for split in splits])[words.indices.to_numpy()]
    batch.note_bad(column, unknown, "is not train, validation or test. Map it to a split in `split_names`")
    return pa.array([split or fallback for split in splits]).take(words.indices)


def refuse_other_splits(batch: Batch, column: str, split: str, names: Mapping[str, str]) -> None:
    """Stops if `column` names another split than `split`, which the file's name or its dataset gives to it."""
    words = batch.words(column, required=False).dictionary_encode()
    for place, (word, other) in enumerate(_splits_of(words, names)):
        if (other or _mentioned(word)) not in (None, split):
            row = batch.rows[words.indices.to_numpy() == place][0]
            raise InputError(
                f"{batch.file} is a file of the split {split}, but row {row} has {word!r} in column {column!r}. To go "
                f"by that column, --set split_column={column}. To go by the files, --set split_column=null."
            )


def unnamed_column(survey: Survey, used: Collection[str]) -> str | None:
    """A column such as `set` or `Usage` whose first values all name splits. Those that are `used` play other roles."""
    for column in survey.columns:
        if _MAY_HOLD_SPLITS.fullmatch(fold(column)) and fold(column) not in map(fold, used):
            kind = survey.having(column).type(column) or pa.string()
            if kind in (pa.string(), pa.large_string(), pa.string_view()) or pa.types.is_dictionary(kind):
                words = list(filter(None, survey.first([column]).words(column, required=False).unique().to_pylist()))
                if words and all(map(_mentioned, words)):
                    return column
    return None


def flag_columns(survey: Survey, stored: Iterable[str], used: Collection[str]) -> list[str]:
    """The columns such as `is_test`, also `stored` ones that the first rows lack, less those `used` for other roles."""
    columns = dict.fromkeys([*survey.columns, *stored])
    named = [name for name in columns if split_flags.meanings(name) and fold(name) not in map(fold, used)]
    return [
        name
        for name in named
        if not (split_flags.may_mean_sound(name) and survey.has(name) and starts_true(survey, name))
    ]


def is_late_flag(survey: Survey, column: str) -> bool:
    """Whether `column` is a flag that the first rows of JSON lack, and a later row has. It reads on until that row."""

    def has_key(_: int, table: Table) -> bool:
        expecting = table.expecting([column])
        if not expecting.has(column):
            return False
        with contextlib.closing(expecting.batches([column])) as batches:
            return any(batch.columns[column].null_count < len(batch) for batch in batches)

    if survey.has(column) or not (split_flags.meanings(column) and survey.tables[0].is_json):
        return False
    return any(survey.each(has_key))


def starts_true(survey: Survey, column: str) -> bool:
    """Whether none of the first rows of any table is false in `column`."""
    for table in (table for table in survey.tables if table.has(column)):
        with contextlib.closing(table.batches([column])) as batches:
            if any(batch.is_one_of(column, split_flags.FALSE).any() for batch in itertools.islice(batches, 1)):
                return False
    return True


def divided(batch: Batch, splits: pa.Array, flag: str, fallback: str, *, is_sparse: bool) -> pa.Array:
    """`splits`, in which the rows of `train` go by the column `flag`. It brings no other row into training.

    A flag that `is_sparse` marks only the rows that it holds out, and is empty for the others.
    """
    is_train = flags(pc.equal(splits, DEFAULT))
    cells = pc.if_else(is_train, batch.words(flag, required=False), DEFAULT)
    if is_sparse:
        cells = pc.if_else(pc.equal(cells, ""), DEFAULT, cells)
    batch.note_missing(flag, flags(pc.equal(cells, "")))
    return pc.if_else(is_train, _of_words(batch, flag, cells, split_flags.meanings(flag), fallback), splits)


def refuse_flagged(batch: Batch, splits: pa.Array, column: str, chosen: str | None) -> None:
    """Stops if the flag `column` holds out a row whose split is `train`. `chosen` is the column that gives splits."""
    is_elsewhere = pc.equal(splits, DEFAULT)
    if chosen and split_flags.meanings(chosen) and not split_flags.names_evaluation(chosen):
        # False in `is_train` says only that a row is held out, and not in which split.
        is_elsewhere = pc.not_equal(splits, split_flags.meanings(column)[split_flags.held_out(column)[0]])
    is_lost = batch.is_one_of(column, split_flags.held_out(column)) & flags(is_elsewhere)
    is_lost[list(batch.missing | batch.bad | batch.filtered)] = False
    advice = f"To go by that column, --set split_column={column}. To train on those rows, --set split_column=null."
    if chosen:
        alone = "split_names.train=train" if split_flags.meanings(chosen) else f"split_column={chosen}"
        advice = (
            f"To go by both it and {chosen!r}, join them into one column `split`. To go by {chosen!r} alone, "
            f"--set {alone}."
        )
    if is_lost.any():
        index = int(is_lost.argmax())
        raise InputError(
            f"{batch.file}, row {batch.rows[index]} would be {splits[index].as_py()}, but has "
            f"{batch.columns[column][index].as_py()} in column {column!r}. {advice}"
        )


def refuse_late_flags(batch: Batch) -> None:
    """Stops at a JSON key such as `is_test` that the first rows lack, since nothing has looked at its values."""
    for name, row in batch.late.items():
        if split_flags.meanings(name):
            raise InputError(
                f"{batch.file}, row {row} has {name!r}, unlike the first rows, and may not belong in train. To go by "
                f"that key, --set split_column={name}. To train on all rows, --set split_column=null."
            )


def of_names(stems: Sequence[str], own: Mapping[str, str], *, label: str) -> list[str]:
    """By the tables' paths. `label` is the column of classes, whose folders name no split."""
    return split_names.of_paths(_telling(list(map(fold, stems)), own, fold(label)), own)


def evident(stems: Sequence[str], own: Mapping[str, str], label: str) -> list[str | None]:
    """The splits that the tables' paths leave no doubt of, which a column of splits may then not contradict.

    A lone `train.csv` is often all the labelled rows, which its column divides.
    """
    paths = _telling(list(map(fold, stems)), own, fold(label))
    told = [splits[0] if len(splits := split_names.told_splits(path, own)) == 1 else None for path in paths]
    is_plain = any(split_names.of_plain_name(name) not in (None, DEFAULT) for path in paths for name in path.split("/"))
    return told if is_plain or len(set(filter(None, told))) > 1 else [None] * len(told)


def folder_patterns(folders: Collection[str], own: Mapping[str, str], *, is_metadata: bool) -> dict[str, str]:
    """For each split, a regular expression for the paths of images in it. Empty if all `folders` are `train`.

    What all paths start with says where the images are kept, and no more, unless the table is their own metadata.
    """
    paths = sorted(folders)
    is_relative = all(path.startswith(".") for path in paths)
    levels = zip(*(path.split("/") for path in paths), strict=False)
    shared = sum(1 for _ in itertools.takewhile(lambda names: len(set(names)) == 1, levels))
    common = 1 if is_metadata and is_relative else shared
    starts = {}
    for names in (path.split("/") for path in paths):
        depths = (depth for depth in range(common, len(names)) if split_names.told_splits(names[depth], own))
        end = next(depths, len(names) - 1) + 1
        starts["/".join(names[:end])] = "/".join(names[common:end]) or "."
    splits = split_names.of_paths(list(starts.values()), own)
    patterns: dict[str, list[str]] = {}
    for start, split in zip(starts, splits, strict=True):
        patterns.setdefault(split, []).append(re.escape(start) + "/.*")
    return {} if patterns.keys() <= {DEFAULT} else {split: "|".join(some) for split, some in patterns.items()}


def declared_paths(patterns: Sequence[str], table: str) -> str:
    """A regular expression for the paths, from the folder of `table`, that a README's `patterns` stand for."""
    above = table[: table.rfind("/") + 1]
    paths = cards.matcher(f"./{pattern.removeprefix(above)}" for pattern in patterns)
    return f"(?:{paths.pattern})(?:/.*)?"  # A pattern may name the zip that holds a file.


def refuse_other_folders(table: str, folders: Collection[str], split: str) -> None:
    """Stops if the images of `table`, which is declared as the only split, lie in folders named for several."""
    named = {split_names.of_plain_name(name) for folder in folders for name in folder.split("/")} - {None}
    if len(named) > 1:
        other = min(str(name) for name in named if name != split)
        raise InputError(
            f"The README puts all rows of {table} in {split}, but some of its files lie in a folder named for {other}. "
            f"To go by the folders, --set split_names.{other}={other}. To keep them together, --set split={split}."
        )


def of_paths(batch: Batch, paths: Sequence[str], patterns: Mapping[str, str], fallback: str) -> pa.Array:
    """By the pattern that each row's path matches. A row with none is filtered, and counted in `fallback`."""
    matchers = {split: re.compile(pattern, re.DOTALL).fullmatch for split, pattern in patterns.items()}
    splits = [next((split for split, match in matchers.items() if match(path)), None) for path in paths]
    batch.filtered |= {index: NOT_DECLARED for index, split in enumerate(splits) if not split and paths[index]}
    return pa.array([split or fallback for split in splits], pa.string())


def _mentioned(word: str) -> str | None:
    """`test` for `PublicTest` and `test_a`."""
    splits = split_names.named_splits(_CAPITAL.sub("_", word))
    return splits[0] if len(splits) == 1 else None


def _splits_of(words: pa.DictionaryArray, names: Mapping[str, str]) -> list[tuple[str, str | None]]:
    """Each distinct word, with its split if it has one."""
    own = {fold(name): split for name, split in names.items()}
    return [(word, own.get(fold(word)) or WORDS.get(fold(word))) for word in words.dictionary.to_pylist()]


def _telling(stems: list[str], own: Mapping[str, str], label: str) -> list[str]:
    """The paths, less the words in folders of columns that name no split: `is_test=false`, `label=train`.

    `topic=training` beside `topic=sport` may be a split, unless the rest of each path tells another.
    """
    pairs = {name.partition("=")[::2] for stem in stems for name in stem.split("/")[:-1] if "=" in name[1:]}
    doubtful = {column for column, value in pairs if not split_names.told_splits(value, own)}

    def without(columns: Collection[str], stem: str) -> str:
        *folders, file = stem.split("/")
        kept = []
        for folder in folders:
            column, is_column, value = folder.partition("=")
            if not is_column or folder in own:
                kept.append(folder)
            elif column not in columns or value in own:
                kept.append(value if split_names.named_splits(column) else folder)
        return stem if stem in own else "/".join([*kept, file])

    bare = [without({label, *doubtful}, stem) for stem in stems]
    return bare if all(split_names.told_splits(stem, own) for stem in bare) else [without({label}, s) for s in stems]
