"""Finding the recurrences that one task can go through, and the equations that are best computed along the way."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, Expression, find, subexpressions
from fractalnb.ir.nest import Definition
from fractalnb.specialize.analysis.dependence import components, reachable, sources
from fractalnb.specialize.analysis.instructions import fits_tensor_cores
from fractalnb.specialize.analysis.loops import OwnAxes, carrying_loops, independent_axes
from fractalnb.specialize.analysis.products import weight_axes
from fractalnb.specialize.schedule.forming import Forming
from fractalnb.specialize.schedule.loops.affine import Affine, find_affine
from fractalnb.specialize.schedule.loops.chunks import cut_into_chunks, may_be_cut
from fractalnb.specialize.schedule.loops.layout import VARIANTS, LoopLayout
from fractalnb.specialize.schedule.loops.members import Members
from fractalnb.specialize.schedule.loops.stage import LoopStage
from fractalnb.specialize.schedule.loops.step import Step, make_step
from fractalnb.specialize.schedule.rows.work import RowWork, find_work

_MOST_EQUATIONS = 32
_MOST_JOINED_PARTS = 600  # of the expressions that need not be in the loop
# One team does all the work of its row. Past these amounts, spreading it over the GPU is worth a wait at each step.
_LARGEST_STEP = 1 << 16
_LARGEST_ELEMENT = 2048  # of a list inside the row
_LIGHT_STEP = 256  # for which a warp suffices
# A processor does about this many multiplications while a wavefront takes one step, less a fixed cost for each task.
_WORK_IN_A_WAIT, _TASK_COST = 175_000, 8192
_FEW_WEIGHTS = 4096  # more than these, if all rows share them, are left to the tensor cores
_OF_TILES = ("launch", "instruction", "rows", "columns", "slots", "pairs")  # who sets one of these wants tiles


def form_loops(forming: Forming) -> None:
    """Run a recurrence whose state fits one team of threads as a loop inside one task, instead of a task for each step.

    What reads the state step by step joins the loop, so that the state need not be stored.

    Before:
        total[x_step] = sum(k < 32: 1 if (x_step == 0) else h[x_step - 1, k])
        h[x_step, column] = xs[x_step, column] + divide(... h[x_step - 1, column], total[x_step])
        result[result_i, column] = h[result_i, column]

    After:
        LoopStage(total, h, result): loops x_step
    """
    _form(forming, list(forming.nest.definitions), may_cut=True)


def _form(forming: Forming, among: Sequence[Definition], may_cut: bool) -> None:
    wanted = set(among)
    for cycle in components(forming.nest.definitions, sources):
        if cycle[0] not in wanted or cycle[0] not in forming.cycles or not _is_free(forming, cycle):
            continue
        if (members := _best_members(forming, cycle)) is None:
            continue
        step = make_step(members)
        form = _affine(forming, step)
        reads = (read for each in members.placed for read in forming.reads[each] if read.detail in members.placed)
        stage = LoopStage(
            [each.overwrites.detail for each in step.definitions if each.overwrites],
            rows=step.rows,
            lines=step.lines,
            loops=step.loops,
            served=frozenset(reads),
            step=step,
            affine=form if isinstance(form, Affine) else None,
            why_sequential=form if isinstance(form, str) else "",
        )
        added = (
            cut_into_chunks(forming, stage) if stage.affine and may_cut and may_be_cut(stage, forming.schedule) else []
        )
        if added:
            place = min(map(forming.nest.definitions.index, stage.definitions))
            forming.nest.definitions[place:place] = added
            forming.survey()
        forming.claim(stage)
        if added:
            _form(forming, added, may_cut=False)


def _is_free(forming: Forming, unit: Sequence[Definition]) -> bool:
    return not any(
        each in forming.stage_of or each.wavefront or each.staged or each.kind in ("alarm", "outer") for each in unit
    )


def _affine(forming: Forming, step: Step) -> Affine | str:
    return find_affine(step) if forming.schedule.parallel_scans else "the schedule has parallel_scans=False"


def _best_members(forming: Forming, cycle: Sequence[Definition]) -> Members | None:
    """With as many tasks as can be, unless fewer let a reduction join the loop and so store less."""
    independent = independent_axes(cycle)
    loops = carrying_loops(cycle, independent)
    if not loops or len(cycle) > _MOST_EQUATIONS or any(axis.size == 0 for each in cycle for axis in each.axes):
        return None
    widest = _start(forming, cycle, independent, loops)
    if widest is None or len(loops) > 1:
        return widest
    options = [_Grower(forming, widest).grow()]
    if any(reader.body.reduces for reader in _outside_readers(forming, options[0])):
        for line in (axis for axis in independent if axis.kind == "leaf"):
            fewer = _start(forming, cycle, {axis: own for axis, own in independent.items() if axis is not line}, loops)
            if fewer and _amount(fewer) <= max(_LIGHT_STEP, _amount(widest)):
                options.append(_Grower(forming, fewer).grow())
    return min(options, key=lambda members: _stored_elements(forming, members))


def _start(
    forming: Forming, cycle: Sequence[Definition], independent: dict[Axis, OwnAxes], loops: tuple[Axis, ...]
) -> Members | None:
    members = Members.of(forming.nest, cycle, independent, loops)
    if members is None:
        return None
    step = make_step(members)
    products = find("dot", *(each.moved.body for each in members.placed.values()))
    if products and not _beats_a_wavefront(forming, step, products):
        return None
    return members if _fits_a_team(step) else None


def _beats_a_wavefront(forming: Forming, step: Step, products: Sequence[Expression]) -> bool:
    """Tensor cores take many rows for the price of one. A team has no wait between steps, but takes only its own."""
    schedule, lists = forming.schedule, forming.nest.lists if step.rows else 1
    if not step.weights or lists is None or any(getattr(schedule, name) is not None for name in _OF_TILES):
        return False
    are_shared = all(weight_axes(product).isdisjoint(step.axes) for product in products)
    if are_shared and step.weights > _FEW_WEIGHTS and fits_tensor_cores(products[0].dtype, forming.target):
        return False
    return lists * step.line_count * (step.weights + _TASK_COST) <= _WORK_IN_A_WAIT * forming.target.processors


def _fits_a_team(step: Step) -> bool:
    works = [work for each in step.definitions if (work := find_work(each, len(step.axes))) and _is_small(work)]
    if len(works) < len(step.definitions):
        return False
    # A lone list may be long enough to fill the GPU, unless a reduction already funnels it through one team.
    if any(work.ragged for work in works) and not (step.rows or any(work.has_ragged_reduction for work in works)):
        return False
    layouts = (LoopLayout(step.without_storing(), variant) for variant in VARIANTS if not variant.across_lanes)
    return not step.weights or all(each.overwrites for layout in layouts for each in layout.buffered)


def _is_small(work: RowWork) -> bool:
    return work.ragged <= 1 and work.amount <= (_LARGEST_ELEMENT if work.ragged else _LARGEST_STEP)


def _amount(members: Members) -> int:
    works = (find_work(each.moved, len(members.axes)) for each in members.placed.values())
    return max((work.amount for work in works if work), default=1)


def _outside_readers(forming: Forming, members: Members) -> list[Definition]:
    return [reader for each in members.placed for reader in forming.readers[each] if reader not in members.placed]


def _stored_elements(forming: Forming, members: Members) -> int:
    def is_stored(member: Definition) -> bool:
        return member.kind == "result" or any(reader not in members.placed for reader in forming.readers[member])

    return sum(math.prod(axis.size or 1 for axis in each.axes) for each in members.placed if is_stored(each))


class _Grower:
    """Adds readers of the loop's values, producers that only the loop reads, and recurrences along the same list."""

    def __init__(self, forming: Forming, members: Members) -> None:
        self._forming, self._members, self._seed = forming, members, next(iter(members.placed))
        self._step, self._budget = make_step(members), _MOST_JOINED_PARTS
        self._is_affine = isinstance(_affine(forming, self._step), Affine)
        works = [work for each in self._step.definitions if (work := find_work(each, len(members.axes)))]
        self._largest = max(_LIGHT_STEP // 4, *(work.amount for work in works))
        self._has_a_team = any(work.extents for work in works)
        self._ragged = {extent for work in works for extent in work.extents.values() if not algebra.is_constant(extent)}

    def grow(self) -> Members:
        while any(map(self._try, self._candidates())):
            pass
        return self._members

    def _candidates(self) -> Iterator[list[Definition]]:
        forming, placed = self._forming, self._members.placed
        producers = [read.detail for each in placed for read in forming.reads[each]]
        producers = [each for each in producers if each in forming.cycles or self._serves_only_the_loop(each)]
        siblings = [each for each in forming.cycles if each.axes == self._seed.axes]
        for guest in dict.fromkeys([*_outside_readers(forming, self._members), *producers, *siblings]):
            unit = forming.recurrence(guest) if guest in forming.cycles else [guest]
            if guest not in placed and _is_free(forming, unit) and forming.may_share_a_stage(self._seed, guest):
                yield unit

    def _serves_only_the_loop(self, producer: Definition) -> bool:
        """A reduction that needs no state is better done for all the steps at once."""
        if self._has_a_team and len(producer.axes) <= len(self._members.axes) and not self._members.lines:
            return False  # a whole team would repeat what takes one number for each step to store
        readers = self._forming.readers[producer]
        return (
            producer.kind == "plain" and not producer.body.reduces and all(x in self._members.placed for x in readers)
        )

    def _try(self, unit: Sequence[Definition]) -> bool:
        size = sum(1 for _ in subexpressions(each.body for each in unit))
        if size > self._budget or len(self._members.placed) + len(unit) > _MOST_EQUATIONS:
            return False
        larger = self._members.joined_by(unit, unit[0] in self._forming.cycles)
        if larger is None or not all(self._is_affordable(larger.placed[each].moved) for each in unit):
            return False
        if self._needs_itself(larger):
            return False
        if self._step.weights or (self._is_affine and any(larger.distances(unit))):
            step = make_step(larger)
            is_affine = isinstance(_affine(self._forming, step), Affine)
            if self._is_affine > is_affine or bool(step.weights) != bool(self._step.weights) or not _fits_a_team(step):
                return False
        self._members, self._budget = larger, self._budget - size
        return True

    def _is_affordable(self, moved: Definition) -> bool:
        work = find_work(moved, len(self._members.axes))
        if work is None or not _is_small(work) or work.amount > self._largest:
            return False
        return all(algebra.is_constant(extent) or extent in self._ragged for extent in work.extents.values())

    def _needs_itself(self, members: Members) -> bool:
        """Whether some equation outside the loop reads one member, and is needed by another."""
        forming = self._forming
        outside = {read.detail for each in members.placed for read in forming.reads[each]} - members.placed.keys()
        needed = reachable(outside, lambda each: (read.detail for read in forming.stage_reads(each)))
        return not needed.isdisjoint(members.placed)
