"""The training loop's results as an SVG chart: CPU for each photo, one panel for each type of pixel."""

import statistics
from typing import Any

from benchmarks.reading import PIXELS
from benchmarks.tables import figures, number, ratios
from prebatch.report.markup import Html, tag

_NAMES, _PANEL, _BAR = 170, 320, 210  # Widths.
_TOP, _LINE = 96, 27
_COLOURS = {"prebatch": "#2563c9"}
_PEER, _SOFT = "#a9b3c1", "#5b6675"


def svg(results: dict[str, Any]) -> str:
    training, machine = results["training"], results["machine"]
    first = next(iter(training.values()))
    names = sorted(first, key=lambda name: statistics.median(figures(first[name], "cpu_us") or [1e99]))
    rounds = max(len(figures(reader, "cpu_us")) for reader in first.values())
    width = _NAMES + _PANEL * len(PIXELS) + 20
    height = _TOP + _LINE * len(names) + 34
    marks = [
        tag("rect", width=width, height=height, rx=8, fill="#fff"),
        tag("text", "CPU time to read, crop, resize and flip one photo", x=20, y=32, font_size=18, font_weight="bold"),
        tag("text", "Microseconds over all processes, and times prebatch's. Less is better.", x=20, y=52, fill=_SOFT),
        tag(
            "text",
            f"Raw 256 px to 224; warm cache; median and range of {rounds} rounds; each panel has its own scale. "
            f"{machine['processor']}, {machine['cores']}.",
            x=20,
            y=height - 14,
            fill=_SOFT,
            font_size=11,
        ),
    ]
    for line, name in enumerate(names):
        weight = "bold" if name == "prebatch" else "normal"
        marks.append(tag("text", name, x=_NAMES - 4, y=_TOP + line * _LINE + 13, text_anchor="end", font_weight=weight))
    for at, (pixels, readers) in enumerate(training.items()):
        left = _NAMES + 8 + at * _PANEL
        marks.append(tag("text", PIXELS[pixels], x=left, y=_TOP - 12, font_weight="bold"))
        marks += (_bar(readers, name, left, _TOP + line * _LINE) for line, name in enumerate(names))
    size = {"width": width, "height": height, "viewBox": f"0 0 {width} {height}"}
    font = {"font_family": "Helvetica, Arial, sans-serif", "font_size": 12.5, "fill": "#1b2330"}
    return tag("svg", *marks, xmlns="http://www.w3.org/2000/svg", **size, **font) + "\n"


def _bar(readers: dict[str, Any], name: str, left: int, top: int) -> Html:
    values = figures(readers[name], "cpu_us")
    if not values:
        why = readers[name]["error"].partition(" (")[0]
        return tag("text", why, x=left, y=top + 13, fill=_SOFT, font_style="italic")
    scale = _BAR / max(value for reader in readers.values() for value in figures(reader, "cpu_us"))
    middle = statistics.median(values)
    against = ratios(values, figures(readers["prebatch"], "cpu_us"))
    times = f"{number(statistics.median(against))}\N{MULTIPLICATION SIGN}" if against and name != "prebatch" else ""
    low = left + min(values) * scale
    high = left + max(values) * scale
    return tag(
        "g",
        tag("rect", x=left, y=top, width=f"{max(middle * scale, 1):.1f}", height=18, fill=_COLOURS.get(name, _PEER)),
        tag("path", d=f"M{low:.1f} {top + 9}H{high:.1f}", stroke="#1b2330"),
        tag(
            "text",
            number(middle),
            tag("tspan", times, dx=7, fill=_SOFT),
            x=f"{high + 6:.1f}",
            y=top + 13,
            font_weight="bold" if name == "prebatch" else "normal",
        ),
    )
