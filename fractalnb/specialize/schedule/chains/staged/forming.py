"""Forming a staged chain from the equations of a derived loop."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from fractalnb.ir import algebra
from fractalnb.ir.chain import ROW, SIDE, Chain, ChainShape, Outcome, Store, steps_in
from fractalnb.ir.expression import Axis, Expression
from fractalnb.ir.nest import Definition, StagedLoop
from fractalnb.specialize.analysis.addresses import address, stride_along
from fractalnb.specialize.analysis.dependence import indices_of
from fractalnb.specialize.analysis.instructions import tensor_instruction
from fractalnb.specialize.schedule.chains.stage import StagedChainStage
from fractalnb.specialize.schedule.chains.staged.masks import tabulate_masks
from fractalnb.specialize.schedule.chains.staged.memory import allocate, size_of
from fractalnb.specialize.schedule.chains.staged.order import arrange_chain
from fractalnb.specialize.schedule.chains.staged.steps import StagedTranslator, column_for, leaves_of
from fractalnb.specialize.schedule.chains.translation import Unchainable, at_the_end, reads_only_the_end
from fractalnb.specialize.schedule.forming import Forming, Unfit
from fractalnb.specialize.schedule.placing import copied_from, inverse_of, shorten_copies


def form_staged_chains(forming: Forming) -> None:
    """Make one stage of the equations of each derived loop. Raises `Unfit` if a task cannot hold them.

    Before:
        materialized dot.8[..., line, column] = sum(k < 64: ...)
        materialized s[..., line, column] = add.4[..., line, column] + dot.8[..., line, column]
    After:
        StagedChainStage(result, ..., dot.8, s): loops ..._step; rows ...
    """
    nest = forming.nest
    loops = dict.fromkeys(each.staged for each in nest.definitions if each.staged)
    if loops:
        shorten_copies(forming, lambda each: bool(each.staged))
    unfit = {}
    for marked in loops:
        try:
            _form(forming, marked, [each for each in nest.definitions if each.staged is marked])
        except Unchainable as reason:
            unfit[marked.loop] = f"each product of a chunk goes through memory, as {reason}"
    if unfit:
        raise Unfit(unfit)


def _form(forming: Forming, marked: StagedLoop, members: list[Definition]) -> None:
    cycles = {forming.cycles[each] for each in members if each in forming.cycles}
    # A loop of one step reads only its first state, so its equations alone may be the cycle of a loop around it.
    around = [axis for axis in marked.axes[:-1] if axis.kind == "sequential"]
    inner = (indices_of(read) for each in members for read in forming.reads[each] if read.detail in members)
    carries = any(own.get(axis, algebra.at(axis)) is not algebra.at(axis) for own in inner for axis in around)
    if carries or any(number in cycles and each.staged is not marked for each, number in forming.cycles.items()):
        raise Unchainable("it is inside another loop whose steps differ from list to list")
    if not all(axis.length is axis.capacity for axis in marked.axes):
        raise Unchainable("the length of its list follows from data")
    copies = [
        each
        for each in forming.nest.definitions
        if (source := copied_from(each)) and source.staged is marked and forming.may_share_a_stage(each, source)
        if set(marked.axes) <= set(source.axes) and inverse_of(each, [algebra.at(axis) for axis in source.axes])
    ]
    chain, shape = _fitted(forming, marked, members, copies)
    tabulate_masks(forming.nest, chain)
    loops = tuple(axis for axis in marked.axes if axis is chain.axis_map.loop)
    stores = [step for step in chain.steps if isinstance(step, Store)]
    for store in stores:
        if loops and isinstance(store.body.detail, Outcome):
            store.target.detail.rolling_axis = chain.axis_map.loop
    definitions = list(dict.fromkeys([*(store.target.detail for store in stores), *members, *copies]))
    # Neighbouring heads lie side by side in memory, so they are neighbouring tasks too.
    rows = sorted((axis for axis in marked.axes if axis not in loops), key=lambda axis: _is_innermost(axis, marked))
    stage = StagedChainStage(definitions, rows=tuple(rows), loops=loops, tabled=True, chain=chain, shape=shape)
    stage.served = forming.reads_among(definitions)
    forming.claim(stage)


def _fitted(
    forming: Forming, marked: StagedLoop, members: Sequence[Definition], copies: Sequence[Definition]
) -> tuple[Chain, ChainShape]:
    """A matrix that no product takes can be read where it lies, to make room, or to let a second block run."""
    instruction = tensor_instruction(forming.schedule, forming.target) or "mma"
    unfetched, fitting = set[Expression](), None
    while True:
        chain = _translate(forming, marked, members, copies, unfetched)
        shape = allocate(chain, instruction, forming.target)
        if shape and (any(each.inside for each in chain.fetched) or shape.resident > 1):
            return chain, shape
        fitting = fitting or (shape and (chain, shape))
        factors = [each for product in chain.products for each in product.factors]
        operands = steps_in(*(x for each in factors for x in (each.left, each.right) if each.inner in x.axes))
        if spare := [each for each in chain.fetched if each not in operands and len(each.axes) > 1]:
            unfetched.add(max(spare, key=size_of).body)
        elif fitting:
            return fitting
        else:
            raise Unchainable("its tiles do not fit the shared memory of a block")


def _is_innermost(axis: Axis, marked: StagedLoop) -> bool:
    return axis.size is not None and not any(axis in other.outer for other in marked.axes)


def _translate(
    forming: Forming,
    marked: StagedLoop,
    members: Sequence[Definition],
    copies: Sequence[Definition],
    unfetched: Collection[Expression],
) -> Chain:
    translator, inside, ends = StagedTranslator(marked, members, unfetched), {*members, *copies}, []
    loop = translator.axis_map.loop
    for member in members:
        readers = (each for each in forming.readers[member] if each not in inside)
        wanted = [read for each in readers for read in forming.reads[each] if read.detail is member]
        targets = [each for each in copies if copied_from(each) is member]
        is_stored = bool(wanted) or member.kind in ("result", "stacked")
        translator.add(member, is_stored or bool(targets))
        is_carried = member in translator.states and member.kind == "materialized"
        if is_stored and is_carried and loop and reads_only_the_end(wanted, loop):
            ends.append((member, loop))
        elif is_stored:
            targets.append(member)
        translator.steps += [_store(translator, marked, member, each) for each in targets]
    translator.close()
    for member, loop in ends:
        state = translator.states[member]
        axes = dict(zip(leaves_of(member), map(algebra.at, state.axes), strict=True))
        target, condition = at_the_end(algebra.substitute(algebra.read_in_place(member), axes), loop)
        translator.steps.append(translator.store(target, translator.outcome(state), condition))
    return arrange_chain(translator.axis_map, translator.steps)


def _store(translator: StagedTranslator, marked: StagedLoop, member: Definition, target: Definition) -> Store:
    """Neighbours in memory go to neighbouring columns, so that a thread stores whole vectors."""
    leaves = leaves_of(member)

    def placed(axes: dict[Axis, Axis]) -> tuple[Expression, Expression]:
        indices = [algebra.at(axes.get(axis, axis)) for axis in member.axes]
        if target is not member:
            return inverse_of(target, indices) or (algebra.FALSE, algebra.FALSE)
        # Of the tasks that compute the same value, the first stores it.
        firsts = (algebra.equal(algebra.at(axis), 0) for axis in marked.axes if axis not in member.axes)
        return algebra.read(member, indices), algebra.all_of(firsts)

    ways = [leaves, leaves[::-1]] if len(leaves) > 1 else [leaves]
    choices = [
        {axis: ROW if place == 0 else column_for(axis.size) for place, axis in enumerate(way)}
        for way in ways
        if not way or way[0].size == SIDE
    ] or [{axis: column_for(axis.size) for axis in leaves}]

    def is_contiguous(axes: dict[Axis, Axis]) -> bool:
        columns = [axis for axis in axes.values() if axis is not ROW]
        found = stride_along(address(placed(axes)[0]), *columns)
        return bool(found and found[0] == [1])

    axes = max(choices, key=is_contiguous)
    if len(leaves) == 2 and ROW not in axes.values():
        raise Unchainable("a matrix has no side of 64")
    read, condition = placed(axes)
    return translator.store(read, translator.value_of(member, axes), condition)
