"""A loop stage as tile IR: the states are put on the chip, and then each step goes through the equations of a row."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from fractalnb.ir import algebra
from fractalnb.ir.expression import INDEX, Axis, Expression
from fractalnb.ir.nest import Definition
from fractalnb.ir.skeleton import Block
from fractalnb.ir.tile import WARP, Tile, Tiling
from fractalnb.specialize.schedule.loops.affine import state_before
from fractalnb.specialize.schedule.loops.layout import VARIANTS, LoopLayout
from fractalnb.specialize.schedule.loops.stage import LoopStage
from fractalnb.specialize.schedule.rows.layout import Spread
from fractalnb.specialize.tile.builder import Value
from fractalnb.specialize.tile.evaluation import Binding, Evaluator, Task, held
from fractalnb.specialize.tile.loops.lanes import LaneScan
from fractalnb.specialize.tile.loops.prefetch import prefetching_loop
from fractalnb.specialize.tile.rows.lowering import RowLowering
from fractalnb.specialize.tile.rows.threads import RowIndices, RowTeam

# Where few threads must keep the memory busy, each has many loads in flight and most of its registers for them.
_WIDE_STEP = 512
_DEEP_PREFETCH, _PREFETCH, _PREFETCH_OF_RUNS = (32, 192), (8, 64), (1, 64)  # steps and registers


def lower_loop(task: Task, tiling: Tiling, stage: LoopStage) -> Block[Tile]:
    task.kernel.threads = tiling.rows
    lowering = _LoopLowering(RowTeam(task, tiling, tiling.width), stage, tiling)
    lowering.loop(lowering.outermost(), stage.loops)
    return task.builder.finish()


class _LoopLowering(RowLowering):
    layout: LoopLayout

    def __init__(self, team: RowTeam, stage: LoopStage, tiling: Tiling) -> None:
        layout = stage.layout(VARIANTS[tiling.variant])
        self._loop_stage, self._step, self._variant, self._whole_team = stage, layout.stage, layout.variant, team
        super().__init__(team.each_thread() if layout.variant.across_lanes else team, layout)
        self._starts = stage.chunks.states if stage.chunks else self._step.initial
        self._starts = {state: start for state, start in self._starts.items() if layout.is_primed(state)}
        self.row.primed = frozenset(each for each in self._step.first_steps if each.operands[2].detail in self._starts)

    def loop(self, evaluate: Evaluator, axes: Sequence[Axis]) -> None:
        if len(axes) == 1:
            self._innermost(evaluate, axes[0])
            return

        def step(each: RowIndices) -> list[Value]:
            self.loop(evaluate.binding({axes[0]: each.binding}), axes[1:])
            return []

        self.team.passes(evaluate, axes[0], Spread("down"), axes[0].length, step, shuffles=True)

    def _innermost(self, evaluate: Evaluator, axis: Axis) -> None:
        team, layout, across = self._whole_team, self.layout, self._variant.across_lanes
        (first, count), run = self._range(evaluate, axis), self._variant.lane_steps
        stop = held(evaluate(algebra.add(held(first), held(count))))
        starts = self._prime(evaluate.binding({axis: Binding(held(first), (team.exists,))}))

        def step(index: Value, *carried: Value) -> list[Value]:
            firsts = algebra.multiply(team.lane, run) if across else algebra.ZERO
            places = [algebra.add(firsts, place) for place in range(run)]
            # Unlike the indices, these cannot overflow.
            insides = [algebra.less(own, algebra.subtract(stop, held(index))) for own in places]
            evaluators = [
                evaluate.binding({axis: Binding(algebra.add(held(index), own), (team.exists, inside))})
                for own, inside in zip(places, insides, strict=True)
            ]
            states = dict(zip(layout.carried, carried, strict=True))
            affine = self._loop_stage.affine if across else None
            scan = affine and LaneScan(evaluators, self._step, affine, team.lane, insides[0])
            before = scan.states_before(states) if scan else states
            after = [before[state] for state in states]
            for inner in evaluators:
                self.row.values.update({(state, 1): value for state, value in zip(states, after, strict=True)})
                self.step(inner)
                if layout.exchanged or layout.shared_bytes:
                    team.barrier("the next step reads what this one wrote, and overwrites what it read")
                after = [self.team.widen(self.row.values[state, 0], self._shape(state)) for state in states]
            return [scan.from_lane(value, algebra.constant(WARP - 1)) for value in after] if scan else after

        trips = team.together(count) if team.size > 1 else count
        stride = WARP * run if across else 1
        prefetching_loop(self.builder, axis.name, first, trips, stride, starts, step, *self._prefetch())

    def _prefetch(self) -> tuple[int, int]:
        if self._variant.across_lanes:
            return _PREFETCH_OF_RUNS if self._variant.lane_steps > 1 else _PREFETCH
        is_small = self._whole_team.size <= WARP and not self._step.weights
        is_deep = is_small and not self._variant.many and self._step.line_count >= _WIDE_STEP
        return _DEEP_PREFETCH if is_deep else _PREFETCH

    def _range(self, evaluate: Evaluator, axis: Axis) -> tuple[Value, Value]:
        """The task's first step, and how many it takes."""
        chunks = self._loop_stage.chunks
        first, stop = (chunks.first, chunks.stop) if chunks else (algebra.ZERO, axis.length)
        count = algebra.maximum(algebra.subtract(stop, first), 0)
        if chunks and all(map(self._keeps_only_its_end, self.layout.buffered)):
            count = algebra.pointwise("where", algebra.equal(stop, axis.length), count, algebra.ZERO)
        exists = evaluate.mask(self._loop_stage.rows, None, self.team.exists)
        return evaluate(first), self.builder.pointwise("where", INDEX, exists, evaluate(count), evaluate(algebra.ZERO))

    def _shape(self, state: Definition) -> tuple[int, int]:
        return self.row.shape(state, algebra.read_in_place(state))

    def _prime(self, evaluate: Evaluator) -> list[Value]:
        """Put each state where the first step will look for it. Gives those that are carried in registers."""
        values: dict[Definition, Value] = {}

        def prime(state: Definition, evaluate: Evaluator) -> None:
            values[state] = evaluate(self._starts[state])
            if state in self.row.shared:
                self.share(evaluate, state_before(self._step, state), values[state])

        for state in self._starts:
            self.row.equation, self.builder.location = state, state.location
            self.for_each_element(evaluate, state, functools.partial(prime, state))
        if any(state in self.row.shared for state in self._starts):
            self.team.barrier("the initial state: written above, read below")
        return [
            self.team.own_copy(values.get(state) or self.builder.constant(0, state.dtype), self._shape(state))
            for state in self.layout.carried
        ]

    def _keeps_only_its_end(self, copy: Definition) -> bool:
        home = copy.overwrites
        if home is None or (axis := home.detail.rolling_axis) is None:
            return False
        reads = (read for read in self._step.served if read.detail is copy)
        on_chip = self.layout.is_primed(copy) and all(self._step.steps_back(read) is not None for read in reads)
        return on_chip and home.operands[home.detail.axes.index(axis)] is algebra.at(self._step.loops[-1])

    def stored(self, definition: Definition) -> tuple[Expression, Expression]:
        loop, read = self._step.loops[-1], algebra.read_in_place(definition)
        if not self._keeps_only_its_end(definition):
            return read, algebra.TRUE
        last = algebra.subtract(loop.length, 1)
        return algebra.substitute(read, {loop: last}), algebra.equal(algebra.at(loop), last)
