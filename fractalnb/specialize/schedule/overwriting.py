"""Buffer reuse: storing each element of a value over an element that its thread has just read for the last time.

In this way the backward pass writes gradients over activations that it no longer needs.
"""

from __future__ import annotations

from collections import defaultdict

from fractalnb.ir import algebra
from fractalnb.ir.expression import Expression, find
from fractalnb.ir.nest import Buffer, Definition
from fractalnb.ir.stage import Group, Stage
from fractalnb.specialize.analysis.addresses import leaf_sizes
from fractalnb.specialize.analysis.dependence import reachable, stage_reads
from fractalnb.specialize.schedule.chains.stage import StreamedChainStage
from fractalnb.specialize.schedule.forming import FormedStage


def assign_overwrites(groups: list[Group]) -> None:
    """Store an equation of a recurrence over a value that only this equation still reads.

    Only recurrences gain from this. They hold all their values at once, whereas other kernels free theirs in turn.

    Before:
        z[g_step, column] = tanh(dot[g_step, column] * ...)
        z: a buffer for all its elements

    After:
        z: stored over dot
    """
    # A streamed chain has chosen its copies by the order in which its operands lie.
    chains = (stage for group in groups for stage in group.stages if isinstance(stage, StreamedChainStage))
    settled = {read.detail for stage in chains for read in stage_reads(stage)}
    later: dict[Buffer, set[tuple[Stage, Expression]]] = defaultdict(set)  # the reads from this group on
    loops = {each: group.loop for group in groups for each in group.definitions}
    for group in reversed(groups):
        for stage in group.stages:
            for read in stage_reads(stage):
                later[read.detail].add((stage, read))
        for stage in filter(_has_a_thread_for_each_element, group.stages if group.has_waits else ()):
            spent = [
                read
                for read in _certain_reads(stage)
                if len(later[read.detail]) == 1 and read.detail not in group.definitions and _is_whole(read.detail)
                if group.loop is None or loops[read.detail] is group.loop  # the next step would need it again
            ]
            for overwriter in (each for each in stage.definitions if _is_whole(each) and each not in settled):
                overwriter.overwrites = next((read for read in spent if _fits(overwriter, read)), None)
                spent = [read for read in spent if read is not overwriter.overwrites]


def _has_a_thread_for_each_element(stage: Stage) -> bool:
    """Such a thread computes all the stage's equations before it stores one, and no other reads what it does."""
    # Where a task has a single element, its idle threads load that too.
    plain = not isinstance(stage, FormedStage) and not stage.products and len(stage.points) < len(stage.axes)
    return plain and not find("reduce", *(each.body for each in stage.definitions))


def _certain_reads(stage: Stage) -> list[Expression]:
    """Those that no condition guards, and so are in range at every point."""
    bodies = [each.body for each in stage.definitions]
    certain = reachable(bodies, lambda part: part.operands if part.operation in ("pointwise", "cast") else ())
    return [read for read in find("read", *bodies) if read in certain and isinstance(read.detail, Definition)]


def _is_whole(definition: Definition) -> bool:
    exact = all(axis.length is axis.capacity for axis in definition.axes)
    exact = exact and not definition.scatters
    return exact and definition.kind in ("plain", "materialized") and definition.rolling_axis is None


def _fits(overwriter: Definition, read: Expression) -> bool:
    """Whether `read` gives each element of `heir` a place of its own, in leaves that are laid out alike."""
    overwritten = read.detail
    if (overwritten.dtype, len(overwritten.axes), leaf_sizes(overwritten)) != (
        overwriter.dtype,
        len(overwriter.axes),
        leaf_sizes(overwriter),
    ):
        return False
    for level, (axis, index) in enumerate(zip(overwriter.axes, read.operands, strict=True)):
        terms, _ = algebra.linear_form(index)
        step = terms.pop(algebra.at(axis), 0)
        shifted = index.planned and abs(step) == 1 and all(term.axes <= set(overwriter.axes[:level]) for term in terms)
        if not (index is algebra.at(axis) if axis.kind == "leaf" else shifted):
            return False
    return True
