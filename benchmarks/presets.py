"""CPU to read and augment a photo by each preset on the host, beside timm, Albumentations and torchvision."""

import argparse
import itertools
import pathlib
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torchvision.transforms.v2.functional import pil_to_tensor

from benchmarks import photos, references
from benchmarks.references import Transform
from prebatch import ops

BATCH = 128
PEER_BATCH = 32
_SETTLE_SECONDS = 0.05  # For a reader to finish working ahead, which would be charged to the next stream.


def peer_batches(images: Sequence[Any], transform: Transform, mixes: bool) -> Iterator[Any]:
    """From photos that are decoded already, in this thread, with no DataLoader to pay for."""
    endless = itertools.cycle(images)
    mixup = references.timm_mixup()
    while True:
        batch = default_collate([transform(image) for image in itertools.islice(endless, PEER_BATCH)])
        yield mixup(batch, torch.arange(PEER_BATCH)) if mixes else batch


def microseconds(stream: Iterator[Any], steps: int, rows: int) -> float:
    started = time.process_time()
    for _ in itertools.islice(stream, steps):
        pass
    time.sleep(_SETTLE_SECONDS)
    return (time.process_time() - started) / steps / rows * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    photos.add_argument(parser)
    parser.add_argument("--images", type=int, default=2048, help=f"photos in the dataset, at least {BATCH}")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    decoded = references.stored_photos(photos.load(options.photos, 200))
    arrays = list(map(np.asarray, decoded))
    tensors = list(map(pil_to_tensor, decoded))
    six = "at least 6"
    peers = {
        "deit": [
            ("timm", peer_batches(decoded, references.timm_deit(), True), six),
            ("Albumentations", peer_batches(arrays, references.albumentations_deit(), True), "over 1"),
        ],
        **{
            name: [
                ("torchvision on Pillow's images", peer_batches(decoded, transform, False), six),
                ("torchvision on tensors", peer_batches(tensors, transform, False), six),
            ]
            for name, transform in (
                ("dino", references.torchvision_dino()),
                ("fixmatch", references.torchvision_fixmatch()),
            )
        },
    }
    print("| Preset | CPU, µs a photo | Peer | Its µs | Times less | Target |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        ds = references.written(decoded, options.images, pathlib.Path(folder, "photos"))
        for name in ("deit", "dino", "fixmatch", "deit3", "torchvision", "big_vision", "simclr"):
            with ds.train(BATCH) as loop:
                ours = map(ds.online(ops.preset(name), training=True, threads=1), loop)
                microseconds(ours, options.images // BATCH, BATCH)  # The first epoch pays for the checksums.
                rounds = [
                    [
                        microseconds(ours, 6, BATCH),
                        *(microseconds(peer, 3, PEER_BATCH) for _, peer, _ in peers.get(name, ())),
                    ]
                    for _ in range(options.rounds)
                ]
            own, *others = map(statistics.median, zip(*rounds, strict=True))
            for (peer, _, target), other in zip(peers.get(name, ()), others, strict=True):
                print(f"| `{name}` | {own:,.0f} | {peer} | {other:,.0f} | {other / own:.1f} | {target} |", flush=True)
            if not others:
                print(f"| `{name}` | {own:,.0f} | | | | |", flush=True)


if __name__ == "__main__":
    main()
