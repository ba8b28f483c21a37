"""The training loop's random crop, resize and flip in bare OpenCV, for peers that have none of their own."""

import itertools
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from benchmarks.peers import BATCH, SIDE
from prebatch.ops.boxes import BoxLimits, random_box
from prebatch.ops.draws import Draws

_DRAWS = 4099  # A prime, so that a place in the batch does not keep its box.


class Crops:
    """Turns stored records into records of `delivered`.

    It spares the peer whatever it can: boxes like `inception_crop`'s are drawn beforehand, pixels are read where the
    reader left them and, with `reuse`, each batch overwrites the one before.
    """

    def __init__(self, stored: np.dtype, pixels: str, reuse: bool) -> None:
        self.delivered = np.dtype([("image", pixels, (SIDE, SIDE, 3)), ("label", np.int32)])
        self._stored = stored
        self._reuse = reuse
        draws = Draws.start(np, 0, 0, np.arange(_DRAWS), 0, 0, ())
        boxes = random_box(np, draws, *stored["image"].shape[:2], BoxLimits())
        flips = np.random.default_rng(0).integers(2, size=_DRAWS)
        self._draws = np.column_stack([*boxes, flips]).tolist()
        self._used = 0
        self._batch: np.ndarray | None = None

    def __call__(self, records: Sequence[Any]) -> np.ndarray:
        cv2.setNumThreads(0)
        batch = np.empty(BATCH, self.delivered) if self._batch is None else self._batch
        self._batch = batch if self._reuse else None
        small = np.empty((SIDE, SIDE, 3), np.uint8)
        numbers = itertools.count(self._used)
        self._used = self._used + BATCH
        for at, (record, out) in enumerate(zip(records, batch["image"], strict=True)):
            row = np.frombuffer(record, self._stored)
            top, left, height, width, flip = self._draws[next(numbers) % _DRAWS]
            resized = out if out.dtype == np.uint8 else small
            cv2.resize(row["image"][0, top : top + height, left : left + width], (SIDE, SIDE), resized)
            if flip:
                cv2.flip(resized, 1, resized)
            if resized is small:
                cv2.addWeighted(small, 1 / 127.5, small, 0, -1, out, cv2.CV_32F)
            batch["label"][at] = row["label"][0]
        return batch.view(np.uint8).reshape(BATCH, -1)
