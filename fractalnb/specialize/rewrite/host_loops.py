"""Taking a loop over layers out of the kernels, so that the host launches each layer's kernels in turn."""

from __future__ import annotations

from collections.abc import Sequence

from fractalnb.ir import algebra
from fractalnb.ir.expression import Axis, Expression, closure, find
from fractalnb.ir.nest import Definition, Nest
from fractalnb.specialize.analysis.contractions import Contraction
from fractalnb.specialize.analysis.dependence import carrier, components, indices_of, reads
from fractalnb.specialize.analysis.operands import is_half
from fractalnb.specialize.analysis.products import weight_axes
from fractalnb.specialize.rewrite.cutting import carrying_loop, cut, cycles_of
from fractalnb.specialize.rewrite.outer_sums import join_outer_products


def make_host_loops(nest: Nest) -> None:
    """Run on the host a loop whose steps multiply the elements of a list by each other, as attention layers do.

    No wavefront can pass such a step. Once its equations are no longer a recurrence, they get the stages that a single
    layer would. What one step leaves for the next, or for later, goes into its own slice of a stack. The rounds of a
    sort become a host loop too, as do layers around a scan that needs no waits, and the pieces of a checkpointed scan.

    Before:
        tanh[w_step, q_index, k_index] = tanh(sum(k < 16: dot[w_step, q_index, k] * dot[w_step, k_index, k]))

    After:
        tanh[q_index, k_index] = tanh(sum(k < 16: dot[q_index, k] * dot[k_index, k]))
        stacked reduce_list[q_index, column] = sum(k < xs_length: tanh[q_index, k] * dot[k, column])
    """
    for axis in sorted(nest.host_axes, key=lambda each: each.number):
        step = [each for each in nest.definitions if axis in each.axes and each.kind not in ("alarm", "external")]
        if step and all(_outer_loop(each) is axis for each in step) and not _obstacle(nest, step, axis):
            join_outer_products(nest, cut(nest, step, axis))
    seen: set[Definition] = set()
    cycles = iter(cycles_of(nest))
    while members := next((cycle for cycle in cycles if cycle[0] not in seen), None):
        seen.add(members[0])
        if loop := _rounds(members) or _layers(nest, members):
            join_outer_products(nest, cut(nest, [*members, *_gather_states(nest, members, loop)], loop))
            cycles = iter(cycles_of(nest))


def _rounds(members: Sequence[Definition]) -> Axis | None:
    """The loop of a sort, each round of which needs all of the one before."""
    loop = carrying_loop(members)
    return loop if any(each.body.operation == "permute" and each.axes[-2] is loop for each in members) else None


def _layers(nest: Nest, members: Sequence[Definition]) -> Axis | None:
    loop = _outer_loop(members[0])
    if loop is None or any(_outer_loop(each) is not loop for each in members):
        return None
    if _are_layers_of_scans(members, loop) and not _obstacle(nest, members, loop):
        return loop
    product = next((each for each in members if _needs_the_host(each, loop)), None)
    if product is None:
        return loop if _are_layers_over_lists(members, loop) and not _obstacle(nest, members, loop) else None
    if obstacle := _obstacle(nest, members, loop):
        what = "this product of two lists runs step by step in one kernel with all of the loop around it"
        nest.refuse(product.location, f"{what}, since {obstacle}")
        return None
    return loop


def _are_layers_over_lists(members: Sequence[Definition], loop: Axis) -> bool:
    """Whether each step has its own weights and reduces a list, with no inner loop for a wavefront to overlap."""
    if any(axis.kind == "sequential" and axis is not loop for each in members for axis in each.axes):
        return False
    bodies = [each.body for each in members]
    has_own_weights = any(loop in weight_axes(product) for product in find("dot", *bodies))
    return has_own_weights and any(not algebra.is_constant(each.operands[1]) for each in find("reduce", *bodies))


def _needs_the_host(definition: Definition, loop: Axis) -> bool:
    if definition.body.operation == "permute" and definition.axes[0] is loop:
        return definition.axes[-2].kind == "sequential" and len(definition.axes) > 2  # a step sorts one long list
    return loop is not definition.staged.axes[-1] if definition.staged else _multiplies_elements(definition, loop)


def _outer_loop(definition: Definition) -> Axis | None:
    return next((axis for axis in definition.axes if axis.kind == "sequential"), None)


def _obstacle(nest: Nest, members: Sequence[Definition], loop: Axis) -> str:
    """The host needs the same steps for every row, and the same lengths at every step."""
    if not loop.length.planned:
        return "that loop's length follows from data"
    if loop.length.axes:
        return "that loop's length differs from row to row"
    # No pass rewrites the length of an axis, so none may read an equation that is to be replaced.
    lengths = [axis.length for each in nest.definitions for axis in each.axes]
    if any(read.detail in members for read in find("read", *lengths)):
        return "that loop computes the length of a list"
    if any(loop in axis.outer for each in members for axis in each.axes):
        return "a list changes its length from step to step"
    return ""


def _are_layers_of_scans(members: Sequence[Definition], loop: Axis) -> bool:
    """Whether each step has weights of its own, and recurrences with no product, which are quicker than any wait."""

    def needs(reader: Definition) -> list[Definition]:
        return [read.detail for read in reads(reader) if read.detail in members and carrier(read) is not loop]

    if not any(loop in weight_axes(product) for product in find("dot", *(each.body for each in members))):
        return False
    inner = [unit for unit in components(members, needs) if len(unit) > 1 or unit[0] in needs(unit[0])]
    return bool(inner) and not any(each.staged or find("dot", each.body) for unit in inner for each in unit)


def _multiplies_elements(definition: Definition, loop: Axis) -> bool:
    """Whether it has a product whose matrices come from a list inside the step, and it spans two levels of lists."""
    inside = {axis for axis in definition.axes if axis.kind != "leaf" and axis.number > loop.number}
    rights = [right for product in find("dot", definition.body) for _, right, _ in algebra.pairs(product)]
    sums = filter(None, map(Contraction.of, find("reduce", definition.body)))
    turned = (each.toward(axis) for each in sums for axis in inside)
    rights += [each.right for each in turned if each and not inside.isdisjoint(each.rows)]
    return len(inside) > 1 and any(not inside.isdisjoint(closure(right.axes)) for right in rights)


def _gather_states(nest: Nest, members: Sequence[Definition], loop: Axis) -> list[Definition]:
    """Copy each half state that is a matrix of a product, as keys are. Returns the new equations.

    At the first step such a matrix lies in `init`, and later in a stack. A tile is fetched from one buffer.
    """
    copies: dict[Expression, Definition] = {}

    def gather(part: Expression) -> Expression:
        if part.operation != "choose" or part.operands[0] is not algebra.equal(algebra.at(loop), 0):
            return part
        read = part.operands[2]
        if read.operation != "read" or read.detail not in members:
            return part
        indices = {axis: index for axis, index in indices_of(read).items() if axis is not loop}
        own = {index.detail: algebra.at(axis) for axis, index in indices.items() if index.operation == "axis"}
        if len(own) < len(indices) or not part.axes <= {loop, *own}:
            return part
        if (body := algebra.substitute(part, own)) not in copies:
            copies[body] = Definition(read.detail.name, read.detail.axes, body, read.detail.location, "materialized")
        return algebra.substitute(algebra.read_in_place(copies[body]), indices)

    for each in members:
        rights = [right for product in find("dot", each.body) for _, right, _ in algebra.pairs(product)]
        sums = [part for part in find("reduce", each.body) if Contraction.of(part)]
        states = {part: gather(part) for part in find("choose", *rights, *sums) if is_half(part)}
        each.body = algebra.rewrite(each.body, lambda part, states=states: states.get(part, part), nest.labels)  # type: ignore[misc]
    first = min(map(nest.definitions.index, members))
    nest.definitions[first:first] = copies.values()
    return list(copies.values())
