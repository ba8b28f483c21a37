"""The report's plots, as inline SVG that the page's style colours."""

from collections.abc import Iterable, Sequence

import numpy as np

from prebatch.report.markup import Html, tag

_WIDTH, _HEIGHT = 360, 190
_LEFT, _TOP, _RIGHT, _BOTTOM = 58, 8, 354, 154


def named_bars(counts: Sequence[tuple[str, int]], most: int) -> Html:
    cells = (
        cell
        for name, count in counts
        for cell in (
            tag("span.name", name, title=name),
            tag("span", tag("i", style=f"width:{count / max(most, 1):.1%}")),
            tag("span.number", f"{count:,}"),
        )
    )
    return tag("div.bars", *cells)


def columns(counts: Sequence[int], ticks: Sequence[str], across: str, up: str) -> Html:
    """A histogram. `ticks` are spaced evenly along it."""
    most = max(*counts, 1)
    width = (_RIGHT - _LEFT) / len(counts)
    bars = (
        tag(
            "rect",
            tag("title", f"{count:,}"),
            x=f"{_LEFT + at * width:.1f}",
            y=f"{_y(count / most):.1f}",
            width=f"{width - (width > 4):.1f}",
            height=f"{_BOTTOM - _y(count / most):.1f}",
        )
        for at, count in enumerate(counts)
    )
    return _framed(bars, ticks, ("0", f"{most:,}"), across, up)


def scatter(x: np.ndarray, y: np.ndarray, ticks: Sequence[str], heights: Sequence[str], across: str, up: str) -> Html:
    """`x` and `y` run from 0 to 1."""
    dots = "".join(f"M{_x(a):.1f} {_y(b):.1f}h0" for a, b in zip(x.tolist(), y.tolist(), strict=True))
    return _framed([tag("path.dots", d=dots)], ticks, heights, across, up)


def _framed(marks: Iterable[Html], ticks: Sequence[str], heights: Sequence[str], across: str, up: str) -> Html:
    anchors = ["start", *["middle"] * (len(ticks) - 2), "end"]
    return tag(
        "svg",
        tag("path.axes", d=f"M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}"),
        *marks,
        *(
            tag("text", tick, x=f"{_x(at / (len(ticks) - 1)):.1f}", y=_BOTTOM + 14, text_anchor=anchors[at])
            for at, tick in enumerate(ticks)
        ),
        tag("text", heights[0], x=_LEFT - 6, y=_BOTTOM, text_anchor="end"),
        tag("text", heights[1], x=_LEFT - 6, y=_TOP + 8, text_anchor="end"),
        tag("text", across, x=_x(0.5), y=_HEIGHT - 5, text_anchor="middle"),
        tag("text", up, transform=f"translate({_LEFT - 24} {_y(0.47):.0f}) rotate(-90)", text_anchor="middle"),
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        role="img",
        aria_label=f"{up} by {across}",
    )


def _x(share: float) -> float:
    return _LEFT + share * (_RIGHT - _LEFT)


def _y(share: float) -> float:
    return _BOTTOM - share * (_BOTTOM - _TOP)
