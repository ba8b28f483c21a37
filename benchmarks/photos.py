"""Makes ImageNet-shaped input of any size by repeating a folder of real JPEGs."""

import argparse
import io
import itertools
import pathlib
import tarfile

SHARED_PHOTOS = pathlib.Path(__file__).parents[2] / "shared" / "data" / "imagenet" / "photos"
IMAGES_PER_CLASS = 250


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--photos", type=pathlib.Path, default=SHARED_PHOTOS, help="a folder of JPEGs")


def load(folder: pathlib.Path, limit: int = 2000) -> list[bytes]:
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        raise SystemExit(f"No JPEGs in {folder}. Pass --photos FOLDER.")
    return [path.read_bytes() for path in paths[:limit]]


def write_train_tar(path: pathlib.Path, photos: list[bytes], count: int, per_class: int = IMAGES_PER_CLASS) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    endless = itertools.cycle(photos)
    with tarfile.open(path, "w") as outer:
        for first in range(0, count, per_class):
            wnid = f"n{first // per_class:08d}"
            packed = io.BytesIO()
            with tarfile.open(fileobj=packed, mode="w", format=tarfile.USTAR_FORMAT) as inner:
                for number in range(min(per_class, count - first)):
                    _add(inner, f"{wnid}_{number}.JPEG", next(endless))
            _add(outer, f"{wnid}.tar", packed.getvalue())


def _add(archive: tarfile.TarFile, name: str, data: bytes) -> None:
    info = tarfile.TarInfo(name)
    info.size = len(data)
    archive.addfile(info, io.BytesIO(data))
