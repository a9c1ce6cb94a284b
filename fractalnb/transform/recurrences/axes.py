"""Showing the axes along which the values of a step really vary, where a reshape or a broadcast hides them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fractalnb.ir.pointwise import POINTWISE
from fractalnb.ir.program import Function, Type
from fractalnb.ir.skeleton import Statement, inputs_of, walk
from fractalnb.lang import sequential
from fractalnb.lang.shapes import broadcast_to, permute, reshape
from fractalnb.lang.values import apply, wrap
from fractalnb.transform.copying import Copier, Value
from fractalnb.transform.recurrences.steps import Step, rewrite_scans

Shape = tuple[int, ...]
_ELEMENTWISE = ("astype", *POINTWISE)


def long_axes(shape: Shape) -> list[int]:
    """The sizes that are not 1."""
    return [size for size in shape if size != 1]


def _is_view(statement: Statement[Type]) -> bool:
    """`stop_gradient` is a reshape too, which must not be lost."""
    return statement.operation == "reshape" and not statement.attributes.get("frozen")


def unflatten_states(function: Function) -> Function:
    """Carry a state in the shape in which its step uses it.

    s = update(s.reshape(4, 2)).reshape(8)   =>   s = update(s)
    """

    def rule(step: Step) -> Callable[[], Sequence[Any]] | None:
        shapes = {number: shape for number in range(len(step.before)) if (shape := _used_shape(step, number))}
        return functools.partial(_unflattened, step, shapes) if shapes and not step.has_checks else None

    scans = (Step(each, {}) for each in walk(function.body) if each.operation == "scan")
    return rewrite_scans(function, rule) if any(map(rule, scans)) else function


def _used_shape(step: Step, state: int) -> Shape | None:
    """The one shape with more axes that all its readers give it. States that feed one another stay alike."""
    before = step.before[state]
    readers = [each for each in step.body.statements if before in inputs_of([each])]
    if "derived" in step.scan.attributes or not readers or not all(map(_is_view, readers)):
        return None
    shape, *others = {each.results[0].type.shape for each in readers}
    has_more_axes = len(long_axes(shape)) > len(long_axes(before.type.shape))
    return shape if has_more_axes and not others and [state] in step.parts else None


def _unflattened(step: Step, shapes: dict[int, Shape]) -> list[Any]:
    def views(value: Value, shape: Shape) -> list[Value]:
        reshapes = (x for x in step.body.statements if _is_view(x) and x.operands[0] is value)
        return [each.results[0] for each in reshapes if each.results[0].type.shape == shape]

    def flat(states: Sequence[Any]) -> list[Any]:
        return [reshape(x, step.before[n].type.shape) if n in shapes else x for n, x in enumerate(states)]

    def advance(states: Sequence[Any], elements: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        known = dict(zip((*step.before, *step.elements), (*flat(states), *elements), strict=True))
        for number, shape in shapes.items():
            known |= dict.fromkeys(views(step.before[number], shape), states[number])
        after = {}
        for number, shape in shapes.items():
            after[number] = _in_shape(step, step.after[number], shape, known, {})
            known[step.after[number]] = reshape(after[number], step.before[number].type.shape)
            known |= dict.fromkeys(views(step.after[number], shape), after[number])
        following = [after.get(number, x) for number, x in enumerate(step.evaluate(step.after, known))]
        return following, step.evaluate(step.outputs, known)

    starts = [reshape(wrap(x), shapes[n]) if n in shapes else wrap(x) for n, x in enumerate(step.initial)]
    lasts, outputs = sequential.map_accum(advance, list(map(wrap, step.lists)), starts, step.scan.attributes["reverse"])
    return [*flat(lasts), *outputs]


def _in_shape(step: Step, value: Value, shape: Shape, known: dict[Value, Any], done: dict[Value, Any]) -> Any:
    """Trace `value` reshaped. The reshape moves up through elementwise work, where it may undo an earlier one."""
    if value in done:
        return done[value]
    if not value.type.shape:
        return step.evaluate([value], known)[0]
    producer = step.producers[value] if step.states_in(value) and value not in known else None
    if producer and _is_view(producer):
        done[value] = _in_shape(step, producer.operands[0], shape, known, done)
    elif (
        producer
        and producer.operation in _ELEMENTWISE
        and {x.type.shape for x in producer.operands} <= {(), value.type.shape}
    ):
        operands = [_in_shape(step, each, shape, known, done) for each in producer.operands]
        done[value] = apply(producer.operation, operands, replace(value.type, shape=shape), **producer.attributes)
    else:
        done[value] = reshape(step.evaluate([value], known)[0], shape)
    return done[value]


def sink_broadcasts(function: Function) -> Function:
    """Broadcast last, so that a decay which is the same along an axis is seen to be.

    exp(broadcast_to(a, shape))   =>   broadcast_to(exp(a), shape)
    """
    broadcasts = {each.results[0] for each in walk(function.body) if each.operation == "broadcast"}
    movable = (each for each in walk(function.body) if each.operation in (*_ELEMENTWISE, "reshape", "permute"))
    if all(broadcasts.isdisjoint(each.operands) for each in movable):
        return function
    sinker = _Sinker()
    rewritten = sinker.function(function)
    return rewritten if sinker.changed else function


class _Sinker(Copier):
    def __init__(self) -> None:
        super().__init__()
        self.changed = False
        self._narrow: dict[Value, Any] = {}  # with as many axes as the old value, of size 1 where it does not vary

    def statement(self, statement: Statement[Type]) -> Sequence[Value]:
        with self.tracing(statement):
            narrow = self._narrowed(statement)
            if narrow is not None:
                self._narrow[statement.results[0]] = narrow
                self.changed |= statement.operation != "broadcast"
                return [broadcast_to(narrow, statement.results[0].type.shape).variable]
        return super().statement(statement)

    def _narrowed(self, statement: Statement[Type]) -> Any:
        name, operands = statement.operation, statement.operands
        if not statement.results or (name != "broadcast" and self._narrow.keys().isdisjoint(operands)):
            return None
        type, own = statement.results[0].type, [self._narrow.get(x, wrap(self.copies([x])[0])) for x in operands]
        if name == "broadcast":
            return reshape(own[0], (1,) * (len(type.shape) - own[0].ndim) + own[0].shape)
        if name == "permute":
            return permute(own[0], statement.attributes["axes"])
        if _is_view(statement) and long_axes(type.shape) == long_axes(operands[0].type.shape):
            sizes = (size for size, whole in zip(own[0].shape, operands[0].type.shape, strict=True) if whole != 1)
            return reshape(own[0], [1 if whole == 1 else next(sizes) for whole in type.shape])
        keeps_axes = name in _ELEMENTWISE or statement.attributes.get("frozen")
        if keeps_axes and (shape := np.broadcast_shapes(*(x.shape for x in own))) != type.shape:
            return apply(name, own, replace(type, shape=shape), **statement.attributes)
        return None
