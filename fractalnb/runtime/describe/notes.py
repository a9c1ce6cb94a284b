"""Collecting what the passes recorded when they refused. The plan only says which of it still matters."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fractalnb.ir.expression import find
from fractalnb.ir.nest import Definition, Nest, Note
from fractalnb.ir.nest_printer import NestPrinter
from fractalnb.ir.plan import Plan
from fractalnb.runtime.describe.dependences import stored_reads
from fractalnb.specialize.analysis.dependence import is_carried, reads
from fractalnb.specialize.analysis.pairs import pair_origins
from fractalnb.specialize.schedule.loops.stage import LoopStage

# A loop of so many steps, in so few blocks, leaves most of a GPU idle for a long time.
_LONG_LOOP, _FEW_BLOCKS = 1024, 16


def notes_on(nest: Nest, plan: Plan, brief: bool = False) -> list[Note]:
    """Each once, the slow ones first. A `brief` list leaves out the many values that are stored at little cost."""
    derived = {note.location for note in nest.notes if note.derived}  # whose values the user has never written
    stored = [note for note in _on_stored_values(nest, plan) if note.slow or not (brief or note.location in derived)]
    found = dict.fromkeys([*nest.notes, *stored, *_on_instructions(nest, plan), *_on_loops(plan, brief)])
    return sorted(found, key=lambda note: not note.slow)


def _on_stored_values(nest: Nest, plan: Plan) -> Iterator[Note]:
    """A later pass may keep on the chip what fusion has refused. Pairs are slow once they outgrow all around them."""
    stages = [stage for group in plan.groups for stage in group.kernel.group.stages]
    loaded = {read.detail for stage in stages for read in stored_reads(stage) if not stage.serves(read)}
    printer, origins, reported = NestPrinter(nest), pair_origins(nest), set()
    states = {read.detail for each in nest.definitions for read in reads(each) if is_carried(read)}
    results = [result.values for result in nest.results]

    def is_largest(definition: Definition) -> bool:
        operands = (read.detail for read in find("read", origins[definition].body))
        others = (each for each in (*operands, *results) if each is not definition)
        return all(plan.elements[definition] > plan.elements[each] for each in others)

    for each in (each for each in nest.definitions if each in loaded and each.why_stored and plan.elements[each]):
        if each in origins and each not in states and origins[each] not in reported and is_largest(each):
            reported.add(origins[each])
            what = "a value for every pair of elements of two lists is stored in memory"
            yield Note(origins[each].location, f"{what}: {each.why_stored}")
        else:
            yield Note(each.location, f"{printer.name(each)} not fused: {each.why_stored}", slow=False)


def _on_loops(plan: Plan, brief: bool) -> Iterator[Note]:
    """A step with weights, or with a list in its state, has no faster form than the loop."""
    for group in plan.groups:
        stage = group.kernel.group.stages[0]
        if not (isinstance(stage, LoopStage) and stage.why_sequential and group.launches):
            continue
        is_plain = not stage.step.weights and all(
            axis.size for each in stage.step.definitions for axis in stage.step.inner_axes(each)
        )
        slow = is_plain and group.steps >= _LONG_LOOP and group.launches[0].blocks <= _FEW_BLOCKS
        if slow or not brief:
            states = (read.detail for read in stage.step.served if is_carried(read))
            place = min(states, key=stage.step.definitions.index).location
            yield Note(place, f"this scan takes one step after another, since {stage.why_sequential}", slow)


def _on_instructions(nest: Nest, plan: Plan) -> Iterator[Note]:
    # A derived form that misses its own kernel widens its operands itself, so the user has nothing to convert.
    missed = {note.location for note in nest.notes if note.derived} & {x.location for x in nest.notes if x.slow}
    for each in (each for group in plan.groups for each in group.kernel.stages):
        if note := each.tiling.note:
            definitions, products = each.stage.definitions, each.stage.products
            place = nest.locations(definitions).get(products[0]) if products else None
            place = place or definitions[0].location
            if not (note.slow and place in missed):
                yield replace(note, location=place)
