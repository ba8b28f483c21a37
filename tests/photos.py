"""Generated images and archives in ImageNet's layouts, made with Pillow, tarfile and SciPy."""

import io
import tarfile

import numpy as np
import scipy.io
from PIL import Image

WNIDS = ["n01440764", "n01443537", "n02119789"]
SMALL = {"preprocess": "resize(8, method=area)", "expected": {}}


def encode(image, format="JPEG", **options):
    data = io.BytesIO()
    image.save(data, format, **options)
    return data.getvalue()


def picture(seed, width=48, height=40):
    """Smooth random colours, which survive JPEG."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def jpeg(seed, **size):
    return encode(picture(seed, **size), quality=92)


def tar(files, mode="w", format=tarfile.GNU_FORMAT):
    """A value of None makes a folder entry."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=mode, format=format) as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.type, info.size = (tarfile.DIRTYPE, 0) if content is None else (tarfile.REGTYPE, len(content))
            archive.addfile(info, io.BytesIO(content or b""))
    return data.getvalue()


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def training_images(per_class=5, wnids=WNIDS):
    """{wnid: {file name: bytes}}"""
    return {
        wnid: {f"{wnid}_{number}.JPEG": jpeg([label, number]) for number in range(per_class)}
        for label, wnid in enumerate(wnids)
    }


# Image 4 is absent and members come in no order, so a match by position would go wrong.
VALIDATION_CLASSES = [WNIDS[i] for i in (2, 0, 1, 1, 2, 0, 1)]
VALIDATION = {f"ILSVRC2012_val_{number:08d}.JPEG": jpeg([9, number]) for number in (6, 1, 7, 3, 2, 5)}
VALIDATION_LABELS = {name: WNIDS.index(VALIDATION_CLASSES[int(name[15:23]) - 1]) for name in VALIDATION}


def train_tar(images):
    return tar({f"{wnid}.tar": tar(files) for wnid, files in reversed(images.items())})


def devkit():
    """As in the real one, ids follow no sorted order and ancestors come after the classes."""
    by_id = [WNIDS[2], WNIDS[0], WNIDS[1], "n00001740"]
    fields = [(name, object) for name in ("ILSVRC2012_ID", "WNID", "words", "num_children")]
    synsets = np.array([[(i + 1, wnid, "words", 3 * (i == 3))] for i, wnid in enumerate(by_id)], fields)
    meta = io.BytesIO()
    scipy.io.savemat(meta, {"synsets": synsets})
    truth = "".join(f"{by_id.index(wnid) + 1}\n" for wnid in VALIDATION_CLASSES)
    return {
        "ILSVRC2012_devkit_t12/data/meta.mat": meta.getvalue(),
        "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt": truth.encode(),
        "ILSVRC2012_devkit_t12/readme.txt": b"",
    }


def official(folder, images=None):
    files = {
        "ILSVRC2012_img_train.tar": train_tar(images or training_images()),
        "ILSVRC2012_img_val.tar": tar(VALIDATION),
        "ILSVRC2012_devkit_t12.tar.gz": tar(devkit(), "w:gz"),
    }
    return write(folder, files)
