"""The PyTorch loader on a GPU: the host's CPU, images a second beside a DataLoader, and what a model's step loses.

`--device cpu` with small sizes only shows that it runs.
"""

import argparse
import io
import itertools
import pathlib
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
from PIL import Image

import prebatch.torch
from benchmarks import photos, references
from prebatch import ops

PRESETS = ("deit", "deit3", "torchvision", "big_vision", "simclr", "dino", "fixmatch")


class Cost(NamedTuple):
    """Seconds for each row."""

    wall: float
    cpu: float


class Files(torch.utils.data.Dataset):
    """The usual way, but that its JPEGs are in memory."""

    def __init__(self, files: list[bytes]) -> None:
        self._files = files
        self._transform = references.timm_deit()

    def __len__(self) -> int:
        return 1 << 24

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        photo = Image.open(io.BytesIO(self._files[row % len(self._files)])).convert("RGB")
        return self._transform(photo), row % references.CLASSES


class Bench:
    def __init__(self, options: argparse.Namespace, ds: prebatch.Dataset) -> None:
        self.options = options
        self.ds = ds
        self.device = torch.device(options.device)

    def loader(self, preset: str) -> Any:
        settings = {"ops": ops.preset(preset), "dtype": torch.bfloat16, "channels_first": True}
        return prebatch.torch.train(self.ds, self.options.batch, device=self.device, ops_on="device", **settings)

    def cost(self, batches: Iterable[Any], use: Callable[[Any], object] = id) -> Cost:
        """After as many steps again, which warm the caches and use up what was made ahead."""
        stream = iter(batches)
        for _ in range(2):
            wall = time.perf_counter()
            cpu = time.process_time()
            for batch in itertools.islice(stream, self.options.steps):
                use(batch)
                self._keep_pace()
        rows = self.options.steps * self.options.batch
        return Cost((time.perf_counter() - wall) / rows, (time.process_time() - cpu) / rows)

    def _keep_pace(self) -> None:
        """Waits for the device without spinning, which would count as the loader's CPU."""
        if self.device.type == "cuda":
            event = torch.cuda.Event(blocking=True)
            event.record()
            event.synchronize()

    def memory_copy(self) -> float:
        source = np.ones((len(self.ds), references.STORED_SIDE**2 * 3), np.uint8)
        target = source[: self.options.batch].copy()
        started = time.process_time()
        for start in range(0, len(source), len(target)):
            rows = source[start : start + len(target)]
            target[: len(rows)] = rows
        return (time.process_time() - started) / len(source)

    def data_loader(self, files: list[bytes]) -> Iterator[Any]:
        options = self.options
        mixup = references.timm_mixup()
        pins = self.device.type == "cuda"
        for batch in torch.utils.data.DataLoader(
            Files(files), options.batch, num_workers=options.workers, pin_memory=pins
        ):
            yield mixup(*(tensor.to(self.device, non_blocking=True) for tensor in batch))

    def training_step(self, name: str) -> Callable[[Any], None]:
        model = timm.create_model(name).to(self.device, memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

        def step(batch: Any) -> None:
            with torch.autocast(self.device.type, torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        return step


def rows_of(bench: Bench, files: list[bytes]) -> Iterator[tuple[str, str, str]]:
    copy = bench.memory_copy()
    costs = {}
    for preset in PRESETS:
        with bench.loader(preset) as loader:
            costs[preset] = bench.cost(loader)
        yield (
            f"`{preset}`: the host's CPU, x a memory copy of {copy * 1e6:.0f} µs",
            f"{costs[preset].cpu / copy:.2f}",
            "at most 2",
        )
    yield "`deit`, images a second", f"{1 / costs['deit'].wall:,.0f}", "at least 50,000 on an H100"
    usual = bench.cost(bench.data_loader(files))
    title = f"The same, x a DataLoader with {bench.options.workers} workers and timm"
    yield title, f"{usual.wall / costs['deit'].wall:.1f}", "at least 10"
    for name in bench.options.models:
        step = bench.training_step(name)
        with bench.loader("deit") as loader:
            fed = bench.cost(loader, step)
            resident = next(loader)
        alone = bench.cost(itertools.repeat(resident), step)
        yield f"Training `{name}`, x a batch that stays on the device", f"{fed.wall / alone.wall:.3f}", "at most 1.03"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    photos.add_argument(parser)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--images", type=int, default=8192, help="photos in the dataset")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--workers", type=int, default=16)
    parser.add_argument("--models", nargs="*", default=["resnet50", "vit_small_patch16_224"], help="timm's names")
    options = parser.parse_args()
    is_cuda = torch.device(options.device).type == "cuda"
    if is_cuda and not torch.cuda.is_available():
        raise SystemExit("This PyTorch finds no CUDA device.")
    files = photos.load(options.photos, 200)
    print(f"On {torch.cuda.get_device_name(options.device) if is_cuda else options.device}:\n")
    print("| Measure | Figure | Target |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        ds = references.written(references.stored_photos(files), options.images, pathlib.Path(folder, "photos"))
        for row in rows_of(Bench(options, ds), files):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
