"""Revising a plan for a new batch, where one argument's rows have new lengths and nothing else has changed.

A *base plan* is made for lengths that are rounded up to powers of two. Dropping its cells that have no rows leaves a
valid order, so one base plan serves many batches. The GPU may be idle meanwhile, so a revision does very little work.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fractalnb.data.fractal import FractalTensor
from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, Expression, closure, find
from fractalnb.ir.nest import Buffer, Size, Table
from fractalnb.ir.plan import GroupPlan, Launch, Plan
from fractalnb.ir.tile import ParameterSource, RowColumn
from fractalnb.specialize.plan.clusters import keep_step
from fractalnb.specialize.plan.lengths import Lengths, argument_of, starts_of
from fractalnb.specialize.plan.planner import Planner
from fractalnb.specialize.schedule.chains.stage import StreamedChainStage
from fractalnb.specialize.schedule.costs.tiling import ROW_CLASSES

_BASES_KEPT = 8
_MOST_LEAVES = 1 << 22  # beyond this, planning is little beside the kernels


class _Unrevisable(Exception):
    """Something follows from the lengths in a way that only the planner knows."""


class _Rounded:
    """Stands for the ragged argument in a base plan."""

    def __init__(self, lengths: np.ndarray) -> None:
        self.offsets = (starts_of(lengths).astype(np.int32),)
        self.values = range(self.offsets[0][-1])

    def __len__(self) -> int:
        return len(self.offsets[0]) - 1


class Reviser:
    """For calls like the one that has these `inputs` and this `plan`. Threads may share it."""

    def __init__(self, planner: Planner, inputs: Sequence[Any], argument: int, plan: Plan) -> None:
        self._planner, self._argument = planner, argument
        self._inputs = [_outline(value) for value in inputs]
        self._kernels = [group.kernel for group in plan.groups]
        waiting = [each.tiling.cell_rows for kernel in self._kernels if kernel.persistent for each in kernel.stages]
        self._cell_rows = waiting[0] if waiting else 1 << 31
        self._clustered = [kernel.group for kernel in self._kernels if kernel.cluster > 1]
        chosen = planner.specialization.schedule.pairs is None
        self._clusters_must_fill = chosen and any(kernel.persistent and kernel.cluster > 1 for kernel in self._kernels)
        self._bases: dict[bytes, _BasePlan | None] = {}
        self._refused = False

    @classmethod
    def of(cls, planner: Planner, inputs: Sequence[Any], plan: Plan) -> Reviser | None:
        nest = planner.specialization.nest
        ragged = [buffer for buffer in nest.inputs if buffer.type.depth > 1]
        if [each.type.depth for each in ragged] != [2] or nest.rooms or not all(each.launches for each in plan.groups):
            return None
        if any(each.loop for each in nest.definitions):
            return None
        return cls(planner, inputs, ragged[0].number, plan)

    def revise(self, offsets: np.ndarray) -> Plan | None:
        """None if the planner must be asked. The plan's counts of steps are those of its base plan."""
        if self._refused:
            return None
        falling = offsets[:-1] - offsets[1:]
        order = falling.argsort(kind="stable")
        ranked = falling.take(order)
        if self._clusters_must_fill and not keep_step(-ranked[:: max(self._cell_rows // 2, 1)]):
            return None
        key = bytes([(~each).bit_length() + 1 if each else 0 for each in ranked[:: self._cell_rows].tolist()])
        if key not in self._bases:
            if len(self._bases) >= _BASES_KEPT:
                self._bases = {}
            self._bases[key] = self._base(key, len(order))
        base = self._bases.get(key)
        return base.revise(offsets, -falling, order, ranked) if base else None

    def _base(self, key: bytes, rows: int) -> _BasePlan | None:
        rounded = (1 << np.frombuffer(key, np.uint8).astype(np.int64) >> 1).repeat(min(self._cell_rows, rows))[:rows]
        if not 0 < rounded.sum() <= _MOST_LEAVES:
            return None
        inputs = [_Rounded(rounded) if n == self._argument else value for n, value in enumerate(self._inputs)]
        plan = self._planner.plan(lengths := Lengths(inputs, ()), self._clustered)
        if [group.kernel for group in plan.groups] != self._kernels:
            return None
        try:
            return _BasePlan(_Analysis(self._argument), self._planner, lengths, plan)
        except _Unrevisable:
            self._refused = True
            return None


def _outline(value: Any) -> Any:
    """What a plan may read of an argument that is not ragged. Keeping the argument would keep its memory."""
    if isinstance(value, FractalTensor):
        return _Flat(len(value))
    return value if isinstance(value, np.ndarray) and not value.shape else None


class _Flat:
    def __init__(self, length: int) -> None:
        self.values = range(length)

    def __len__(self) -> int:
        return len(self.values)


class _Analysis:
    """What changes with the lengths of one argument, and how."""

    def __init__(self, argument: int) -> None:
        self.argument, self.varies = argument, functools.cache(self._varies)

    def _varies(self, thing: Any) -> bool:
        match thing:
            case Expression():
                return any(self.varies(part.detail) for kind in ("size", "lookup") for part in find(kind, thing))
            case Axis():
                return self.varies(thing.capacity) or any(map(self.varies, thing.outer))
            case Size(kind="chunk"):
                return True
            case Size(kind="leaves"):
                return thing.source == self.argument
            case Table(kind="offsets" | "lengths"):
                return thing.source[0] == self.argument
            case Size() | Table():
                return self.varies(thing.source)
            case tuple():
                return any(map(self.varies, thing))
        return False

    def is_nest(self, axes: tuple[Axis, ...]) -> bool:
        """Whether these are the argument's two levels."""
        outer = axes[0].capacity.detail if axes else None
        counted = isinstance(outer, Size) and (outer.kind, outer.source) == ("count", self.argument)
        return counted and argument_of(axes) == self.argument

    def recipe(self, source: Size | Table) -> str:
        """The name in `_BasePlan.revise` of what varies."""
        match source:
            case Size(kind="leaves"):
                return "total"
            case Table(kind="offsets" | "lengths"):
                return source.kind
            case Size(kind="total") | Table() if self.is_nest(source.source):
                return "offsets" if source.kind == "starts" else source.kind
        raise _Unrevisable

    def row_recipe(self, source: RowColumn) -> str:
        """Likewise for a column of sorted rows, which is that table in their order."""
        row, value = algebra.at(source.stage.rows[0]), source.value
        if value is row:
            return "rows"
        if value.operation == "lookup" and value.operands[0] is row and self.varies(value.detail):
            return self.recipe(value.detail)
        raise _Unrevisable


class _BasePlan:
    def __init__(self, analysis: _Analysis, planner: Planner, lengths: Lengths, plan: Plan) -> None:
        nest, factors, processors = planner.specialization.nest, planner.factors, planner.processors
        for failed in (check.failed for check in nest.checks if check.alarm is None):
            axes = closure(failed.axes)
            if analysis.varies((failed, axes)) or np.any(lengths.evaluate(failed, lengths.points(axes)[0])):
                raise _Unrevisable
        self._groups = [_BaseGroup(analysis, lengths, group, processors) for group in plan.groups]
        self._elements, self._steps = plan.elements, plan.sequential_steps
        self._per_leaf: list[tuple[Buffer, int]] = []
        for buffer, own in factors.items():
            if (varying := [each for each in own if analysis.varies(each)]) and plan.elements[buffer]:
                if len(varying) > 1 or varying[0].operation != "size" or analysis.recipe(varying[0].detail) != "total":
                    raise _Unrevisable
                self._per_leaf.append((buffer, plan.elements[buffer] // lengths.number(varying[0])))
        self._offsets = [
            [None if analysis.varies(result.levels[: level + 1]) else offsets for level, offsets in enumerate(levels)]
            for result, levels in zip(nest.results, plan.result_offsets, strict=True)
        ]
        for level in (level for levels in plan.result_offsets for level in levels):
            level.flags.writeable = False  # results share them
        for result in nest.results:
            if analysis.varies(result.levels) and not analysis.is_nest(result.levels):
                raise _Unrevisable
        self._rows = np.arange(lengths.size(Size("count", analysis.argument, "rows")), dtype=np.int32)

    def revise(self, offsets: np.ndarray, lengths: np.ndarray, order: np.ndarray, ranked: np.ndarray) -> Plan | None:
        total = offsets.item(-1)
        known = {"rows": self._rows, "offsets": offsets, "lengths": lengths, "owners": self._rows.repeat(lengths)}
        groups = []
        for group in self._groups:
            if not group.fewest <= total <= group.most:
                return None
            groups.append(group.revise(known, total, order, ranked))
        elements = self._elements.copy()
        for buffer, count in self._per_leaf:
            elements[buffer] = count * total
        results = [[offsets if level is None else level for level in levels] for levels in self._offsets]
        return Plan(groups, elements, results, self._steps)


class _BaseGroup:
    """A wavefront over the argument's rows, a grid over its leaves, or a group whose cells do not change."""

    def __init__(self, analysis: _Analysis, lengths: Lengths, planned: GroupPlan, processors: int) -> None:
        kernel, group = planned.kernel, planned.kernel.group
        if not planned.launches:
            raise _Unrevisable
        self._base = replace(planned, tables=planned.tables.copy())
        self.cell_rows, self.fewest, self.most = 0, 1, (1 << 31) - 1
        self._most_blocks = processors * kernel.blocks_per_processor if kernel.pipeline else 1 << 31
        self._column, self._width, self._over_leaves = 0, len(kernel.fields), False
        if isinstance(group.stages[0], StreamedChainStage):
            raise _Unrevisable
        if any(analysis.varies((*stage.points, *stage.rows, *stage.loops)) for stage in group.stages):
            self._column = list(kernel.fields).index("row_count")
            (self._describe_wavefront if group.has_waits else self._describe_grid)(analysis, lengths)
        self._totals = [each for each in planned.numbers if isinstance(each, Size) and analysis.varies(each)]
        if any(analysis.recipe(each) != "total" for each in self._totals):
            raise _Unrevisable
        self._tables: list[tuple[ParameterSource, str, bool]] = []
        for source in planned.tables:
            if isinstance(source, Table) and analysis.varies(source):
                self._tables.append((source, analysis.recipe(source), False))
            elif isinstance(source, RowColumn):
                if not self.cell_rows:
                    raise _Unrevisable
                self._tables.append((source, analysis.row_recipe(source), True))

    def _describe_wavefront(self, analysis: _Analysis, lengths: Lengths) -> None:
        kernel, group = self._base.kernel, self._base.kernel.group
        record, names = self._base.tables["cells"].reshape(-1, self._width), list(kernel.fields)
        self._first_rows, steps = record[:, names.index("first_row")].astype(np.intp), np.zeros(len(record), np.intp)
        self.cell_rows = kernel.stages[0].tiling.cell_rows
        for number, each in enumerate(kernel.stages):
            stage, tiling, axis = each.stage, each.tiling, group.sort_axis(each.stage.rows)
            one_tile = tiling.cell_rows == self.cell_rows and tiling.cell_rows * tiling.row_size <= tiling.task_rows
            if axis not in stage.points or not one_tile or not analysis.is_nest((*stage.rows, axis)):
                raise _Unrevisable
            indices = (index for wait in stage.distinct_waits for _, index in wait.points)
            if analysis.varies((*(other for other in stage.points if other is not axis), *indices)):
                raise _Unrevisable
            own = record[:, 0] == number if "stage" in names else slice(None)
            steps[own] = record[own, names.index(f"point_{stage.points.index(axis)}")]
        self._steps, self._depths = steps, -np.arange(steps.max(initial=0) + 1, dtype=np.int32)
        self._describe_waits(record, names)

    def _describe_waits(self, record: np.ndarray, names: list[str]) -> None:
        """Find the waits that a revision may have to cancel, because the cell that they wait for may be dropped."""
        kernel = self._base.kernel
        plain = kernel.persistent and not kernel.weight_stationary and kernel.batched_cells == 1
        signals, first = record[:, [name.startswith("signal_") for name in names]], names.index("wait_0")
        if not plain or len(self._base.tables["tasks"]) != len(record) or np.bincount(signals.ravel())[1:].max() > 1:
            raise _Unrevisable
        signallers = np.zeros(self._base.counters, np.intp)
        signallers[signals] = np.arange(len(record))[:, None]
        self._record, self._part, self._parts = record, names.index("part"), record[:, names.index("part")].copy()
        self._lapsing = []  # a column of needs, and the cell that each is for
        for column in range(first + 1, len(names), 2):
            # A cell of the same or longer rows, at the same or an earlier step, is there whenever its reader is.
            awaited = signallers[record[:, column - 1]]
            beyond = (self._steps[awaited] > self._steps) | (self._first_rows[awaited] > self._first_rows)
            if (beyond & (record[:, column] > 0)).any():
                self._lapsing.append((column, awaited))

    def _describe_grid(self, analysis: _Analysis, lengths: Lengths) -> None:
        (each,) = self._base.kernel.stages
        stage = each.stage
        if stage.points or stage.loops or not analysis.is_nest(stage.rows):
            raise _Unrevisable
        # With fewer rows, the planner would choose another kernel.
        rows = lengths.total(stage.rows) * stage.line_count
        if rows <= ROW_CLASSES[-1] or len(self._base.tables["cells"]) != self._width:
            raise _Unrevisable
        self.fewest, self.most = ROW_CLASSES[-1] // stage.line_count + 1, each.tiling.cell_rows
        self._over_leaves = True

    def revise(self, known: dict[str, np.ndarray], total: int, order: np.ndarray, ranked: np.ndarray) -> GroupPlan:
        base = self._base
        numbers, tables, launches = base.numbers.copy(), base.tables.copy(), base.launches
        for source in self._totals:
            numbers[source] = total
        for table, name, ordered in self._tables:
            tables[table] = known[name].take(order) if ordered else known[name]
        if self.cell_rows:
            live = ranked.searchsorted(self._depths).take(self._steps) - self._first_rows
            alive = live > 0
            (kept,) = alive.nonzero()
            record, stop = self._record.take(kept, axis=0), len(kept) * base.kernel.grain
            record[:, self._column] = np.minimum(live.take(kept), self.cell_rows)
            record[:, self._part] = self._parts[: len(kept)]
            for column, awaited in self._lapsing:
                record[:, column] *= alive.take(awaited.take(kept))
            tables["cells"], tables["tasks"] = record.reshape(-1), tables["tasks"][: len(kept)]
            launches = [Launch(base.kernel.blocks_for(stop, launches[0].blocks), 0, stop)]
        elif self._over_leaves:
            record = tables["cells"] = tables["cells"].copy()
            tiling, record[self._column] = base.kernel.stages[0].tiling, total
            parts = numbers["parts"] = -(-total * tiling.row_size // tiling.task_rows) * tiling.column_tiles
            launches = [Launch(base.kernel.blocks_for(parts, self._most_blocks), 0, parts)]
        return GroupPlan(base.kernel, launches, base.counters, base.steps, numbers, tables)
