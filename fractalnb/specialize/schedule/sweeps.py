"""Finding sweeps: recurrences that fill a table, as edit distance does, and fit inside one task."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fractalnb.ir import algebra
from fractalnb.ir.expression import Expression, find, subexpressions
from fractalnb.ir.nest import Definition
from fractalnb.ir.schedule import Schedule
from fractalnb.ir.stage import Group
from fractalnb.ir.tile import WARP, Tiling
from fractalnb.isa.targets import Target
from fractalnb.specialize.analysis.dependence import distance, is_in_place
from fractalnb.specialize.schedule.forming import FormedStage, Forming, in_order
from fractalnb.specialize.schedule.rows.layout import team_tiling

_FARTHEST = 4  # that a cell may look along either axis
_TALLEST_STRIP = 4
_LARGEST_STEP = 400  # operations, over all the cells of a strip


def form_sweeps(forming: Forming) -> None:
    """Make one stage of each two-loop recurrence that reads only a few steps above and to the left.

    Before:
        cell[y_step, above_step] = minimum(... cell[y_step, above_step - 1], ... cell[y_step - 1, above_step]) + ...

    After:
        SweepStage(cell): loops y_step, above_step
    """
    for member in {number: member for member, number in forming.cycles.items()}.values():
        members = forming.recurrence(member)
        inside = [(reader, read) for reader in members for read in forming.reads[reader] if read.detail in members]
        if not any(each in forming.stage_of for each in members) and _is_table(members, [read for _, read in inside]):
            stage = SweepStage(
                in_order(members, [(reader, read) for reader, read in inside if is_in_place(read)]),
                rows=member.axes[:-2],
                loops=member.axes[-2:],
                served=frozenset(read for _, read in inside),
            )
            forming.claim(stage)


def _is_table(members: Sequence[Definition], inside: Sequence[Expression]) -> bool:
    axes = members[0].axes
    rows, loops = axes[:-2], axes[-2:]
    if [axis for axis in axes if axis.kind == "sequential"] != list(loops) or len(loops) < 2:
        return False
    if any(each.axes != axes or find("dot", each.body) for each in members) or loops[0] in loops[1].outer:
        return False
    return all(
        read.operands[:-2] == tuple(map(algebra.at, rows))
        and all(steps is not None and 0 <= steps <= _FARTHEST for steps in map(distance, loops, read.operands[-2:]))
        for read in inside
    )


def offsets_of(read: Expression) -> tuple[int, int]:
    return algebra.linear_form(read.operands[-2])[1], -algebra.linear_form(read.operands[-1])[1]


@dataclass(eq=False, repr=False)
class SweepStage(FormedStage):
    def height(self, source: Definition) -> int:
        """How many of its rows above a strip are read."""
        return max((-offsets_of(read)[0] for read in self.served if read.detail is source), default=0)

    def tiling(self, group: Group, rows_class: int, schedule: Schedule, target: Target) -> Tiling:
        bodies = [definition.body for definition in self.definitions]
        size = sum(1 for _ in subexpressions(bodies))
        strip = 1 if any(body.reduces for body in bodies) else min(max(_LARGEST_STEP // size, 1), _TALLEST_STRIP)
        strip = max(strip, *map(self.height, self.definitions))
        description = f"a warp sweeps each table along its diagonals, {strip} row{'s' * (strip > 1)} to a lane"
        return replace(team_tiling(1, WARP, description), width=strip)
