"""How often a pretrained model predicts the same from `for_model` as from timm's own preprocessing."""

import argparse

import timm
import torch
from PIL import Image

import prebatch.torch
from benchmarks import photos
from prebatch import ops


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    photos.add_argument(parser)
    parser.add_argument("dataset", help="built from those photos by image_folder, with the original codec")
    parser.add_argument("--model", default="resnet18.a1_in1k", help="timm's name; its weights are downloaded")
    options = parser.parse_args()
    model = timm.create_model(options.model, pretrained=True).eval()
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    agreed = 0
    ds = prebatch.open(options.dataset)
    spec = ops.for_model(model.pretrained_cfg)
    with torch.inference_mode():
        for batch in prebatch.torch.eval(ds, 20, ops=spec, columns=["key", "image"], channels_first=True):
            count = int(batch["_mask"].sum())
            wanted = torch.stack(
                [theirs(Image.open(options.photos / key).convert("RGB")) for key in batch["key"][:count]]
            )
            agreed += int((model(batch["image"][:count]).argmax(-1) == model(wanted).argmax(-1)).sum())
    print("| Measure | Figure | Target |\n|---|---|---|")
    print(f"| `{options.model}` predicts the same, of {len(ds):,} photos | {agreed / len(ds):.1%} | at least 98% |")


if __name__ == "__main__":
    main()
