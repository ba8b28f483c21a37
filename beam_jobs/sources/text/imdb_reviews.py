"""The Large Movie Review Dataset: one file for each review, in aclImdb_v1.tar.gz or its folder."""

import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa

from beam_jobs import inputs
from beam_jobs.formats import archives
from beam_jobs.formats.tables.batch import BLOCK_BYTES, MAX_ROW_BYTES
from beam_jobs.source import Plan, Record, Rows, Unit
from beam_jobs.sources.tables import table_rows
from beam_jobs.sources.tables.text_source import ModelConfig, TextSource, places_of
from prebatch import storage
from prebatch.errors import InputError
from transforms import text

LABELS = ("neg", "pos")

_LONG_NAMES = {"negative": "neg", "positive": "pos"}
_REVIEW = re.compile(r"(?:^|/)((?:train/(?:neg|pos|unsup)|test/(?:neg|pos))/[^/]+\.txt)$")
_FILES_PER_UNIT = 2500


class ImdbReviews(TextSource):
    DEFAULTS = ModelConfig(labels=list(LABELS))

    def plan(self, input: str) -> Plan:
        features, classes = self.settings()
        _sentiments(classes or [])
        files = inputs.find_files(input)
        packed = [file for file in files if archives.is_tar(file.url) or archives.is_zip(file.url)]
        reviews = [file for file in files if _REVIEW.search(file.url)]
        if reviews:
            root = inputs.root_of(input)
            shares = [reviews[at : at + _FILES_PER_UNIT] for at in range(0, len(reviews), _FILES_PER_UNIT)]
            units = [
                Unit(
                    {"url": root, "files": [inputs.relative(file.url, root) for file in share]},
                    sum(file.size for file in share),
                )
                for share in shares
            ]
            return self.text_plan(units, reviews, classes, features)
        packed = [file for file in packed if "imdb" in storage.name(file.url).lower()] or packed
        if len(packed) != 1:
            raise InputError(
                f"No input found in {storage.absolute(input)}. Expected one aclImdb_v1.tar.gz, or its folder "
                "with reviews such as train/pos/0_9.txt."
            )
        return self.text_plan([Unit({"url": packed[0].url}, packed[0].size)], packed, classes, features)

    def read(self, unit: Unit) -> Iterator[Record | Rows]:
        url, extra = unit.where["url"], text.row_bytes(self.stored(unit.where, ""))
        waiting: dict[str, list[tuple[str, str]]] = {}
        size, any_found = 0, False
        for name, content in _files(unit.where):
            if match := _REVIEW.search(name):
                key, data, any_found = f"aclImdb/{match[1]}", content.read(MAX_ROW_BYTES + 1), True
                split = "unsupervised" if key.split("/")[2] == "unsup" else key.split("/")[1]
                if len(data) > MAX_ROW_BYTES:
                    yield Record(split, key, url, bad=f"the review is over {MAX_ROW_BYTES >> 20} MB")
                    continue
                try:
                    review = data.strip().decode("utf-8-sig")
                except UnicodeDecodeError as error:
                    yield Record(split, key, url, bad=f"the review is not UTF-8 text: {error}")
                    continue
                waiting.setdefault(split, []).append((key, review))
                size += len(data) + extra
            if size >= 4 * BLOCK_BYTES:
                yield from self._rows(waiting, unit.where)
                waiting, size = {}, 0
        if not any_found:
            raise InputError(f"No input found in {url}: it holds no review such as aclImdb/train/pos/0_9.txt.")
        yield from self._rows(waiting, unit.where)

    def _rows(self, reviews: dict[str, list[tuple[str, str]]], where: dict[str, Any]) -> Iterator[Rows]:
        for split, pairs in reviews.items():
            keys, texts = zip(*pairs, strict=True)
            folders = np.array([key.split("/")[2] for key in keys])
            label = (folders[:, None] == np.array(_sentiments(where["classes"]))).astype(np.float32)
            table = pa.table({"key": keys, "text": texts, "label": table_rows.to_arrow(label)})
            yield table_rows.with_features(Rows(split, table, where["url"]), self.stored(where, split))


def _files(where: dict[str, Any]) -> Iterator[tuple[str, IO[bytes]]]:
    if "files" not in where:
        yield from archives.entries(where["url"])
    for name in where.get("files", ()):
        with storage.open_read(url := storage.join(where["url"], name)) as content:
            yield url, content


def _sentiments(classes: list[str]) -> list[str]:
    """The folder that each label stands for. seq_flow_lite's one label, whatever it is called, is `pos`."""
    folders = [_LONG_NAMES.get(name.lower(), name.lower()) for name in classes]
    if len(folders) == 1 and folders[0] not in LABELS:
        return ["pos"]
    places_of(folders, LABELS)
    return folders


SOURCE = ImdbReviews
