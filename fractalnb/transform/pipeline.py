"""The passes from a trace to the function that a back end runs. The reference runs it as it was written."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from fractalnb.data.collector import fewer_collections
from fractalnb.ir.program import Function
from fractalnb.ir.schedule import Schedule
from fractalnb.ir.verifier import verify
from fractalnb.transform.dead_code import remove_dead_code
from fractalnb.transform.flattening import flatten_late
from fractalnb.transform.gradients import differentiate
from fractalnb.transform.gradients.custom import remove_custom_rules
from fractalnb.transform.layers import roll_layers
from fractalnb.transform.pairs.loops import SIDE, write_pair_loops
from fractalnb.transform.pairs.spellings import find_pairs
from fractalnb.transform.printing import has_prints, remove_prints
from fractalnb.transform.products import sums_to_products
from fractalnb.transform.recurrences.associative import regroup_associative
from fractalnb.transform.recurrences.axes import unflatten_states
from fractalnb.transform.recurrences.checkpoints import checkpoint_states
from fractalnb.transform.recurrences.matrix_states import chunk_matrix_states
from fractalnb.transform.transposes import cancel_transposes
from fractalnb.transform.vectorizing import vectorize_maps

Pass = Callable[[Function], Function]

# Every back end needs these. They come last, so that a gradient is that of the rewritten program.
PASSES: tuple[Pass, ...] = (differentiate, remove_custom_rules, remove_dead_code)
_SILENCING: tuple[Pass, ...] = (remove_prints, remove_dead_code)


def rewrites(schedule: Schedule) -> list[Pass]:
    """The passes that change only the speed. One that finds nothing to do returns the very function that it got."""
    regroup = functools.partial(regroup_associative, chunk=schedule.scan_chunk)
    table: list[tuple[Pass, bool]] = [
        (cancel_transposes, schedule.pack),
        (unflatten_states, schedule.pack),
        (chunk_matrix_states, schedule.chunked_scans),
        (functools.update_wrapper(regroup, regroup_associative), schedule.parallel_scans),
        (find_pairs, schedule.online_reductions),
        (checkpoint_states, schedule.checkpoints and schedule.fuse),
        (vectorize_maps, schedule.pack),
        (flatten_late, schedule.fuse),
        (sums_to_products, schedule.pack),
        (roll_layers, schedule.wavefront),
    ]
    return [each for each, applies in table if applies]


def transform(trace: Function) -> Function:
    """The function as it was written. `trace` itself stays as it is."""
    function = _run(trace, PASSES)
    if has_prints(printing := function):
        function = _run(printing, _SILENCING)
        function.printing = printing
    function.trace = trace
    return function


@functools.lru_cache(maxsize=256)
@fewer_collections()
def optimize(function: Function, schedule: Schedule, tile_side: int = SIDE) -> Function:
    """What the compiler starts from in place of `function`, which `transform` has made."""
    trace = remove_dead_code(remove_custom_rules(remove_prints(function.trace or function)))
    rewritten = _run(trace, rewrites(schedule))
    if rewritten is trace:
        return function
    loops = functools.update_wrapper(functools.partial(write_pair_loops, side=tile_side), write_pair_loops)
    body = _run(rewritten, (*PASSES, *_SILENCING * bool(function.printing), loops, remove_dead_code)).body
    return replace(function, body=body, assumed_levels=rewritten.assumed_levels)


def _run(function: Function, passes: Sequence[Pass]) -> Function:
    for each in passes:
        if (changed := each(function)) is not function:
            verify(function := changed, after=each.__name__)
    return function
