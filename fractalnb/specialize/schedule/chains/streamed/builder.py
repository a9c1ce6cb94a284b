"""Making the steps of a streamed chain."""

from __future__ import annotations

from typing import Any

from fractalnb.ir import algebra
from fractalnb.ir.chain import AxisMap, Held
from fractalnb.ir.expression import Axis, Expression
from fractalnb.ir.tile import in_registers
from fractalnb.specialize.schedule.chains.translation import Translator


class StepBuilder(Translator):
    """In a streamed chain, every step has all the rows, and the dtype that its value has in registers."""

    def __init__(self, axis_map: AxisMap, quick: bool) -> None:
        super().__init__(axis_map)
        self.quick = quick  # the products are of a half type, and their rounding hides that of quicker functions

    def axes_of(self, value: Expression) -> tuple[Axis, ...]:
        return *self.axis_map.fixed, *self.axis_map.columns(value.axes)

    def step(self, kind: type[Held], body: Expression, column: Axis | None, **parts: Any) -> Expression:
        """A new step, as the expression that reads it."""
        axes = *self.axis_map.fixed, *([column] if column else [])
        return algebra.read_in_place(self.new(kind, widened(body), axes, **parts))


def widened(value: Expression) -> Expression:
    """`value` in the dtype that it has in registers."""
    wide = in_registers(value.dtype)
    if value.operation == "cast" and not value.detail and value.operands[0].dtype == wide:
        return value.operands[0]
    return algebra.constant(value.detail, wide) if algebra.is_constant(value) else algebra.cast(value, wide)
