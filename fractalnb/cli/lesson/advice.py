"""What makes a right kernel slow: uncoalesced accesses, bank conflicts and float64, each at its line."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fractalnb.cli.lesson.occupancy import WARP
from fractalnb.cli.lesson.recording import Recording, Touch
from fractalnb.emulator.report import Place
from fractalnb.emulator.traffic import BANKS, SECTOR

_FLOAT64_ARITHMETIC = re.compile(r"\b(fma|add)(\.\w+)*\.f64\b")
_WHY_FLOAT64 = "Most GPUs are far slower in float64, and it takes twice the registers."


@dataclass(frozen=True)
class Advice:
    kind: Literal["uncoalesced", "bank conflicts", "float64"]
    file: str
    line: int
    message: str


def advice(recording: Recording, kernel: Place, ptx: str) -> list[Advice]:
    """`kernel` is the place of its `def`, and `ptx` is empty if there is no compiler."""
    firsts: dict[tuple[Place, str, bool], Touch] = {}  # a line's later rounds have the pattern of its first
    for phase in recording.phases:
        for touch in phase.touches:
            firsts.setdefault((touch.place, touch.name, touch.reads), touch)
    found = [each for touch in firsts.values() if (each := (_conflicts if touch.shared else _uncoalesced)(touch))]
    return found + list(_float64(recording, kernel, ptx))


def _first_warp(touch: Touch) -> np.ndarray:
    """The different addresses that the first warp asks for."""
    warps = touch.threads // WARP
    return np.unique(touch.access.runs[warps == warps.min()]) * touch.access.size


def _uncoalesced(touch: Touch) -> Advice | None:
    addresses = _first_warp(touch)
    sectors, used = len(np.unique(addresses // SECTOR)), len(addresses) * touch.access.size
    if sectors <= WARP * 4 // SECTOR or 2 * used > sectors * SECTOR:
        return None
    return Advice(
        "uncoalesced",
        *touch.place,
        f"An uncoalesced {'load of' if touch.reads else 'store to'} {touch.buffer.name}. One warp touches {sectors} "
        f"sectors of {SECTOR} bytes, and uses {used} of those {sectors * SECTOR:,} bytes. Let neighbours in "
        "threadIdx.x take neighbouring columns.",
    )


def _conflicts(touch: Touch) -> Advice | None:
    if not touch.access.conflicts:
        return None
    passes = 1 + touch.access.conflicts / len(np.unique(touch.threads // WARP))
    remedy = ", or give the tile one more column than it needs."
    if touch.buffer.shape and touch.buffer.shape[-1] % 2:
        remedy = ". A spare column helps only a warp that goes down a column. It hinders one that spans two rows."
    return Advice(
        "bank conflicts",
        *touch.place,
        f"Bank conflicts in {touch.name}. Threads of one warp {'read' if touch.reads else 'write'} different words of "
        f"one of the {BANKS} banks, so they take {passes - 1:.3g} extra turn{'s' * (passes != 2)}. Let neighbours in "
        f"threadIdx.x take neighbouring words{remedy}",
    )


def _float64(recording: Recording, kernel: Place, ptx: str) -> Iterator[Advice]:
    lines = linecache.getlines(kernel.file)
    numbers = [*range(kernel.line, len(lines) + 1), *range(1, kernel.line)]  # its device functions may stand above it
    for name in recording.wide:
        assigns = re.compile(rf"\s*(\w+\s*[,=]\s*)*{re.escape(name)}\s*(,[\w\s,]*)?=")
        line = next((number for number in numbers if assigns.match(lines[number - 1])), kernel.line)
        why = "In Numba a sum that starts as 0.0, or as 0, is a float64: start it as float32(0)."
        if ".array" in linecache.getline(kernel.file, line):
            why = "Declare it with float32."
        yield Advice("float64", kernel.file, line, f"{name} is a float64. {why} {_WHY_FLOAT64}")
    if not recording.wide and _FLOAT64_ARITHMETIC.search(ptx):
        why = "A bare 0.0 or 0 is enough, as in `x if inside else 0.0`: write float32(0)."
        yield Advice("float64", *kernel, f"Numba does some of the arithmetic in float64. {why} {_WHY_FLOAT64}")
