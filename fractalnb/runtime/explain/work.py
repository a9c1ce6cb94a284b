"""The compiler's work on one call. Each level is made when it is first asked for, and none needs a GPU."""

from __future__ import annotations

from functools import cached_property

from fractalnb.data.errors import DataError
from fractalnb.ir.expression import INDEX
from fractalnb.ir.launch import Kernel
from fractalnb.ir.nest import Nest, Note
from fractalnb.ir.nest_printer import NestPrinter
from fractalnb.ir.plan import GroupPlan, Plan
from fractalnb.ir.stage import Group
from fractalnb.isa.targets import find_target
from fractalnb.runtime.backends import measured
from fractalnb.runtime.call import Call
from fractalnb.runtime.describe.notes import notes_on
from fractalnb.runtime.devices import default_target
from fractalnb.runtime.driver import executable_for
from fractalnb.runtime.executable import Executable
from fractalnb.runtime.options import Options, with_tuning
from fractalnb.runtime.variants import compiled_form
from fractalnb.specialize.plan.faults import planned_fault
from fractalnb.specialize.plan.lengths import Lengths


class Work:
    def __init__(self, call: Call, options: Options) -> None:
        self.call, self.options = call, with_tuning(call, options)
        self.function = compiled_form(call, self.options.schedule)
        self.target = find_target(options.target or default_target())

    @cached_property
    def _executable(self) -> Executable:
        return executable_for(self.function, self.options, self.target, self.target.processors)

    @property
    def nest(self) -> Nest:
        return self._executable.nest

    @property
    def groups(self) -> list[Group]:
        return self._executable.specialization.groups

    @property
    def passes(self) -> list[str]:
        """Those that changed something."""
        return self._executable.specialization.applied

    @cached_property
    def printer(self) -> NestPrinter:
        return NestPrinter(self.nest)

    @cached_property
    def lengths(self) -> Lengths:
        return Lengths([*self.call.values, *self.nest.constants], self._executable.rooms)

    @cached_property
    def plan(self) -> Plan:
        return self._executable.plan_for(self.lengths)

    def settle(self) -> None:
        """Raise what a call would for these lengths. Like a call, give up bounds that are too large to plan for."""
        try:
            self._check_and_plan()
        except DataError as error:
            # A rewrite moves the places of faults, and only the program as written has the right words.
            self.function = measured(self.function) if error._too_large else self.call.function
            del self._executable, self.lengths
            self._check_and_plan()

    def _check_and_plan(self) -> Plan:
        planned_fault(self.nest, self.lengths)
        return self.plan

    @cached_property
    def notes(self) -> list[Note]:
        return notes_on(self.nest, self.plan)

    @cached_property
    def scratch_bytes(self) -> int:
        """The peak of device memory beyond arguments and results: buffers, counters and the plan's tables."""
        plan, storage = self.plan, self._executable.storage
        tables = sum(len(table) for group in plan.groups if group.launches for table in group.tables.values())
        return sum(storage.lay_out(plan, INDEX.itemsize * storage.words(plan), False)[1]) + INDEX.itemsize * tables

    def source(self, group: GroupPlan) -> Kernel:
        return self._executable.source(group.kernel)
