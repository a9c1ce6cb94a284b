"""A program specialized for one kind of device: its kernels' source, and its plans."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from fractalnb.cuda.printer.kernel import print_kernel
from fractalnb.data.collector import fewer_collections
from fractalnb.ir.expression import INDEX
from fractalnb.ir.launch import Kernel, Memory
from fractalnb.ir.plan import Plan
from fractalnb.ir.program import Type
from fractalnb.ir.tile import TileKernel
from fractalnb.runtime.arena import Storage
from fractalnb.runtime.cache import Cache
from fractalnb.runtime.prepared import Prepared
from fractalnb.runtime.queues import Queue
from fractalnb.runtime.verification import verify_if_asked
from fractalnb.specialize.plan.faults import Fault, planned_fault
from fractalnb.specialize.plan.lengths import Lengths
from fractalnb.specialize.plan.planner import Planner
from fractalnb.specialize.specialization import Specialization

_PLANS_KEPT = 16


class _Planned(NamedTuple):
    plan: Plan
    fault: Fault | None
    parts: Cache[Prepared]  # by whether it is the late one


class Executable:
    def __init__(self, specialization: Specialization, processors: int) -> None:
        self.specialization, self.nest = specialization, specialization.nest
        self.rooms = self.nest.first_rooms
        self.storage = Storage(self.nest, specialization.groups)
        self.late_storage = Storage(self.nest, specialization.groups, late=True) if self.nest.cotangents else None
        self.by_value = [buffer.type == Type(INDEX) for buffer in self.nest.inputs]  # an int32 number is passed so
        self.constants: dict[int, list[Memory]] = {}  # on each GPU
        self.planner = Planner(specialization, processors)
        self._prepared: Cache[_Planned] = Cache(_PLANS_KEPT)
        self._sources: dict[TileKernel, Kernel] = {}
        self._numbers = [number for number, passed in enumerate(self.by_value) if passed]
        self._lists = [buffer.number for buffer in self.nest.inputs if buffer.type.depth]

    def source(self, kernel: TileKernel) -> Kernel:
        if kernel not in self._sources:
            self._sources[kernel] = print_kernel(kernel)
        return self._sources[kernel]

    def plan(self, inputs: Sequence[Any], rooms: tuple[int, ...]) -> Plan:
        return self.plan_for(Lengths(inputs, rooms))

    def plan_for(self, lengths: Lengths) -> Plan:
        with self.compiling():
            return self.planner.plan(lengths)

    def compiling(self) -> AbstractContextManager[None]:
        """For work that makes the kernels if there are none yet, as the first plan does."""
        return nullcontext() if self._sources else fewer_collections()

    def prepare(self, queue: Queue, inputs: Sequence[Any], rooms: tuple[int, ...], late: bool = False) -> Prepared:
        """The `late` groups are prepared only when they are to run, so a call that never goes back compiles none."""
        if queue.keeps_plans:
            structures = [inputs[number]._structure for number in self._lists]
            key = queue, queue.guarded, rooms, *structures, *[int(inputs[number]) for number in self._numbers]
            planned = self._prepared.get(key, lambda: self._planned(inputs, rooms))
        else:
            planned = self._planned(inputs, rooms)
        return planned.parts.get(late, lambda: self._prepare(queue, planned, late))

    def _planned(self, inputs: Sequence[Any], rooms: tuple[int, ...]) -> _Planned:
        lengths = Lengths(inputs, rooms)
        fault = planned_fault(self.nest, lengths)
        plan = self.plan_for(lengths)
        verify_if_asked(plan, lengths)
        return _Planned(plan, fault, Cache(2))

    def _prepare(self, queue: Queue, planned: _Planned, late: bool) -> Prepared:
        groups = [group for group in planned.plan.groups if group.launches and group.kernel.group.late == late]
        with self.compiling():
            loaded = queue.load_all([self.source(group.kernel) for group in groups])
        storage = self.late_storage if late and self.late_storage else self.storage
        return Prepared(queue, storage, planned.plan, planned.fault, *loaded)
