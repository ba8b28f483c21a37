"""A pretrained model's own preprocessing, from its timm or transformers config, as ops."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from prebatch.errors import UsageError

_PILLOW_METHODS = {0: "nearest", 2: "bilinear", 3: "bicubic"}
# Old configs give `size` as one number, which their class takes as a square's side or as the shorter one.
_SQUARE_CLASSES = ("ViT", "DeiT", "Beit", "Segformer", "Siglip")
_SHORTER_SIDE_CLASSES = ("CLIP", "ChineseCLIP", "Bit", "ConvNext", "MobileNetV1", "MobileNetV2")
_KNOWN_STEPS = ("do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_convert_rgb", "do_convert_annotations")
_OTHER_STEPS = (
    "rescale_offset",
    "include_top",
    "keep_aspect_ratio",
    "size_divisor",
    "max_pixels",
    "image_grid_pinpoints",
)
_WHOLE_CONFIG = "Pass transformers.AutoImageProcessor.from_pretrained(NAME).to_dict(), which has every setting."


class _Preprocessing(NamedTuple):
    geometry: list[str]
    size: tuple[int, int] | None  # Of the result, if all photos get the same.
    method: str
    scaling: list[str]


def for_model(config: Mapping[str, Any], *, training: bool = False) -> str:
    """The ops that give a pretrained model what its own library would: its resize, crop, mean and deviation.

    Args:
        config: A timm model's `pretrained_cfg`, or a transformers preprocessor's config, as a dict.
        training: Whether a random `resized_crop` and a flip take the place of the resize and the crop.

    Example:
        model = timm.create_model("resnet18", pretrained=True)
        loader = prebatch.torch.eval(ds, 256, ops=prebatch.ops.for_model(model.pretrained_cfg), channels_first=True)
    """
    if not isinstance(config, Mapping):
        raise UsageError(
            f"for_model takes a dict, as in model.pretrained_cfg or processor.to_dict(), not a {type(config).__name__}."
        )
    config = config.get("pretrained_cfg", config)  # As in the config.json of a timm model.
    try:
        own = _of_timm(config) if "input_size" in config else _of_transformers(config)
    except KeyError as error:
        raise UsageError(
            f"The config has no {error}. From timm, pass model.pretrained_cfg. For transformers: {_WHOLE_CONFIG}"
        ) from None
    except (TypeError, ValueError, ArithmeticError) as error:
        if isinstance(error, UsageError):
            raise
        raise UsageError(f"The config has a value that for_model cannot read: {error}.") from None
    if training and own.size is None:
        raise UsageError("The model takes images of many sizes. For training, choose one with resized_crop(size).")
    geometry = [f"resized_crop({own.size}, method={own.method})", "flip_lr"] if training else own.geometry
    return "|".join([*geometry, *own.scaling])


def _of_timm(config: Mapping[str, Any]) -> _Preprocessing:
    _, height, width = map(int, config["input_size"])
    method = config["interpolation"]
    mode = config.get("crop_mode") or "center"
    if method not in _PILLOW_METHODS.values():
        raise _unsupported(f"interpolation {method!r}")
    scaled = [math.floor(side / (config.get("crop_pct") or 0.875)) for side in (height, width)]
    if mode == "squash":
        resize = f"resize({scaled[0]}, {scaled[1]}, {_how(method)})"
    elif mode == "center" and height == width:
        resize = f"resize_small({scaled[0]}, {_how(method)})"
    else:
        raise _unsupported(f"crop_mode {mode!r} at {height}x{width}")
    if scaled[0] < height:
        raise _unsupported("a crop_pct above 1")
    geometry = [resize, f"central_crop({height}, {width}, rounding=even)"]
    return _Preprocessing(geometry, (height, width), method, ["0_to_1", _normalize(config["mean"], config["std"])])


def _of_transformers(config: Mapping[str, Any]) -> _Preprocessing:
    named = config.get("image_processor_type") or config.get("feature_extractor_type") or ""
    family = re.sub(r"(ImageProcessor|FeatureExtractor).*", "", named)
    for key, value in config.items():
        if value and (key in _OTHER_STEPS or (key.startswith("do_") and key not in _KNOWN_STEPS)):
            raise _unsupported(key)
    if family == "Levit" or (config.get("crop_pct") and family != "ConvNext"):
        raise _unsupported(f"the resizing of {named or 'a class with crop_pct'}")
    if int(config["resample"]) not in _PILLOW_METHODS:
        raise _unsupported(f"resample {config['resample']}")
    method = _PILLOW_METHODS[int(config["resample"])]
    geometry, size = _resizing(config, family, method) if config.get("do_resize", True) else ([], None)
    if config.get("do_center_crop"):
        crop = config["crop_size"]
        size = (crop, crop) if isinstance(crop, int) else (int(crop["height"]), int(crop["width"]))
        geometry.append(f"central_crop{size}")
    scaling = []
    if config.get("do_rescale", True):
        white = 255 * float(config.get("rescale_factor", 1 / 255))
        scaling.append("0_to_1" if math.isclose(white, 1, rel_tol=1e-6) else f"value_range(0, {white})")
    if config.get("do_normalize", True):
        scaling.append(_normalize(config["image_mean"], config["image_std"]))
    return _Preprocessing(geometry, size, method, scaling)


def _resizing(config: Mapping[str, Any], family: str, method: str) -> tuple[list[str], tuple[int, int] | None]:
    size = config["size"]
    if isinstance(size, int):
        if family not in (*_SQUARE_CLASSES, *_SHORTER_SIDE_CLASSES):
            raise UsageError(f"The config's size, {size}, may mean a square or the shorter side. {_WHOLE_CONFIG}")
        size = {"height": size, "width": size} if family in _SQUARE_CLASSES else {"shortest_edge": size}
    sides = {key: int(value) for key, value in dict(size).items() if value is not None}
    if sides.keys() == {"height", "width"}:
        return [f"resize({sides['height']}, {sides['width']}, {_how(method)})"], (sides["height"], sides["width"])
    if sides.keys() != {"shortest_edge"}:
        raise _unsupported(f"the size {sides}")
    side = sides["shortest_edge"]
    if family != "ConvNext":
        return [f"resize_small({side}, {_how(method)})"], None
    if side >= 384:
        return [f"resize({side}, {_how(method)})"], (side, side)
    scaled = int(side / (config.get("crop_pct") or 0.875))
    return [f"resize_small({scaled}, {_how(method)})", f"central_crop({side})"], (side, side)


def _how(method: str) -> str:
    return f"method={method}, antialias=true"


def _normalize(mean: Any, std: Any) -> str:
    return "normalize({}, {})".format(*(np.asarray(values, float).reshape(-1).tolist() for values in (mean, std)))


def _unsupported(what: str) -> UsageError:
    return UsageError(
        f"This model's preprocessing uses {what}, which no op does. Write the ops, with a function for that step."
    )
