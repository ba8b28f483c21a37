"""Peak memory of a build with as many images as ImageNet has, in its layout. The images are tiny."""

import argparse
import io
import pathlib
import tempfile

from PIL import Image

import prebatch
from benchmarks import photos
from benchmarks.measure import PREBATCH, run_watched


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1_281_167)
    count = parser.parse_args().images
    jpeg = io.BytesIO()
    Image.effect_noise((16, 16), 40).convert("RGB").save(jpeg, "JPEG")
    with tempfile.TemporaryDirectory() as scratch:
        tar, output = pathlib.Path(scratch, "ILSVRC2012_img_train.tar"), pathlib.Path(scratch, "dataset")
        photos.write_train_tar(tar, [jpeg.getvalue()], count, per_class=-(-count // 1000))
        settings = ["--set", "preprocess=resize(16, method=area)"]
        usage = run_watched([*PREBATCH, "build", "imagenet", "--input", tar, "--output", output, *settings])
        ds = prebatch.open(output)
        keys = {key for batch in ds.eval(4096, columns=["key"]) for key in batch["key"][batch["_mask"]]}
    print(f"{len(ds):,} examples, {len(keys):,} distinct keys, {len(ds.classes):,} classes")
    print(f"{usage.wall:.0f} s, {usage.cpu / count * 1e6:.0f} us of CPU an image, {usage.peak_bytes / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
