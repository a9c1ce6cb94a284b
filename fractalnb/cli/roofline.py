"""The roofline plot: how fast a kernel could be for the bytes that it moves, and how fast it is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from fractalnb.cli.drawing import FAINT, INK, PALETTE, PAPER, RULE, Drawing
from fractalnb.cli.page import Figure
from fractalnb.isa.targets import TARGETS

Kind = Literal["count", "estimate", "measurement"]


@dataclass(frozen=True)
class Machine:
    """The maker's peaks, for each second. `half` is the dense tensor-core rate with float32 sums."""

    name: str
    bytes: float
    single: float
    half: float


# A typical GPU of most targets.
_MACHINES = {
    "sm_75": Machine("T4", 0.32e12, 8.1e12, 65e12),
    "sm_80": Machine("A100 SXM 80 GB", 2.04e12, 19.5e12, 312e12),
    "sm_86": Machine("RTX 3090", 0.94e12, 35.6e12, 71e12),
    "sm_89": Machine("RTX 4090", 1.01e12, 82.6e12, 165e12),
    "sm_90": Machine("H100 SXM", 3.35e12, 67e12, 989e12),
    "sm_100": Machine("B200", 8e12, 75e12, 2250e12),
    "sm_120": Machine("RTX 5090", 1.79e12, 105e12, 210e12),
}


_H200 = Machine("H200", 4.8e12, 67e12, 989e12)


def machine_for(target: str, gpu: str = "") -> Machine:
    """The one that is named `gpu`, else that of the target or of the nearest older one. A roofline names it."""
    for machine in (_H200, *_MACHINES.values()):
        if gpu.endswith(machine.name):
            return machine
    older = [name for name in _MACHINES if TARGETS[name].capability <= TARGETS[target].capability]
    return _MACHINES[older[-1]]


@dataclass(frozen=True)
class Point:
    """A kernel. With no measured `rate` (operations a second) it is drawn on its roof."""

    label: str
    intensity: float  # operations for each byte
    kind: Kind  # what the intensity is
    rate: float | None = None
    tensor_cores: bool = False
    source: str = "measurement"  # of the rate


_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM, _LINE = 640, 60, 618, 15, 300, 20


def roofline(points: Sequence[Point], machine: Machine) -> Figure:
    """Points with no operations, or no bytes, have no place on logarithmic axes and are left out."""
    points = [point for point in points if 0 < point.intensity < math.inf]
    roofs = {"float32": machine.single} | (
        {"tensor cores": machine.half} if any(point.tensor_cores for point in points) else {}
    )
    rates = [point.rate or _bound(point, machine) for point in points]
    intensities = [point.intensity for point in points] + [peak / machine.bytes for peak in roofs.values()]
    across = _decades([1.0, 4 * max(intensities), *intensities])
    up = _decades([10.0 ** across[0] * machine.bytes, 1.5 * max(roofs.values()), *rates])

    def place(intensity: float, rate: float) -> tuple[float, float]:
        right = (math.log10(intensity) - across[0]) / (across[-1] - across[0])
        high = (math.log10(rate) - up[0]) / (up[-1] - up[0])
        return _LEFT + right * (_RIGHT - _LEFT), _BOTTOM - high * (_BOTTOM - _TOP)

    drawing = Drawing(_WIDTH, _BOTTOM + 55 + _LINE * len(points), f"Roofline of the {machine.name}")
    for decade in across:
        x, _ = place(10.0**decade, 1)
        drawing.line((x, _TOP), (x, _BOTTOM), stroke=RULE)
        drawing.text(x, _BOTTOM + 12, f"{10.0**decade:g}", "middle", 11, fill=FAINT)
    for decade in up:
        _, y = place(1, 10.0**decade)
        drawing.line((_LEFT, y), (_RIGHT, y), stroke=RULE)
        drawing.text(_LEFT - 5, y, f"{10.0 ** (decade - 12):g}", "end", 11, fill=FAINT)
    drawing.text((_LEFT + _RIGHT) / 2, _BOTTOM + 31, "operations for each byte of global memory", "middle")
    drawing.text(-(_TOP + _BOTTOM) / 2, 9, "TFLOP/s", "middle", transform="rotate(-90)")
    for name, peak in roofs.items():
        least = 10.0 ** across[0]
        start, ridge = place(least, least * machine.bytes), place(peak / machine.bytes, peak)
        drawing.line(start, ridge, (_RIGHT, ridge[1]), stroke=INK, stroke_width=2)
        drawing.text(_RIGHT - 4, ridge[1] - 17, f"{name}, {peak / 1e12:g} TFLOP/s", "end", 11)
    taken: list[tuple[float, float]] = []
    for number, (point, rate) in enumerate(zip(points, rates, strict=True), 1):
        speed = f"{rate / 1e12:.3g} TFLOP/s"
        bound = f"at most {speed}" if rate in roofs.values() else f"{speed} if no cache helps"
        speed = f"{speed} ({point.source})" if point.rate else f"{bound} (estimate)"
        figures = f"{point.intensity:.3g}/byte ({point.kind}), {speed}"
        y = _BOTTOM + 38 + _LINE * number
        true = free = place(point.intensity, rate)
        while any(math.dist(free, other) < 17 for other in taken):  # it would hide another, so it stands aside
            free = free[0] + 9, free[1] + 5
        taken.append(free)
        if free != true:
            drawing.line(true, free, stroke=INK)
        for spot in (free, (12.0, y)):
            _mark(drawing, spot, number, bool(point.rate), f"{point.label}: {figures}")
        drawing.text(28, y, f"{point.label}: {figures}", size=11)
        drawing.width = max(drawing.width, 32 + 6.7 * (len(point.label) + len(figures) + 2))
    return Figure(
        drawing.svg(),
        "A roofline plot shows what limits a kernel's speed. Under the slope it is memory, and under a flat roof it is "
        f"arithmetic. The lines are the maker's peaks for the {machine.name}, whose memory moves "
        f"{machine.bytes / 1e12:g} TB/s. A filled point has a measured time. A hollow one has none, and sits on the "
        "line. Caches serve some of a kernel's bytes, so a point can lie above the slope.",
    )


def _bound(point: Point, machine: Machine) -> float:
    return min(point.intensity * machine.bytes, machine.half if point.tensor_cores else machine.single)


def _decades(values: Sequence[float]) -> range:
    return range(math.floor(math.log10(min(values))), math.ceil(math.log10(max(values))) + 1)


def _mark(drawing: Drawing, spot: tuple[float, float], number: int, filled: bool, tip: str) -> None:
    colour = PALETTE[(number - 1) % 3]
    drawing.shape("circle", tip=tip, cx=spot[0], cy=spot[1], r=8, fill=colour if filled else PAPER, stroke=colour)
    drawing.text(*spot, str(number), "middle", 10, fill=PAPER if filled else colour, pointer_events="none")
