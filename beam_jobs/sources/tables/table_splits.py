"""Which split a row of a user's table is in, by a column or by the name of its file."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_jobs.formats.tables.batch import Batch, fold
from beam_jobs.sources import split_names
from beam_jobs.sources.split_names import DEFAULT, WORDS
from beam_jobs.sources.tables.hugging_face import is_metadata
from beam_jobs.sources.tables.parts import Part
from beam_jobs.sources.tables.survey import Survey


def of_rows(batch: Batch, column: str, names: Mapping[str, str], *, by_folder: bool = False) -> pa.Array:
    """A row with no known split is noted, and is counted in the default one. `by_folder` is for paths."""
    own = {fold(name): split for name, split in names.items()}

    def split_of(word: str) -> str | None:
        return own.get(word) or WORDS.get(word, None if word else DEFAULT)

    words = (_folders(batch, column) if by_folder else batch.words(column)).dictionary_encode()
    splits = [split_of(fold(word)) for word in words.dictionary.to_pylist()]
    unknown = np.array([split is None for split in splits])[words.indices.to_numpy()]
    batch.note_bad(column, unknown, "is not train, validation or test. Map it to a split in `split_names`")
    return pa.array([split or DEFAULT for split in splits]).take(words.indices)


def folder_role(survey: Survey, column: str) -> dict[str, str]:
    """One metadata file above `train/` and `test/` puts each row in the split of its image's folder."""
    if len(survey.parts) > 1 or not is_metadata(survey.tables[0].file):
        return {}
    batch = survey.first([column])
    is_path = batch.columns[column].type in (pa.string(), pa.large_string())
    if not is_path or not set(map(fold, _folders(batch, column).unique().to_pylist())) <= WORDS.keys():
        return {}
    return {"split": column, "folder": column}


def _folders(batch: Batch, column: str) -> pa.Array:
    """Of each path, the outermost folder that is named for a split, or else its first name."""
    pattern = rf"(?is)^(?:(?:.*?[/\\])??({'|'.join(WORDS)})[/\\]|(?:\./)?([^/\\]*)).*$"
    return pc.replace_substring_regex(batch.words(column), pattern, r"\1\2")


def of_parts(parts: Sequence[Part], names: Mapping[str, str], label: str) -> list[str]:
    """As the dataset names it, or else by the part's path. `label` is the column of classes."""
    own = {fold(name): split for name, split in names.items()}
    advice = (
        "Leave the file out with a glob, map its name in `split_names`, or put all files in one split with `split`."
    )
    stems = _telling([fold(part.stem) for part in parts if not part.split], own, fold(label))
    guessed = iter(split_names.of_files(stems + [DEFAULT] * (len(stems) < len(parts)), advice, own))
    named = {part.split: WORDS.get(part.split, part.split) for part in parts if part.split}
    # MMLU has both `dev` and `validation`, which must stay apart.
    named = {name: usual if list(named.values()).count(usual) == 1 else name for name, usual in named.items()}
    return [own.get(fold(part.split), named[part.split]) if part.split else next(guessed) for part in parts]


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
