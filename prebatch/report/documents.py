"""What the summary and the page say about rows of packed documents."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from prebatch.errors import UsageError
from prebatch.format.manifest import Manifest
from prebatch.format.splits import Split
from prebatch.report import charts
from prebatch.report.markup import Html, clipped, joined, table, tag
from prebatch.report.survey import SplitSurvey
from prebatch.table import document_contents, fragments
from prebatch.table.document_contents import Decode
from prebatch.table.state import State

ROWS_SHOWN = 4
_SEGMENTS_SHOWN = 12
_TOKENS_SHOWN = 300  # Of a segment.
_CHARACTERS_SHOWN = 2_000  # Of each part of a segment, in the terminal.
_NO_DECODER = "Install `tokenizers` to see these ids as text."
_FIGURES = "read", "stored", "filtered", "quarantined"


def counts(split: Split) -> dict[str, int]:
    """The figures of a split's line in a table, by heading. Those of packed rows count documents."""
    dropped = {"filtered": sum(split.filtered.values()), "quarantined": split.quarantined}
    if not split.packing:
        return {"read": split.read, "examples": split.examples, **dropped}
    documents = split.packing["documents"]
    return {"read": documents["read"], "documents": documents["stored"], **dropped, "rows": split.examples}


def columns_note(manifest: Manifest) -> Iterator[str]:
    """What `prebatch select` can choose documents by."""
    state = State.from_json(manifest.table) if manifest.table.get("packs") else State([], {})
    names = dict.fromkeys(name for row_set in state.stored for name in row_set.columns if name != fragments.CHECKSUM)
    if names:
        yield f"columns of documents: {', '.join(names)}"


def notes(split: Split) -> Iterator[str]:
    if not (packing := split.packing):
        return
    for unit in ("documents", "tokens"):
        read, *parts = (f"{packing[unit][figure]:,} {figure}" for figure in _FIGURES)
        yield f"{unit}: {read} = {' + '.join(parts)}"
    yield _fill(split)


def section(root: str, manifest: Manifest, name: str) -> Html:
    split = manifest.splits[name]
    survey = SplitSurvey(root, manifest, name)
    packing = split.packing
    decode = decoder(root, manifest)
    accounts = [(unit, *(packing[unit][figure] for figure in _FIGURES)) for unit in ("documents", "tokens")]
    lengths = [(f"{1 << power:,} to {(2 << power) - 1:,}", count) for power, count in enumerate(packing["lengths"])]
    lengths = list(itertools.dropwhile(lambda bar: not bar[1], lengths))
    panels = (
        tag(
            "div.panel",
            tag("h3", "Accounts"),
            table(["", *_FIGURES], accounts, range(1, 5)),
            tag("p.note", _fill(split)),
        ),
        tag(
            "div.panel",
            tag("h3", "Documents by length, in tokens"),
            charts.named_bars(lengths, max(packing["lengths"])),
        ),
    )
    hint = None if decode else tag("p.note", _NO_DECODER)
    rows = (row_table(row, decode) for row in survey.rows(survey.spread(ROWS_SHOWN)))
    return joined([tag("div.panels", *panels), hint, *rows])


def _fill(split: Split) -> str:
    packing = split.packing
    loss = f"; {packing['loss_tokens']:,} tokens are the assistant's" if "loss_tokens" in packing else ""
    return f"fill {packing['fill']:.2%} of {split.examples:,} rows of {packing['sequence_length']:,} tokens{loss}"


def lines(row: Mapping[str, Any], decode: Decode | None) -> dict[str, str]:
    """A line for each segment of a row. Its text is quoted in parts, and `loss:` marks the assistant's."""
    described = {}
    for number, key in enumerate(json.loads(row["document_keys"]), 1):
        places = np.flatnonzero(row["segment_ids"] == number)
        offset = int(row["document_offsets"][number - 1])
        text = _quoted(row, places, decode)
        described[f"segment_{number}"] = f"{key!r} from token {offset:,}, {len(places):,} tokens: {text}"
    return described if decode else described | {"note": _NO_DECODER}


def whole_line(tokens: Mapping[str, np.ndarray], decode: Decode | None) -> dict[str, str]:
    """The same for one document's `tokens` and `loss_mask`."""
    described = {"decoded": _quoted(tokens, np.arange(len(tokens["tokens"])), decode)}
    return described if decode else described | {"note": _NO_DECODER}


def marked(row: Mapping[str, Any], places: np.ndarray, decode: Decode | None, end: str = "") -> Html:
    """The text at these places, with the assistant's marked."""
    parts = [tag("mark" if has_loss else "span", part) for part, has_loss in _texts(row, places, decode)]
    return tag("div", *parts, end, style="white-space:pre-wrap")


def _quoted(row: Mapping[str, Any], places: np.ndarray, decode: Decode | None) -> str:
    parts = _texts(row, places, decode)
    return " ".join(("loss:" if has_loss else "") + clipped(repr(text), _CHARACTERS_SHOWN) for text, has_loss in parts)


def row_table(row: Mapping[str, Any], decode: Decode | None, *, whole: bool = False) -> Html:
    """A line for each segment of a row, or for the beginnings of the first few."""
    keys = json.loads(row["document_keys"])
    segments = row["segment_ids"]
    listed = []
    for number, key in enumerate(keys if whole else keys[:_SEGMENTS_SHOWN], 1):
        places = np.flatnonzero(segments == number)
        shown = places if whole else places[:_TOKENS_SHOWN]
        cell = marked(row, shown, decode, "…" if len(places) > len(shown) else "")
        listed.append((number, clipped(key), int(row["document_offsets"][number - 1]), len(places), cell))
    more = f", the first {len(listed)} shown" if len(keys) > len(listed) else ""
    note = f"{len(keys):,} segments{more}; {int((segments == 0).sum()):,} tokens of padding"
    return joined(
        [
            tag(
                "h3",
                f"Row {clipped(row['key'])} ",
                tag("span.note", note, "; the loss is on marked text" if "loss_mask" in row else ""),
            ),
            table(["segment", "document", "from token", "tokens", "text"], listed, numbers=(0, 2, 3)),
        ]
    )


def _texts(row: Mapping[str, Any], places: np.ndarray, decode: Decode | None) -> Iterator[tuple[str, bool]]:
    """The text at these places, cut wherever `loss_mask` changes, each part with its value of that."""
    mask = row["loss_mask"][places] if "loss_mask" in row else np.zeros(len(places), bool)
    for run in np.split(np.arange(len(places)), np.flatnonzero(np.diff(mask)) + 1):
        yield (decode or _as_ids)(row["tokens"][places[run]].tolist()), bool(mask[run[0]])


def decoder(root: str, manifest: Manifest) -> Decode | None:
    """None on a host with the reader alone, or with a `tokenizers` that is too old for the file."""
    with contextlib.suppress(UsageError):
        return document_contents.decoder(root, manifest)
    return None


def _as_ids(ids: list[int]) -> str:
    return "".join(f"{one} " for one in ids)
