"""The pass that turns a scan with a matrix state into chunks, which tensor cores or BLAS can compute."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fractalnb.ir.program import Function, Type
from fractalnb.ir.skeleton import Statement, Variable, inputs_of, walk
from fractalnb.lang import parallel
from fractalnb.lang.context import current
from fractalnb.lang.elementwise import pointwise
from fractalnb.lang.promotion import convert
from fractalnb.lang.shapes import concat, permute, reshape, zeros
from fractalnb.lang.values import wrap
from fractalnb.transform.copying import Value
from fractalnb.transform.dead_code import remove_dead_code
from fractalnb.transform.recurrences.axes import sink_broadcasts
from fractalnb.transform.recurrences.chunks import run_in_chunks
from fractalnb.transform.recurrences.coefficients import Recurrence, gather_coefficients
from fractalnb.transform.recurrences.fusion import fuse_around_states
from fractalnb.transform.recurrences.interchange import interchange_loops
from fractalnb.transform.recurrences.normal_form import Elementwise, MatrixForm, Output, find_form, is_matrix, sides_of
from fractalnb.transform.recurrences.parts import split_states
from fractalnb.transform.recurrences.peeling import unpeel_scans
from fractalnb.transform.recurrences.steps import Refusal, Step, rewrite_scans
from fractalnb.transform.recurrences.tiles import SIDE
from fractalnb.transform.recurrences.unrolling import is_short, straighten_steps


def chunk_matrix_states(function: Function) -> Function:
    """Find each matrix that a scan only decays, reads by products and writes by outer products, and go by chunks.

    Before:
        ...: float32[16, 16], ...: list of float32[16] = scan(..., qs, ks, vs, states=1, reverse=False)

    After:
        ...: list of list of float32[64, 1, 16] = blocks(..., reverse=False, fill=0.0)
        ...: float32[64, 64] = dot(...)
        ...: float32[16, 16], ...: list of float32[64, 16] = scan(..., states=1, reverse=False, derived=plain)
    """
    if not any(is_matrix(Variable(replace(state.type, lengths=()))) for state in _states(function)):
        return function
    chunked = _chunked(function)
    # These rewrites count only if they lead to a form. They could spoil the plan of a program that is blocked by hand.
    straight = straighten_steps(interchange_loops(straighten_steps(function)))
    if (fused := fuse_around_states(unpeel_scans(sink_broadcasts(straight)))) is not function:
        chunked = max(chunked, _chunked(fused), key=_forms)
    # One product may read the sum of two states. Once the first is in chunks, a map reads the other.
    return max(chunked, chunk_matrix_states(chunked), key=_forms) if _forms(chunked) > _forms(function) else chunked


def _forms(function: Function) -> int:
    return sum("form" in each.attributes for each in walk(function.body))


def _states(function: Function) -> list[Value]:
    scans = (each for each in walk(function.body) if each.operation == "scan" and "derived" not in each.attributes)
    return [state for scan in scans for state in scan.operands[: scan.attributes["states"]]]


def _chunked(function: Function) -> Function:
    rewritten = rewrite_scans(split_states(function, _has_form), _rule)
    return function if rewritten is function else remove_dead_code(rewritten)


def _has_form(step: Step, part: Sequence[int]) -> bool:
    try:
        return len(part) == 1 and is_matrix(step.before[part[0]]) and find_form(step, part[0]) is not None
    except Refusal:
        return False


def _rule(step: Step) -> Callable[[], Sequence[Any]] | None:
    matrices = [number for number, state in enumerate(step.before) if is_matrix(state)]
    if not matrices or "derived" in step.scan.attributes or is_short(step.scan):
        return None
    written = [number for number in matrices if _writes(step, step.after[number])]
    try:
        form = _only_form(step, (written or matrices)[0])
    except Refusal as refusal:
        steps = step.lists[0].type.lengths[0]  # a small solve has one for each column, and all would make one chunk
        if isinstance(refusal, Elementwise) or not written or (steps is not None and steps <= SIDE):
            return None
        what = "this scan of a matrix goes token by token, and not in chunks"
        raise type(refusal)(f"{what}, because {refusal}") from None
    return functools.partial(_replace, form) if form else None


def _only_form(step: Step, state: int) -> MatrixForm | None:
    """That of a scan with no other state."""
    if any(state in part and len(part) > 1 for part in step.parts):
        raise Refusal("the matrix and another part of the state feed each other")
    form = find_form(step, state)
    if form and step.has_checks:
        raise Refusal("the step checks the lengths of lists")
    return form if len(step.before) == 1 else None


def _writes(step: Step, after: Value) -> bool:
    """Whether a product of vectors, or of a few, goes into it. Other matrices have no chunked form to miss."""

    def is_outer(statement: Statement[Type]) -> bool:
        if statement.operation not in ("dot", "multiply") or not is_matrix(statement.results[0]):
            return False
        if not _keeps_its_sides(statement.results[0], after):
            return False
        if statement.operation == "dot":
            return statement.operands[0].type.shape[-1] <= 8
        return max(math.prod(x.type.shape) for x in statement.operands) < math.prod(statement.results[0].type.shape)

    statements, earlier = step.needed_for([after]), []
    for element, xs in zip(step.elements, step.lists, strict=True):
        if is_matrix(element) and element in inputs_of(statements) and (loop := step.producers.get(xs)):
            earlier += [loop] * (loop.operation == "map")
    inner = (each for loop in (*statements, *earlier) for region in loop.regions for each in walk(region))
    return any(map(is_outer, (*statements, *inner)))


def _keeps_its_sides(product: Value, state: Value) -> bool:
    """Not if a feature map flattens it or sums it into a vector. A vector for each head only looks like a matrix."""
    own, theirs = (sides_of(each) for each in (product, state))
    return Counter(own) <= Counter(theirs) or (own[-1], math.prod(own)) == (theirs[-1], math.prod(theirs))


def _replace(form: MatrixForm) -> list[Any]:
    step, found = form.expander.step, gather_coefficients(form)
    lists = [wrap(each) for each in step.lists]

    def at_token(elements: Sequence[Any]) -> Callable[[Value], Any]:
        known = dict(zip(step.elements, elements, strict=True))
        return lambda value: step.evaluate([value], known)[0]

    def coefficients(elements: Sequence[Any]) -> dict[str, Any]:
        at = at_token(elements)
        return {name: each.trace(at) for name, each in found.coefficients.items()}

    tokens = parallel.map(coefficients, lists)
    (gathering := current().scopes[-1].block.statements[-1]).attributes["form"] = describe(found)
    if step.outputs:  # whose map still compares the lengths of all the lists
        _drop_unused_matrices(gathering)
    initial, reverse = wrap(step.initial[0]), step.scan.attributes["reverse"]
    last, reads = run_in_chunks(found, tokens, _transposed(form, found, initial), reverse)

    def outputs(own: Sequence[Any]) -> list[Any]:
        known, remaining = dict(zip(step.elements, own, strict=False)), iter(own[len(lists) :])
        for output in form.outputs:
            known[output.value] = _output(form, output, remaining, lambda value: step.evaluate([value], known)[0])
        return step.evaluate(step.outputs, known)

    ys = parallel.map(outputs, [*lists, *reads]) if step.outputs else []
    return [_restored(form, last, initial), *ys]


def _drop_unused_matrices(loop: Statement[Type]) -> None:
    """They may be the states of an earlier part, which can go in chunks only if products are all that reads them."""
    (body,) = loop.regions
    used = {*inputs_of(body.statements), *body.results}
    kept = [number for number, each in enumerate(body.parameters) if each in used or not is_matrix(each)] or [0]
    loop.operands, body.parameters = (tuple(each[n] for n in kept) for each in (loop.operands, body.parameters))
    loop.attributes["subjects"] = tuple(loop.attributes["subjects"][n] for n in kept)


def describe(found: Recurrence) -> str:
    decays = {"neither": "d * {}", "row": "diag(d) @ {}", "column": "{} @ diag(e)"}
    kept = functools.reduce(lambda text, side: decays[side].format(text), found.decays, "S")
    writes = [
        f"outer({x.key}, {x.value or 0}{f' + {x.feedback.vector} @ S' if x.feedback else ''})" for x in found.writes
    ]
    reads = [f"{each.vector} @ S{'' if each.is_new else ' before the step'}" for each in found.reads]
    parts = [f"S = {' + '.join([kept, *writes])}", *["with resets"] * bool(found.resets)]
    parts += [f"read as {' and '.join(reads)}"] * bool(reads)
    return f"a linear recurrence, {', '.join(parts)}, goes in chunks of {SIDE // found.slots} tokens"


def _order(form: MatrixForm, rank: int) -> list[int]:
    inner = [form.column, form.row]
    return [*(axis for axis in range(rank) if axis not in inner), *inner]


def _transposed(form: MatrixForm, found: Recurrence, state: Any) -> Any:
    """As `[head, column, row]`, filled up to whole tiles."""
    state = permute(convert(state, found.precision.wide), _order(form, state.ndim))
    state = reshape(state, (-1, *state.shape[-2:]))
    for axis, size in (1, found.sizes["column"]), (2, found.sizes["row"]):
        if missing := size - state.shape[axis]:
            state = concat([state, zeros((*state.shape[:axis], missing, *state.shape[axis + 1 :]), state.dtype)], axis)
    return state


def _restored(form: MatrixForm, state: Any, like: Any) -> Any:
    order = _order(form, like.ndim)
    state = reshape(state[:, : like.shape[form.column], : like.shape[form.row]], [like.shape[axis] for axis in order])
    return convert(permute(state, [order.index(axis) for axis in range(like.ndim)]), like.dtype)


def _output(form: MatrixForm, output: Output, reads: Any, at: Callable[[Value], Any]) -> Any:
    """The value of the step that the chunks' `reads` stand for."""
    expander, dtype, labels = form.expander, output.value.type.dtype, [*form.batch, form.column]
    shape, parts = [expander.sizes[label] for label in labels], []
    for own, others in output.sums:
        terms = []
        for read in own:
            value = reshape(next(reads)[:, : shape[-1]], shape)
            value = value * expander.product(read.after, labels, at, value.dtype) if read.after else value
            # A query of zeros does not hide a NaN in the state, as the user's `where` does.
            guards = form.guards(read.query, read.after)
            terms.append(pointwise("where", expander.any_holds(guards, labels, at), value, 0) if guards else value)
        wide = terms[0].dtype if terms else dtype
        terms += [expander.product(term.factors, labels, at, wide) * term.number for term in others]
        parts.append(reshape(convert(functools.reduce(operator.add, terms), dtype), (1, *shape)))
    order = [*output.extra, *labels]
    whole = reshape(concat(parts) if len(parts) > 1 else parts[0], [expander.sizes[label] for label in order])
    whole = permute(whole, [order.index(label) for label in output.labels if isinstance(label, int)])
    return reshape(whole, output.value.type.shape)
