"""The passes, in order. Each pass's docstring shows a small program before and after it.

A pass runs if the condition beside it holds. `fractalnb show PROGRAM --stage nest` prints the equations after them all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from fractalnb.ir.nest import Nest
from fractalnb.ir.nest_verifier import verify_nest
from fractalnb.ir.schedule import Schedule
from fractalnb.ir.stage import Group
from fractalnb.isa.targets import Target
from fractalnb.specialize.analysis.instructions import tensor_instruction
from fractalnb.specialize.rewrite.align import align_axes
from fractalnb.specialize.rewrite.blocking import block_lists
from fractalnb.specialize.rewrite.comparisons import materialize_compared
from fractalnb.specialize.rewrite.concat_reductions import reduce_pieces
from fractalnb.specialize.rewrite.contractions import find_contractions
from fractalnb.specialize.rewrite.fuse import drop_dead, forward_copies, fuse_producers
from fractalnb.specialize.rewrite.grouped_products import group_products
from fractalnb.specialize.rewrite.groups import flatten_groups
from fractalnb.specialize.rewrite.host_loops import make_host_loops
from fractalnb.specialize.rewrite.long_reductions import split_reductions
from fractalnb.specialize.rewrite.narrowing import narrow_early
from fractalnb.specialize.rewrite.outer_sums import join_outer_products
from fractalnb.specialize.rewrite.products import (
    isolate_products,
    materialize_products,
    share_accumulators,
    split_at_seams,
)
from fractalnb.specialize.rewrite.repack import repack_operands
from fractalnb.specialize.rewrite.small_states import split_small_states
from fractalnb.specialize.rewrite.staged_loops import gather_staged_loops
from fractalnb.specialize.rewrite.stopping_loops import cut_stopping_loops
from fractalnb.specialize.rewrite.wavefronts import join_recurrences
from fractalnb.specialize.schedule.blocked_products import form_blocked_products
from fractalnb.specialize.schedule.chains.staged.forming import form_staged_chains
from fractalnb.specialize.schedule.chains.streamed.finding import form_streamed_chains
from fractalnb.specialize.schedule.forming import Forming
from fractalnb.specialize.schedule.grouping import make_groups
from fractalnb.specialize.schedule.loops.finding import form_loops
from fractalnb.specialize.schedule.outer_sums import form_outer_sums
from fractalnb.specialize.schedule.overwriting import assign_overwrites
from fractalnb.specialize.schedule.rolling_buffers import assign_rolling_buffers
from fractalnb.specialize.schedule.rows.finding import form_row_stages
from fractalnb.specialize.schedule.sweeps import form_sweeps

Rewrite = Callable[[Nest], None]


def gpu_rewrites(schedule: Schedule, target: Target) -> list[Rewrite]:
    repack = functools.update_wrapper(functools.partial(repack_operands, target=target), repack_operands)
    table: list[tuple[Rewrite, bool]] = [
        (drop_dead, True),
        (flatten_groups, True),
        (forward_copies, schedule.fuse),
        (gather_staged_loops, True),
        (group_products, schedule.pack),
        (find_contractions, schedule.pack),
        (materialize_compared, True),
        (narrow_early, schedule.fuse),
        (join_outer_products, schedule.fuse and schedule.pack),
        (reduce_pieces, schedule.split_reductions),
        (fuse_producers, schedule.fuse),
        (cut_stopping_loops, True),
        (make_host_loops, schedule.fuse and schedule.pack),
        (split_small_states, schedule.fuse and schedule.row_stages),
        (join_recurrences, schedule.wavefront),
        (split_at_seams, True),
        (share_accumulators, True),
        (isolate_products, True),
        (split_reductions, schedule.split_reductions),
        (align_axes, schedule.wavefront),
        (repack, bool(tensor_instruction(schedule, target))),
    ]
    return [rewrite for rewrite, applies in table if applies]


def cpu_rewrites(schedule: Schedule) -> list[Rewrite]:
    table = [
        (drop_dead, True),
        (flatten_groups, True),
        (forward_copies, schedule.fuse),
        (group_products, schedule.pack),
        (find_contractions, schedule.pack),
        (materialize_compared, True),
        (block_lists, schedule.fuse and schedule.pack),
        (join_outer_products, schedule.fuse and schedule.pack),
        (materialize_products, True),
        (fuse_producers, schedule.fuse),
    ]
    return [rewrite for rewrite, applies in table if applies]


def stage_formers(schedule: Schedule, target: Target) -> list[Callable[[Forming], None]]:
    """The passes that claim equations for stages of their own. The earlier has the first choice."""
    table: list[tuple[Callable[[Forming], None], bool]] = [
        (form_staged_chains, True),
        (form_outer_sums, True),
        (form_streamed_chains, schedule.fuse and schedule.chains and bool(tensor_instruction(schedule, target))),
        (form_blocked_products, schedule.fuse and schedule.pack),
        (form_sweeps, schedule.fuse and schedule.sweeps),
        (form_loops, schedule.fuse and schedule.row_stages),
        (form_row_stages, schedule.fuse and schedule.row_stages),
    ]
    return [form for form, applies in table if applies]


def run_rewrites(nest: Nest, rewrites: Sequence[Rewrite]) -> list[str]:
    """Run each pass and verify its result. Returns the names of the passes that changed something."""
    applied = []
    for rewrite in rewrites:
        before = _equations(nest)
        rewrite(nest)
        if _equations(nest) != before:
            applied.append(rewrite.__name__)
        verify_nest(nest, rewrite.__name__)
    return applied


def run_scheduling(nest: Nest, schedule: Schedule, target: Target) -> tuple[list[Group], list[str]]:
    """Divide the equations among kernels. Also returns the names of the passes that formed a stage."""
    forming, applied = Forming(nest, schedule, target), []
    for form in stage_formers(schedule, target):
        before = len(forming.stage_of), len(nest.definitions)
        form(forming)
        if (len(forming.stage_of), len(nest.definitions)) != before:
            applied.append(form.__name__)
            verify_nest(nest, form.__name__)
    groups = make_groups(nest, schedule, forming.stages)
    if schedule.rings:
        assign_rolling_buffers(groups)
        assign_overwrites(groups)
    return groups, applied


def _equations(nest: Nest) -> list[object]:
    return [(definition, definition.axes, definition.body, definition.kind) for definition in nest.definitions]
