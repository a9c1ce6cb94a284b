"""A recorded walk, as its pictures and their captions need it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from fractalnb.cli.lesson.recording import Phase, Recording, marked
from fractalnb.cli.rendering import counted
from fractalnb.ladder.kernels import Shape

_MOST_TILES = 4


def bounds(mask: np.ndarray) -> str:
    """The least slices that hold every marked element."""
    spans = (np.flatnonzero(mask.any(axis=axis)) for axis in (1, 0))
    return "[" + ", ".join(f"{at[0]}:{at[-1] + 1}" if len(at) > 1 else str(at[0]) for at in spans) + "]"


@dataclass(frozen=True)
class SharedTile:
    """A shared array, or one half of a double buffer, at the end of a phase. The arrays have two axes."""

    name: str
    marks: np.ndarray  # "a2" for an element of a's second tile along k, "0" for zero, "?" if unwritten, else "+"
    origins: np.ndarray  # each element's flat index in its operand, or -1
    holds: str  # such as "a[0:4, 4:8]"
    written: np.ndarray  # in this phase
    read: np.ndarray  # in this phase, by the thread that the pictures follow


@dataclass(frozen=True)
class Walk:
    recording: Recording
    tile: Shape  # rows, depth, columns

    @property
    def has_shared(self) -> bool:
        return bool(self.recording.phases[-1].tiles)

    @property
    def thread(self) -> int:
        """The one that the pictures follow. It is inside the block, so that its row and column stand out."""
        side = math.isqrt(self.recording.threads)
        return side * 3 // 8 * side + side * 5 // 8

    def tile_of(self, name: str) -> tuple[int, int]:
        rows, depth, columns = self.tile
        return {"a": (rows, depth), "b": (depth, columns), "c": (rows, columns)}[name]

    def before(self, phase: Phase) -> list[Phase]:
        phases = self.recording.phases
        return phases[: next(number for number, each in enumerate(phases) if each is phase)]

    def shared_tiles(self, phase: Phase) -> list[SharedTile]:
        """Every phase has the same tiles, also before the kernel first touches one."""
        tiles = []
        for buffer, last in self.recording.phases[-1].tiles.items():
            values = phase.tiles.get(buffer, np.full(last.shape, np.nan))
            written = marked(values.shape, phase.of_tile(buffer, reads=False))
            read = marked(values.shape, phase.of_tile(buffer, reads=True), self.thread)
            halves = [each.reshape(-1, *np.atleast_2d(values).shape[-2:]) for each in (values, written, read)]
            for number, half in enumerate(zip(*halves)):
                tiles.append(self._shared_tile(buffer.name + f"[{number}]" * (values.ndim > 2), *half))
        return tiles[:_MOST_TILES]

    def _shared_tile(self, name: str, values: np.ndarray, written: np.ndarray, read: np.ndarray) -> SharedTile:
        marks = np.where(np.isnan(values), "?", np.where(values == 0, "0", "+")).astype("U2")
        origins, holds = np.full(values.shape, -1), []
        for operand in "ab":
            found, shape = self.recording.origins(operand, values), self.recording.shape_of(operand)
            if (own := found >= 0).any():
                rows, columns = np.divmod(found, shape[1])
                steps = (columns if operand == "a" else rows)[own] // self.tile[1] + 1
                marks[own], origins[own] = np.char.add(operand, steps.astype(str)), found[own]
                source = np.zeros(shape, bool)
                source.flat[found[own]] = True
                turned = min(values.shape) > 1 and own[:2, :2].all() and found[1, 0] == found[0, 0] + 1
                holds.append(operand + bounds(source) + ".T" * bool(turned))
        return SharedTile(name, marks, origins, ", ".join(holds), written, read)

    def summary(self, phase: Phase) -> str:
        """One line of counts."""
        if phase.kind == "barrier":
            return "all threads wait for each other"
        if phase.kind == "store":
            stored, stores = self.recording.touched("c", phase), sum(len(each.threads) for each in phase.touches)
            return f"c{bounds(stored)}, in {counted(stores, 'global store')}" if stores else "nothing is stored to c"
        shared = phase.kind == "multiply"
        found = {
            name: mask
            for name in "ab"
            if (mask := (self.recording.multiplied if shared else self.recording.touched)(name, phase)).any()
        }
        touches = [each for each in phase.touches if each.reads and each.shared == shared]
        what = " and ".join(name + bounds(mask) for name, mask in found.items())
        loads = counted(sum(len(each.threads) for each in touches), f"{'shared' if shared else 'global'} load")
        if not found:
            return f"{loads}, of nothing that came from a or b" if touches else "only shared memory is written"
        times = sum(each.elements.size for each in touches) / sum(int(mask.sum()) for mask in found.values())
        return f"{what}: {loads}, " + ("each element once" if times == 1 else f"each element {times:.3g} times")

    def story(self, phase: Phase) -> str:
        """The counts, and what the phase is for."""
        last = next(reversed([each.kind for each in self.before(phase) if each.kind != "barrier"]), None)
        if phase.kind == "barrier":
            why = {
                "load": "After it, a thread may read what the others have stored.",
                "multiply": "After it, nobody is still reading the tiles, so they may be overwritten.",
            }.get(last or "", "")
        elif phase.kind == "load" and not self.has_shared:
            why = "Each thread loads its own operands from global memory, though its neighbours need the same ones."
        elif phase.kind == "load" and all(each.shared for each in phase.touches):
            why = "The threads store what they have in registers, and have nothing more to fetch."
        elif phase.kind == "load" and phase.touches[0].shared and not phase.touches[-1].shared:
            why = "The threads store what they fetched a step ago, and start the loads of the step after it."
        else:
            why = {
                "load": "The threads share the work of bringing the tiles from global memory to shared memory.",
                "multiply": "Each thread adds products to its own total. The outlined elements are those of thread "
                f"{self.thread}. Totals stay in registers, so c is not written yet.",
                "store": "The walk along k is over, and each thread writes its total.",
            }[phase.kind]
        return f"{phase.kind.capitalize()}: {self.summary(phase)}. {why}".strip()
