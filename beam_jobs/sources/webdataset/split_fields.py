"""The splits that samples name in their own JSON, as in `{"split": "test"}` or `{"is_test": true}`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from beam_jobs.formats.tables import fold
from beam_jobs.sources import split_flags
from beam_jobs.sources.split_names import DEFAULT, WORDS, named_splits
from beam_jobs.sources.webdataset import members
from beam_jobs.sources.webdataset.samples import Sample
from prebatch.errors import BadRecordError, InputError

MEMBER = "json"

_USUAL = "split"
_NAME = re.compile(r"(.*[._ -])?(split|subset|partition)|set")


def likely(first: Sequence[Sample]) -> list[str]:
    """The fields that may name splits: `split`, and others that the `first` samples have, up to one object deep."""
    documents = list(map(_document, first))
    paths = {_USUAL: None}
    for document in documents:
        for name, value in document.items():
            paths |= dict.fromkeys([f"{name}.{inner}" for inner in value] if isinstance(value, dict) else [name])

    def may_tell(path: str) -> bool:
        if not split_flags.meanings(path):
            return _NAME.fullmatch(fold(path)) is not None
        return not split_flags.may_mean_sound(path) or any(_word(one, path) in split_flags.FALSE for one in documents)

    return list(filter(may_tell, paths))


def refuse_evaluation(sample: Sample, fields: Sequence[str], chosen: str | None) -> None:
    """Stops if one of the `fields` holds out a `sample` that would be `train`. `chosen` is the field of splits."""
    data = _content(sample)
    present = [field for field in fields if field.rpartition(".")[2].encode() in data]  # Spares most the parsing.
    document = _document(sample) if present else {}
    for field in present:
        word = _word(document, field)
        if word in split_flags.held_out(field) or named_splits(word) not in ([], [DEFAULT]):
            advice = f"To go by that field, --set split_field={field}. To go by the files, --set split_field=null."
            if chosen:
                advice = (
                    f"To go by both it and {chosen!r}, join them into one field `split`. To go by {chosen!r} alone, "
                    "--set split_names.train=train."
                )
            raise InputError(
                f"The sample {sample.key} of {sample.members[0][1].url} would be train, but its JSON has {word!r} in "
                f"{field!r}. {advice}"
            )


def split_of(sample: Sample, field: str, own: Mapping[str, str], of_file: str) -> str:
    """By `field` and the user's `own` names. Where it is absent, or a flag that holds nothing out, `of_file` counts."""
    word = _word(_document(sample), field)
    if word in own:
        return own[word]
    if word in split_flags.held_out(field):
        return split_flags.meanings(field)[word]
    if not word or word in split_flags.meanings(field):
        return of_file
    if word not in WORDS:
        raise InputError(
            f"The sample {sample.key} of {sample.members[0][1].url} has {word[:60]!r} in {field!r}, which is not "
            "train, validation or test. Map it to a split in `split_names`."
        )
    return WORDS[word]


def _content(sample: Sample) -> bytes:
    try:
        return sample.content(MEMBER) or b""
    except BadRecordError:  # Decoding reports it.
        return b""


def _document(sample: Sample) -> dict[str, Any]:
    try:
        document = members.parse_json(_content(sample))
    except BadRecordError:
        return {}
    return document if isinstance(document, dict) else {}


def _word(document: Mapping[str, Any], field: str) -> str:
    value = members.field_of(document, field)
    return fold(str(value)) if isinstance(value, str | int | float) else ""
