"""What a mix must know of columns of token ids: what the ids mean, and how many tokens a row holds."""

import json
from fractions import Fraction
from typing import Any

import numpy as np

from prebatch.errors import UsageError
from prebatch.format import manifest as manifests
from prebatch.format.columns import ANY_LENGTH
from prebatch.format.roles import TOKENS
from prebatch.reader.gather import Batch
from prebatch.reader.stored_rows import StoredRows
from prebatch.reader.weighting import Weighted

SEGMENT_IDS, LOSS_MASK = "segment_ids", "loss_mask"


def require_one_tokenizer(by_place: dict[int, StoredRows]) -> None:
    """Files may differ in what changes no id, such as a chat template, and one may add tokens to another's."""
    distinct: dict[str, int] = {}
    for place, dataset in by_place.items():
        if described := dataset.manifest.attributes.get("documents"):
            distinct.setdefault(described["tokenizer_checksum"], place)
    if len(distinct) < 2:
        return
    known: dict[str, tuple[int, Any]] = {}
    for place in distinct.values():
        for what, value in _meanings(by_place[place]).items():
            first, expected = known.setdefault(what, (place, value))
            if value != expected:
                names = (by_place[one].manifest.attributes["documents"]["tokenizer"] for one in (first, place))
                raise UsageError(
                    f"datasets[{first}] and datasets[{place}] were made with different tokenizers, "
                    f"{' and '.join(names)}, which disagree on {what}. Build them with one; or pass "
                    "same_tokenizer=False to mix, and tell them apart by `_source`."
                )


def vocabulary_of(dataset: StoredRows, name: str) -> str | None:
    """The checksum of the list of words, if this column holds the ids that `analysis.vocabularies` gave them."""
    for vocabulary in dataset.manifest.attributes.get("vocabularies", {}).values():
        if vocabulary["column"] == name:
            # `compact` may have blanked words since the build, which moves no id.
            return vocabulary.get("built_checksum") or dataset.manifest.files[vocabulary["file"]].checksum
    return None


def tokens_in_a_row(source: StoredRows | Weighted, place: int) -> Fraction:
    """The mean, padding aside. It reads a column, unless the manifest has counted just these rows."""
    dataset = source.dataset if isinstance(source, Weighted) else source
    if isinstance(source, Weighted):
        mean = Fraction(source._weights.weighted_sum(_token_counts(dataset, place)), len(source))
    else:
        mean = Fraction(_counted_tokens(dataset) or int(_token_counts(dataset, place).sum()), len(dataset))
    if not mean:
        raise UsageError(f"datasets[{place}], {source!r}, has no tokens. Leave it out, or give it the weight 0.")
    return mean


def _counted_tokens(dataset: StoredRows) -> int | None:
    packing = dataset.manifest.splits[dataset.split].packing
    if not packing:
        return None
    tokens = packing["tokens"]["stored"]
    places = len(dataset) * packing["sequence_length"]
    return tokens if tokens / places == packing["fill"] else None


def _token_counts(dataset: StoredRows, place: int) -> np.ndarray:
    spec = dataset.spec
    name = SEGMENT_IDS if SEGMENT_IDS in spec else TOKENS
    if name not in spec or len(spec[name].shape) != 1:
        raise UsageError(
            f'by="tokens" needs a column `tokens` with a list of ids in each row, which datasets[{place}], '
            f"{dataset!r}, lacks."
        )
    (length,) = spec[name].shape
    if name == TOKENS and length != ANY_LENGTH:
        return np.full(len(dataset), length, np.uint32)

    def count(chunk: Batch) -> np.ndarray:
        if length != ANY_LENGTH:
            return np.count_nonzero(chunk[name], axis=1)
        return np.array([len(row) if name == TOKENS else np.count_nonzero(row) for row in chunk[name]])

    return dataset._reader.for_each_row([name], count, np.uint32)


def _meanings(dataset: StoredRows) -> dict[str, Any]:
    """All in its tokenizer.json that decides which ids a text gets, by a name for messages."""
    manifest = dataset.manifest
    tokenizer = json.loads(manifests.read_file(dataset.root, manifest, manifest.artifacts["tokenizer"]))
    model = tokenizer["model"]
    vocabulary = tokenizer["model"]["vocab"]
    if isinstance(vocabulary, list):  # Unigram lists pieces with their scores.
        vocabulary = {piece: number for number, (piece, _) in enumerate(vocabulary)}
    numbers = vocabulary | {token["content"]: token["id"] for token in tokenizer.get("added_tokens") or ()}
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model.get("merges", ())]
    return {
        **{f"the id {number}": token for token, number in numbers.items()},
        **{f"the id of {token!r}": number for token, number in numbers.items()},
        "their vocabularies": vocabulary,
        "their merges": merges,
        "their `normalizer`": tokenizer.get("normalizer"),
        "their `pre_tokenizer`": tokenizer.get("pre_tokenizer"),
    }
