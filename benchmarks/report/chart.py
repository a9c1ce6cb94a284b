"""The ratios as an SVG chart. Its scale is logarithmic, so a loss reaches as far left as the same win does right."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any
from xml.sax.saxutils import escape

from .results import is_right
from .wording import number, outcome

_WIDTH, _LEFT, _RIGHT, _TOP, _LINE = 800, 280, 730, 56, 22
_INK, _GRID = "#1f2328", "#d8dee4"
_COLOURS = {"faster": "#2166ac", "tied": "#8c959f", "slower": "#b2182b"}


def chart(races: Mapping[str, Sequence[dict[str, Any]]]) -> str:
    """`races` has the entries under the name of their peer's library."""
    entries: list[Any] = [line for name, own in races.items() for line in (name, *own)]
    ratios = [entry["ratio"] for own in races.values() for entry in own if is_right(entry)]
    low, high = math.floor(math.log2(min([0.5, *ratios]))), math.ceil(math.log2(max([2, *ratios])))
    bottom = _TOP + _LINE * len(entries)

    def place(ratio: float) -> float:
        return _LEFT + (math.log2(ratio) - low) / (high - low) * (_RIGHT - _LEFT)

    parts = [_box(0, 0, _WIDTH, bottom + 14, "white")]
    for power in range(low, high + 1):
        label = str(2**power) if power >= 0 else f"1/{2**-power}"
        parts.append(_box(place(2.0**power) - 0.5, _TOP - 6, 1, bottom - _TOP + 6, _GRID if power else _INK))
        parts.append(_text(place(2.0**power), _TOP - 12, label, "middle"))
    for line, entry in enumerate(entries):
        top = _TOP + _LINE * line
        if isinstance(entry, str):
            parts.append(f'<g font-weight="bold">{_text(20, top + 15, f"Beside {entry}")}</g>')
            continue
        parts.append(_text(36, top + 15, entry["row"]))
        if is_right(entry):
            start, stop = sorted((place(1), place(entry["ratio"])))
            parts.append(_box(start, top + 4, max(stop - start, 1), _LINE - 8, _COLOURS[outcome(entry)]))
        parts.append(_text(_WIDTH - 20, top + 15, number(entry["ratio"]) if is_right(entry) else "failed", "end"))
    parts.append(_text((_LEFT + _RIGHT) / 2, _TOP - 32, "the peer's time divided by ours", "middle"))
    size = f'width="{_WIDTH}" height="{bottom + 14}" viewBox="0 0 {_WIDTH} {bottom + 14}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="{_INK}">'
    return "\n".join([opening, *parts, "</svg>\n"])


def _box(left: float, top: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{left:.1f}" y="{top:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'


def _text(left: float, base: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{left:.1f}" y="{base:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
