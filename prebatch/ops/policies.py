"""Ops that choose among many edits: RandAugment in the tables of its several libraries, and its relatives."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from prebatch.ops import affine, edits
from prebatch.ops.adjust import GREY, filling_of, skips
from prebatch.ops.antialias import WEIGHT_ONE
from prebatch.ops.base import Array, Context, Op, choice, integer, number
from prebatch.ops.canvas import Canvas
from prebatch.ops.draws import Draws
from prebatch.ops.editing import EditOp
from prebatch.ops.edits import NOTHING, Edit, Filling, Kind, Option, one_of

_DRAWS_OF_A_LAYER = 8
_ENHANCERS = (Kind.SATURATION, Kind.CONTRAST, Kind.BRIGHTNESS, Kind.SHARPNESS)
_HISTOGRAMS = (Option(Kind.AUTOCONTRAST), Option(Kind.EQUALIZE))
_INVERT = Option(Kind.SOLARIZE, (0,))
_HAIR = np.float32(1e-4)  # So that a product which is a whole number is rounded as one, whatever float32 made of it.


class Layer(NamedTuple):
    """What a table makes its options from. `level` is the magnitude, with 1 for the top of the table's scale."""

    xp: Any
    level: Array
    sign: Array
    size: tuple[int, int]
    draws: Draws

    def whole(self, top: float) -> Array:
        return self.xp.floor(self.level * np.float32(top) + _HAIR)

    def enhancers(self, factor: Array) -> list[Option]:
        return [edits.enhance(self.xp, kind, factor) for kind in _ENHANCERS]

    def warps(self, degrees: Array, slope: float, right: Array, down: Array) -> list[Option]:
        slopes = self.sign * self.level * np.float32(slope)
        turn = affine.about_centre(self.xp, self.size, self.sign * degrees)
        shifts = [affine.shift(self.sign * right, 0), affine.shift(0, self.sign * down)]
        return [turn, affine.shear_x(slopes), affine.shear_y(slopes), *shifts]


def _timm(layer: Layer) -> list[Option]:
    """Its `inc1` table, in which every op grows stronger with the magnitude."""
    level = layer.level
    height, width = layer.size
    return [
        *_HISTOGRAMS,
        _INVERT,
        Option(Kind.POSTERIZE, (4 - layer.whole(4),)),
        Option(Kind.SOLARIZE, (256 - layer.whole(256),)),
        Option(Kind.SOLARIZE_ADD, (layer.whole(110),)),
        *layer.enhancers(1 + 0.9 * layer.sign * level),
        *layer.warps(30 * level, 0.3, 0.45 * width * level, 0.45 * height * level),
    ]


def _big_vision(layer: Layer) -> list[Option]:
    xp, level = layer.xp, layer.level
    middle = [layer.draws.below(5 + axis, side) for axis, side in enumerate(layer.size)]
    side = 2 * layer.whole(40).astype(np.int32)
    return [
        *_HISTOGRAMS,
        _INVERT,
        Option(Kind.POSTERIZE, (xp.minimum(layer.whole(4), 8),)),
        Option(Kind.SOLARIZE, (xp.minimum(layer.whole(256), 256),)),
        Option(Kind.SOLARIZE_ADD, (layer.whole(110),)),
        *layer.enhancers(0.1 + 1.8 * level),
        *layer.warps(30 * level, 0.3, 100 * level, 100 * level),
        edits.cut_out(xp, middle, (side, side), layer.size),
    ]


def _torchvision(layer: Layer) -> list[Option]:
    right, down = (layer.whole(150 / 331 * side) for side in layer.size[::-1])
    return [*_torchvision_tones(layer, 0.9, 4), *layer.warps(30 * layer.level, 0.3, right, down)]


def _trivial(layer: Layer) -> list[Option]:
    return [
        *_torchvision_tones(layer, 0.99, 6),
        *layer.warps(135 * layer.level, 0.99, layer.whole(32), layer.whole(32)),
    ]


def _torchvision_tones(layer: Layer, enhancement: float, bits_lost: int) -> list[Option]:
    xp = layer.xp
    thirtieths = xp.round(layer.level * 30)
    return [
        NOTHING,
        *_HISTOGRAMS,
        Option(Kind.POSTERIZE, (8 - xp.round(thirtieths * bits_lost / 30),)),
        Option(Kind.SOLARIZE, (xp.ceil(255 - 8.5 * thirtieths),)),
        *layer.enhancers(1 + enhancement * layer.sign * layer.level),
    ]


def _fixmatch(layer: Layer) -> list[Option]:
    right, down = (layer.whole(0.3 * side) for side in layer.size[::-1])
    return [
        NOTHING,
        *_HISTOGRAMS,
        Option(Kind.POSTERIZE, (4 + layer.xp.minimum(layer.whole(5), 4),)),
        Option(Kind.SOLARIZE, (256 - layer.whole(256),)),
        *layer.enhancers(0.05 + 0.9 * layer.level),
        *layer.warps(30 * layer.level, 0.3, right, down),
    ]


@dataclasses.dataclass(frozen=True)
class Style:
    """A library's table, and its defaults."""

    table: Callable[[Layer], list[Option]]
    scale: int  # The magnitude of level 1.
    most: int  # The highest magnitude.
    p: float  # That a chosen edit is made.
    std: float
    method: str
    fill: int
    is_stepped: bool = False  # Magnitudes are whole numbers.
    is_uniform: bool = False  # They are drawn evenly, from 0 up to the one that is given.


_STYLES = {
    "timm": Style(_timm, 10, 10, 0.5, 0.5, "bicubic", 128),
    "big_vision": Style(_big_vision, 10, 30, 1, 0, "nearest", 128),
    "torchvision": Style(_torchvision, 30, 30, 1, 0, "nearest", 0, is_stepped=True),
    "fixmatch": Style(_fixmatch, 10, 10, 0.5, 0, "nearest", 0, is_uniform=True),
}
_TRIVIAL = Style(_trivial, 30, 30, 1, 0, "nearest", 0, is_stepped=True, is_uniform=True)


@dataclasses.dataclass(frozen=True)
class RandAugment(EditOp):
    style: Style
    layers: int
    magnitude: float
    filling: Filling
    random = geometric = True

    def edits(self, canvas: Canvas, context: Context) -> list[Edit]:
        if not context.training:
            return []
        xp = context.xp
        all_draws = canvas.draws(context)
        made = []
        for at in range(self.layers):
            draws = dataclasses.replace(all_draws, first=all_draws.first + at * _DRAWS_OF_A_LAYER)
            sign = 1 - 2 * draws.below(2, 2).astype(np.float32)
            options = self.style.table(Layer(xp, self._level(xp, draws), sign, canvas.size, draws))
            chosen = draws.below(1, len(options)) + len(options) * skips(draws, self.style.p)
            made.append(one_of(xp, options, chosen, self.filling))
        return made

    def _level(self, xp: Any, draws: Draws) -> Array:
        style = self.style
        if style.is_uniform and style.is_stepped:
            magnitude = draws.below(3, int(self.magnitude) + 1).astype(np.float32)
        elif style.is_uniform:
            magnitude = draws.uniform(3, 0, self.magnitude)
        else:
            magnitude = xp.clip(self.magnitude + style.std * draws.normal(3), 0, style.most)
        return (xp.round(magnitude) if style.is_stepped else magnitude) * np.float32(1 / style.scale)


def rand_augment(
    n: Any = 2,
    m: Any = 9,
    std: Any = None,
    style: Any = "timm",
    *,
    p: Any = None,
    method: Any = None,
    fill: Any = None,
    mask_fill: Any = 0,
) -> Op:
    chosen = _STYLES[choice("style", style, _STYLES)]
    if std is not None:
        chosen = dataclasses.replace(chosen, std=number("std", std, 0, chosen.most))
    if p is not None:
        chosen = dataclasses.replace(chosen, p=number("p", p, 0, 1))
    filling = filling_of(method or chosen.method, chosen.fill if fill is None else fill, mask_fill)
    return RandAugment(chosen, integer("n", n, 0, 16), number("m", m, 0, chosen.most), filling)


def trivial_augment(*, method: Any = _TRIVIAL.method, fill: Any = _TRIVIAL.fill, mask_fill: Any = 0) -> Op:
    return RandAugment(_TRIVIAL, 1, _TRIVIAL.most, filling_of(method, fill, mask_fill))


class ThreeAugment(EditOp):
    """DeiT III's: exactly one of grey, solarize and blur."""

    random = True

    def edits(self, canvas: Canvas, context: Context) -> list[Edit]:
        if not context.training:
            return []
        draws = canvas.draws(context)
        blur = edits.gaussian(context.xp, draws.uniform(1, 0.1, 2), 6, WEIGHT_ONE)
        return [one_of(context.xp, [GREY, Option(Kind.SOLARIZE, (128,)), blur], draws.below(0, 3))]
