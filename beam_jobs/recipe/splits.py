"""How the splits that a source reads become stored parts, and parts become the dataset's splits."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from beam_jobs.recipe.keys import HELD_OUT, SPLIT_PREFIX, Recipe
from prebatch.errors import UsageError
from prebatch.format.splits import LABELLED_SUFFIX
from prebatch.table.target import check_split_name


@dataclasses.dataclass(frozen=True)
class ShardSet:
    """A set of shards: the rows of one source split under one rule for labels."""

    name: str
    source: str
    relabelled: bool = False  # Whether `labelled` and the predictions decide its labels.
    labelled_only: bool = False


def unions(recipe: Recipe) -> dict[str, list[str]]:
    implied = {"trainval": [recipe.training_splits[0], HELD_OUT]} if recipe.holdout else {}
    return implied | recipe.unions


def members(recipe: Recipe, split: str) -> list[str]:
    return expanded(unions(recipe), split)


def expanded(by_name: Mapping[str, Sequence[str]], split: str, within: tuple[str, ...] = ()) -> list[str]:
    """The source splits that a split is made of, each once. A union may name other unions."""
    if split in within:
        raise UsageError(f"The union {split} includes itself. Give it a name that no split of the input has.")
    if split not in by_name:
        return [split]
    return list(dict.fromkeys(part for name in by_name[split] for part in expanded(by_name, name, (*within, split))))


def is_training(recipe: Recipe, split: str) -> bool:
    return any(member in recipe.training_splits for member in members(recipe, split))


def trained_on(recipe: Recipe) -> set[str]:
    """The source splits whose rows reach a training split, if only through a union."""
    training = [split for split in [*recipe.training_splits, *unions(recipe)] if is_training(recipe, split)]
    return {member for split in training for member in members(recipe, split)}


def training_sources(recipe: Recipe) -> set[str]:
    """The source splits that must not repeat evaluation rows. A union may hold those on purpose."""
    return {member for split in recipe.training_splits for member in members(recipe, split)}


def benchmark_sources(recipe: Recipe) -> set[str]:
    """The source splits that `decontaminate` names."""
    named = (name.removeprefix(SPLIT_PREFIX) for name in recipe.decontaminate if name.startswith(SPLIT_PREFIX))
    sources = {member for split in named for member in members(recipe, split)}
    if trained := sources & training_sources(recipe):
        raise UsageError(f"`decontaminate` names {min(trained)}, which is trained on. Name an evaluation split.")
    return sources


def is_wanted(recipe: Recipe, source_split: str) -> bool:
    return not recipe.splits or any(source_split in members(recipe, split) for split in recipe.splits)


def relabels(recipe: Recipe) -> bool:
    return bool(recipe.labelled or recipe.unlabelled or recipe.pseudo_labels)


def arrange(recipe: Recipe, input_splits: Collection[str]) -> dict[str, list[ShardSet]]:
    """Each split of the dataset with its parts. Splits that name the same part share its files."""
    has_twins = recipe.labelled or recipe.unlabelled or (recipe.pseudo_labels and recipe.pseudo_labels.label_key)
    arranged: dict[str, list[ShardSet]] = {}
    for split in sorted({*input_splits, *unions(recipe)}, key=lambda name: (not is_training(recipe, name), name)):
        check_split_name(split)
        if split in arranged or (split in input_splits and split in unions(recipe)):
            raise UsageError(f"The input has a split called {split}, and so does the recipe's own. Rename one.")
        sources = [member for member in members(recipe, split) if member in input_splits]
        if not sources or (recipe.splits and split not in recipe.splits):
            continue
        if not (relabels(recipe) and is_training(recipe, split)):
            arranged[split] = [ShardSet(source, source) for source in sources]
            continue
        # An evaluation split keeps its true labels, so a training union needs a relabelled copy of its rows.
        names = {source: source if source in recipe.training_splits else f"{source}.training" for source in sources}
        arranged[split] = [ShardSet(name, source, relabelled=True) for source, name in names.items()]
        if has_twins:
            twins = [ShardSet(name + LABELLED_SUFFIX, source, True, True) for source, name in names.items()]
            arranged[split + LABELLED_SUFFIX] = twins
    return arranged


def parts_of(arranged: dict[str, list[ShardSet]]) -> list[ShardSet]:
    return list(dict.fromkeys(part for parts in arranged.values() for part in parts))


def named_in(recipe: Recipe) -> list[tuple[str, str]]:
    """Each (recipe key, split name) in which a misspelt name would otherwise do nothing, silently."""
    by_split = recipe.preprocess if isinstance(recipe.preprocess, dict) else {}
    named = [("preprocess", name) for name in by_split if name != "default"]
    for key in ("splits", "training_splits", "drop_empty_masks", "subset_splits"):
        named += ((key, name) for name in getattr(recipe, key))
    return named + [("unions", name) for names in recipe.unions.values() for name in names]


def is_labelled_by_default(recipe: Recipe) -> bool:
    """Whether rows keep their true label with no list that says so: only when `unlabelled` brings the others."""
    return bool(recipe.unlabelled and not recipe.labelled)
