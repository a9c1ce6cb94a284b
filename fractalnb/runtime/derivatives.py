"""`ft.grad`, `ft.value_and_grad` and `ft.vjp`: programs made from programs."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from fractalnb.data import tree
from fractalnb.data.dtypes import FLOATS
from fractalnb.data.errors import ProgramError
from fractalnb.lang.context import is_tracing, program_error
from fractalnb.lang.gradients import Recording
from fractalnb.lang.tracing import definition, function_label, function_name
from fractalnb.lang.values import TracedTensor, describe_value
from fractalnb.runtime.program import Program, Recipe

Numbers = int | Sequence[int]


def grad(f: Callable[..., Any], argnums: Numbers = 0, has_aux: bool = False) -> Program:
    """The program that gives the gradient of the number `f(...)` for the argument, or the tuple of them, in `argnums`.

    With `has_aux`, `f` returns `(number, anything)`, and the program `(gradient, anything)`.
    """
    both = _value_and_grad(f, argnums, has_aux, "ft.grad")

    def gradient(*arguments: Any, **constants: Any) -> Any:
        value, found = both(*arguments, **constants)
        return (found, value[1]) if has_aux else found

    return _derived(f, gradient, (grad, (f, argnums, has_aux)), "grad")


def value_and_grad(f: Callable[..., Any], argnums: Numbers = 0, has_aux: bool = False) -> Program:
    """Like `ft.grad`, but the program gives `(f(...), gradient)`."""
    both = _value_and_grad(f, argnums, has_aux, "ft.value_and_grad")
    return _derived(f, both, (value_and_grad, (f, argnums, has_aux)), "value_and_grad")


def vjp(f: Callable[..., Any], *primals: Any, argnums: Numbers | None = None, **constants: Any) -> Any:
    """`(f(*primals), pullback)`. The program `pullback(cotangent)` gives a tuple with each argument's cotangent.

    With no `primals`, it is the one program `(*arguments, cotangent) -> (f(*arguments), cotangents)`.
    """
    _check(f, 0 if argnums is None else argnums, "ft.vjp")
    if primals and is_tracing():
        recording = _record(f, primals, constants, argnums)
        return recording.result, recording.pull_back
    if not primals:
        return _pullback(f, argnums, True)
    forward = f if isinstance(f, Program) else Program(f)
    key = argnums if argnums is None or isinstance(argnums, int) else tuple(argnums)
    if key not in forward._pullbacks:
        forward._pullbacks[key] = _pullback(f, argnums, False)
    return forward(*primals, **constants), forward._pullbacks[key]._given(primals, constants)


def _pullback(f: Callable[..., Any], argnums: Numbers | None, with_value: bool) -> Program:
    def pull_back(*arguments: Any, **keywords: Any) -> Any:
        recording = _record(f, arguments[:-1], keywords, argnums)
        cotangents = recording.pull_back(arguments[-1])
        return (recording.result, cotangents) if with_value else cotangents

    return _derived(f, pull_back, (_pullback, (f, argnums, with_value)), "vjp", "cotangent")


def _check(f: Any, argnums: Numbers, what: str) -> None:
    if not callable(f):
        raise ProgramError(f"{what} takes a function, not {type(f).__name__}")
    numbers = argnums if isinstance(argnums, tuple | list) else [argnums]
    if not numbers or not all(type(number) is int for number in numbers):
        raise ProgramError(f"{what}: argnums must be an integer, or a tuple of them, not {argnums!r}")


def _value_and_grad(f: Callable[..., Any], argnums: Numbers, has_aux: bool, what: str) -> Callable[..., Any]:
    _check(f, argnums, what)

    def both(*arguments: Any, **constants: Any) -> Any:
        recording = _record(f, arguments, constants, argnums)
        result = recording.result
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            wanted = f"with has_aux, {what} needs a pair"
            raise program_error(f"{wanted}, but {function_label(f)} returns {describe_value(result)}", at=definition(f))
        value = result[0] if has_aux else result
        if not isinstance(value, TracedTensor) or value.shape or value.dtype not in FLOATS:
            raise program_error(
                f"{what} needs one float, but {function_label(f)} returns {describe_value(value)}",
                "Reduce it with ft.sum or ft.mean, or use ft.vjp.",
                at=definition(f),
            )
        return result, recording.gradient()

    return both


def _record(
    f: Callable[..., Any], arguments: Sequence[Any], constants: dict[str, Any], argnums: Numbers | None
) -> Recording:
    count = len(arguments)
    numbers = list(range(count) if argnums is None else [argnums] if isinstance(argnums, int) else argnums)
    if not all(-count <= number < count for number in numbers) or len({each % count for each in numbers}) < len(
        numbers
    ):
        raise program_error(
            f"argnums={argnums} does not choose different ones among the {count} arguments of {function_label(f)}",
            "Keyword-only parameters are constants, and have no gradient.",
        )
    chosen = [arguments[number] for number in numbers]

    def call(inputs: Any) -> Any:
        replaced = list(arguments)
        for number, value in zip(numbers, [inputs] if isinstance(argnums, int) else inputs, strict=True):
            replaced[number] = value
        return f(*replaced, **constants)

    names = [name for name, each in _signature(f).parameters.items() if each.kind < each.VAR_POSITIONAL]
    names += [f"argument {number}" for number in range(len(names), count)]
    paths = [path for n, each in zip(numbers, chosen) for path in tree.paths(tree.flatten(each)[1], names[n % count])]
    return Recording(call, chosen[0] if isinstance(argnums, int) else tuple(chosen), paths, f)


def _signature(f: Callable[..., Any]) -> inspect.Signature:
    return f._signature if isinstance(f, Program) else inspect.signature(f)


def _derived(
    f: Callable[..., Any], function: Callable[..., Any], recipe: Recipe, suffix: str, last: str = ""
) -> Program:
    """A program with the parameters of `f`, and `last` after its positional ones, that runs where `f` does."""
    parameters = list(_signature(f).parameters.values())
    positional = [each for each in parameters if each.kind <= each.VAR_POSITIONAL]
    if last and not any(each.kind == each.VAR_POSITIONAL for each in positional):
        while last in _signature(f).parameters:
            last += "_"
        required = [each.replace(default=each.empty) for each in positional]
        added = inspect.Parameter(last, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        parameters = [*required, added, *parameters[len(positional) :]]

    @functools.wraps(f, updated=())
    def derived(*arguments: Any, **keywords: Any) -> Any:
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        return function(*bound.args, **bound.kwargs)

    signature = derived.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    derived.__name__ = f"{function_name(f)}_{suffix}"
    program = Program(derived)
    program._recipe = recipe
    return program._placed_like(f) if isinstance(f, Program) else program
