"""A program that has been through the passes, for one schedule and one target."""

from __future__ import annotations

import functools
import threading

from fractalnb.ir.nest import Nest, Note
from fractalnb.ir.program import Function
from fractalnb.ir.schedule import Schedule
from fractalnb.ir.stage import Group, Stage
from fractalnb.ir.tile import TileKernel, Tiling
from fractalnb.isa.targets import Target
from fractalnb.specialize.lower.program import lower
from fractalnb.specialize.pipeline import gpu_rewrites, run_rewrites, run_scheduling
from fractalnb.specialize.rewrite.staged_loops import derived_loops
from fractalnb.specialize.schedule.costs.tiling import choose_tilings
from fractalnb.specialize.schedule.forming import Unfit
from fractalnb.specialize.tile.kernel import make_kernel


class Specialization:
    """A program for one schedule and target. It holds no lengths; a kernel is made when a row count first needs it."""

    def __init__(self, function: Function, schedule: Schedule, target: Target, explain: int | None = None) -> None:
        self.schedule, self.target = schedule, target
        derived, refusals = derived_loops(function, schedule, target), []
        while True:
            try:
                self._schedule(lower(function, explain, derived))
                break
            except Unfit as unfit:
                for loop, reason in unfit.reasons.items():
                    derived.remove(loop)
                    refusals.append(Note(loop.location, reason))
        self.nest.notes += refusals
        self._kernels: dict[tuple[Group, int, bool], TileKernel] = {}
        self.tilings = functools.cache(self._tilings)
        self._lock = threading.Lock()

    def _schedule(self, nest: Nest) -> None:
        self.nest = nest
        self.applied = run_rewrites(nest, gpu_rewrites(self.schedule, self.target))  # the passes that changed something
        self.groups, formed = run_scheduling(nest, self.schedule, self.target)
        self.applied += formed

    def _tilings(self, group: Group, rows_class: int) -> dict[Stage, Tiling]:
        return choose_tilings(group, rows_class, self.schedule, self.target)

    def kernel(self, group: Group, rows_class: int, clustered: bool = False) -> TileKernel:
        with self._lock:
            if (key := (group, rows_class, clustered)) not in self._kernels:
                name = f"{self.nest.name}_kernel{self.groups.index(group)}"
                self._kernels[key] = make_kernel(
                    self.nest, group, name, rows_class, self.schedule, self.target, 1 + clustered
                )
            return self._kernels[key]
