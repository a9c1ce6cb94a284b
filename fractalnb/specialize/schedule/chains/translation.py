"""What both kinds of chain share in turning equations into steps."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from fractalnb.ir import algebra
from fractalnb.ir.chain import AxisMap, Outcome, State, Step, Store, steps_in
from fractalnb.ir.expression import Axis, Expression
from fractalnb.ir.nest import Definition
from fractalnb.ir.skeleton import Location
from fractalnb.specialize.analysis.dependence import indices_of, is_last_step

S = TypeVar("S", bound=Step)


class Unchainable(Exception):
    """Why an equation, or a set of them, cannot stay on chip."""


class Translator(ABC):
    """Calling it on a part of an equation gives the same value as an expression of steps, which it makes as needed."""

    def __init__(self, axis_map: AxisMap) -> None:
        self.axis_map = axis_map
        self._label: tuple[str, Location | None] = "", None  # for new steps
        self._known: dict[Expression, Expression] = {}
        self.states: dict[Definition, State] = {}  # of the equations that the next round reads

    def __call__(self, part: Expression) -> Expression:
        if part.planned or part.operation == "constant":
            return part
        if part not in self._known:
            self._known[part] = algebra.cast(self._translate(part), part.dtype)
        return self._known[part]

    @abstractmethod
    def _translate(self, part: Expression) -> Expression: ...

    @contextlib.contextmanager
    def labelled(self, label: tuple[str, Location | None]) -> Iterator[None]:
        outside, self._label = self._label, label
        try:
            yield
        finally:
            self._label = outside

    def varies(self, *roots: Expression) -> bool:
        """Whether any of them changes from one round of the loop to the next."""
        return any(self.axis_map.loop in root.axes for root in roots) or any(step.inside for step in steps_in(*roots))

    def column_of(self, *roots: Expression) -> Axis | None:
        found = self.axis_map.columns(axis for root in roots for axis in root.axes)
        if len(found) > 1:
            raise Unchainable("a value has more axes than rows and columns")
        return next(iter(found), None)

    @abstractmethod
    def axes_of(self, value: Expression) -> tuple[Axis, ...]:
        """Those of a step that holds it."""

    def new(self, kind: type[S], body: Expression, axes: Sequence[Axis], **parts: Any) -> S:
        name, location = self._label
        step = kind(name, tuple(axes), body, location, column=next(iter(self.axis_map.columns(axes)), None), **parts)
        step.inside = kind is State or (kind is not Outcome and self.varies(*step.expressions))
        return step

    def store(self, target: Expression, value: Expression, condition: Expression) -> Store:
        store = self.new(Store, value, self.axes_of(target), target=target, condition=condition)
        store.location, store.inside = target.detail.location, store.inside or self.varies(target)
        return store


def reads_only_the_end(reads: Iterable[Expression], loop: Axis) -> bool:
    """Whether they all read the last step of `loop`, so that no other need be stored."""
    return all(is_last_step(loop, indices_of(read)) for read in reads)


def at_the_end(target: Expression, loop: Axis) -> tuple[Expression, Expression]:
    """`target` at the last step of `loop`, and the condition for there to be one."""
    return algebra.substitute(target, {loop: algebra.subtract(loop.length, 1)}), algebra.less(0, loop.length)
