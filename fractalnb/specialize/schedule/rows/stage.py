"""A row stage: a few threads take a row, and go through the equations in order."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fractalnb.ir.schedule import Schedule
from fractalnb.ir.stage import Group
from fractalnb.ir.tile import Tiling
from fractalnb.isa.targets import Target
from fractalnb.specialize.schedule.costs.tiling import ROW_CLASSES
from fractalnb.specialize.schedule.forming import FormedStage
from fractalnb.specialize.schedule.rows.layout import RowLayout, team_size, team_tiling

_SHARED_BYTES = 16 << 10  # for all the row stages of a kernel


@dataclass(eq=False, repr=False)
class RowStage(FormedStage):
    def layout(self, group: Group, team: int) -> RowLayout:
        return RowLayout(self, team, _SHARED_BYTES // sum(isinstance(each, RowStage) for each in group.stages))

    def tiling(self, group: Group, rows_class: int, schedule: Schedule, target: Target) -> Tiling:
        team = team_size(self, rows_class == len(ROW_CLASSES), group.has_waits)
        layout = self.layout(group, team)
        description = f"{team} threads hold each row" if team > 1 else "a thread holds each row"
        if unstored := [each.name for each in self.definitions if each not in layout.buffered]:
            description += f"; kept on the chip: {', '.join(unstored)}"
        return replace(team_tiling(self.line_count, team, description, layout.shared_bytes), resident=layout.resident)
