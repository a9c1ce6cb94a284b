"""The program as a graph of nests, and for each recurrence what it reads and why its loops can be one."""

from __future__ import annotations

import string
from collections.abc import Iterator

from fractalnb.cli.page import Grid, Heading, Part
from fractalnb.cli.rendering import counted
from fractalnb.cli.trace.fitting import WHOLE, Formulas, listed, stage_name, word
from fractalnb.cli.trace.graph import Graph, Node
from fractalnb.ir.expression import Axis, Expression, find
from fractalnb.ir.nest import Input
from fractalnb.ir.stage import Group, Stage
from fractalnb.runtime.describe.dependences import (
    Dependence,
    Region,
    axes_of,
    control_regions,
    dependences,
    follows_the_loop,
    skew,
    stored_reads,
)
from fractalnb.runtime.explain.work import Work
from fractalnb.specialize.analysis.vectors import format_vector, obstacle, sequential_axes

MOST_RECURRENCES = 4
_MOST_STAGES, _MOST_READS, _READS_WIDTH = 6, 16, 48
_LONGEST_READ = 400  # characters


def program_graph(work: Work) -> Iterator[Part]:
    yield (
        "The compiler fuses operations into nests. A nest is a set of nested loops, one for each axis in its "
        "brackets, around one fused step. What flows from one nest to another goes through memory. A nest in a "
        "recurrence also reads earlier steps, at the distances shown."
    )
    yield nest_graph(work).figure()


def nest_graph(work: Work) -> Graph:
    printer, graph = work.printer, Graph(f"the nests of {work.call.function.name}")
    stage_of = {each: stage for group in work.groups for stage in group.stages for each in stage.definitions}
    for number, group in enumerate(work.groups):
        for stage in group.stages:
            place = f"kernel {number}" + (f", for each {group.loop.name}" if group.loop else "")
            node = Node(_equation(work, stage), "product" if stage.products else "plain", place)
            for read in find("read", *(each.body for each in stage.definitions)):
                if isinstance(read.detail, Input):
                    graph.nodes.setdefault(read.detail, Node(printer.name(read.detail), "input", str(read.detail.type)))
                    node.sources[read.detail] = ""
            stored = (read.detail.holds or read.detail for read in stored_reads(stage))
            node.sources |= {stage_of[source]: "" for source in stored if source in stage_of}
            vectors: dict[Stage, dict[str, None]] = {}
            for each in dependences(work.nest, group, stage):
                if each.carried:
                    vectors.setdefault(stage_of[each.read.detail], {})[format_vector(each.vector)] = None
            for source, distances in vectors.items():
                node.kind, node.sources[source] = "loop", ", ".join(distances)
                node.note += f"; {'itself' if source is stage else stage_name(work, source)} at {' '.join(distances)}"
            graph.nodes[stage] = node
    return graph


def _equation(work: Work, stage: Stage) -> str:
    axes = [work.printer.name(axis) for axis in stage.axes if axis.kind != "leaf"]
    return stage_name(work, stage) + (f" [{', '.join(axes)}]" if axes else "")


def nests(work: Work) -> Iterator[Part]:
    inside = {
        group: [each for stage in group.stages for each in dependences(work.nest, group, stage)]
        for group in work.groups
    }
    for loop in dict.fromkeys(loop for group in work.groups for loop in group.loops):
        numbers = [number for number, group in enumerate(work.groups) if loop in group.loops]
        steps = f"{loop.name} < {work.printer.expression(loop.count)}"
        reason = "It ends once every row has stopped." if loop.signal else "Each step needs all of the one before."
        yield f"The host launches kernels {numbers[0]} to {numbers[-1]} for each {steps}. {reason}"
    recurrences = [group for group in work.groups if any(each.carried for each in inside[group])]
    if recurrences:
        yield (
            "A dependence is a read of something that an earlier step computed. Its distance says how many steps "
            "back it goes along each sequential axis, and is * where that varies. A control region is a part of a "
            "nest in which all cells read alike: the first step of an axis reads init, and the later ones read the "
            "step before."
        )
    for group in recurrences[:MOST_RECURRENCES]:
        by_axes = stages_by_nest(group)
        for stages in by_axes[:_MOST_STAGES]:
            yield from _nest(work, group, stages, [each for each in inside[group] if each.stage in stages])
        if len(by_axes) > _MOST_STAGES:
            yield f"This recurrence has {counted(len(by_axes) - _MOST_STAGES, 'more nest')}."
        yield Heading(f"The loops of kernel {work.groups.index(group)}", 2)
        yield from _verdict(work, group, inside[group])
    if len(recurrences) > MOST_RECURRENCES:
        yield f"{counted(len(recurrences) - MOST_RECURRENCES, 'more recurrence')} left out."
    if plain := [(group, stage) for group in work.groups if group not in recurrences for stage in group.stages]:
        yield Heading("Nests with no dependence: all their elements can run at once", 2)
        alike: dict[str, dict[int, None]] = {}
        for group, stage in plain:
            alike.setdefault(_bounds(work, stage), {})[work.groups.index(group)] = None
        rows = [[listed(list(numbers)), bounds] for bounds, numbers in alike.items()]
        yield Formulas(["in kernels", "axes"], rows[:_MOST_READS], code=[1])
        if len(rows) > _MOST_READS:
            yield f"{counted(len(rows) - _MOST_READS, 'more nest')} left out."


def stages_by_nest(group: Group) -> list[list[Stage]]:
    """Stages that run over the same lists are together one cell of the user's."""
    by_axes: dict[tuple[Axis, ...], list[Stage]] = {}
    for stage in group.stages:
        by_axes.setdefault(tuple(axis for axis in stage.axes if axis.kind != "leaf"), []).append(stage)
    return list(by_axes.values())


def whole_cell(stages: list[Stage]) -> Stage:
    return Stage([definition for stage in stages for definition in stage.definitions])


def _extent(work: Work, axis: Axis) -> str:
    if axis in work.nest.pair_loops and axis.length.axes:  # its formula is long, and a picture shows the same
        return "the tiles to visit"
    return word(work.printer.expression(axis.length), WHOLE)


def _bounds(work: Work, stage: Stage) -> str:
    return "\n".join(f"{work.printer.name(axis)} < {_extent(work, axis)}" for axis in stage.axes) or "none"


def _nest(work: Work, group: Group, stages: list[Stage], inside: list[Dependence]) -> Iterator[Part]:
    printer, cell = work.printer, whole_cell(stages)
    stage = next((each for each in stages if each.products), stages[0])
    place = f"{location}, " if (location := stage.definitions[0].location) else ""
    yield Heading(f"{stage_name(work, cell)} ({place}kernel {work.groups.index(group)})", 2)
    orders = {axis: "sequential" if axis.kind == "sequential" else "parallel" for axis in axes_of(stage)}
    rows = [[printer.name(axis), orders[axis], _mapping(stage, axis), _extent(work, axis)] for axis in orders]
    yield Formulas(["axis", "order", "becomes", "length"], rows, code=[0, 3])

    within = {each.read for each in inside if not each.carried and each.read.detail in cell.definitions}
    within |= {read for each in stages for read in stored_reads(each) if follows_the_loop(each, read)}
    distances = {
        (_line(each), format_vector(each.vector), _meaning(work, each), _spelled(work, each.read)): None
        for each in inside
        if each.read not in within
    }
    if distances:
        yield Formulas(["line", "distance", "which is", "dependence"], list(distances)[:_MOST_READS], code=[1, 3])
    if len(distances) > _MOST_READS:
        yield f"{counted(len(distances) - _MOST_READS, 'more read')} left out."

    regions, count = control_regions(cell)
    if count > 1:
        cut = f"; {len(regions)} are shown" if len(regions) < count else ""
        yield f"This nest has {count} control regions{cut}."
        names = [printer.name(axis) for axis in regions[0].first]
        reads = [_reads(work, region, within) for region in regions]
        always = [read for read in reads[0] if all(read in others for others in reads)]
        rows = [
            [letter, *("first" if first else "later" for first in region.first.values()), _joined(own, always)]
            for letter, region, own in zip(string.ascii_uppercase, regions, reads, strict=False)
        ]
        rows += [["all"] + ["any"] * len(names) + [_joined(always, [])]] * bool(always)
        yield Formulas(["region", *names, "reads"], rows, code=[len(names) + 1])


def _mapping(stage: Stage, axis: Axis) -> str:
    if axis in stage.loops or axis not in stage.axes:
        return "a loop in each task"
    if axis in stage.points:
        return "the wavefront" if axis.kind == "sequential" and stage.waits else "separate tasks"
    if axis is stage.column or axis in stage.rows + stage.lines:
        return ("a tile's columns" if axis is stage.column else "a tile's rows") if stage.products else "threads"
    return "part of a task"


def _line(dependence: Dependence) -> str:
    return str(dependence.location.line) if dependence.location else ""


def _meaning(work: Work, dependence: Dependence) -> str:
    axes = map(work.printer.name, sequential_axes(dependence.read.detail.axes))
    moves = [
        f"any {name}" if steps is None else f"{abs(steps)} {name} {'back' if steps > 0 else 'ahead'}"
        for name, steps in zip(axes, dependence.vector, strict=True)
        if steps != 0
    ]
    return ", ".join(moves) or "the same step"


def _spelled(work: Work, read: Expression) -> str:
    """A formula of many lines tells a reader less than its name does."""
    text = word(work.printer.leaf(read), WHOLE)
    return text if len(text) <= _LONGEST_READ else f"{word(work.printer.name(read.detail))}, at a computed index"


def _reads(work: Work, region: Region, within: set[Expression]) -> list[str]:
    printer = work.printer
    reads = [_spelled(work, read) for read in region.reads if read not in within]
    reads += [f"{printer.name(read.detail)} = {printer.expression(number)}" for number, read in region.constants]
    return list(dict.fromkeys(reads))


def _joined(reads: list[str], without: list[str]) -> str:
    """A read is never broken across lines."""
    lines: list[str] = []
    for read in (read for read in reads if read not in without):
        if lines and len(lines[-1]) + len(read) < _READS_WIDTH:
            lines[-1] += f"; {read}"
        else:
            lines.append(read)
    return listed(lines, _MOST_READS, "\n") or "nothing more"


def _verdict(work: Work, group: Group, inside: list[Dependence]) -> Iterator[Part]:
    deepest = max(group.stages, key=lambda stage: len(sequential_axes(stage.axes)))
    names = [work.printer.name(axis) for axis in sequential_axes(axes_of(deepest))]
    vectors = [each.vector for each in inside if each.carried]
    distances = listed(list(dict.fromkeys(map(format_vector, vectors))), 8)
    weights = skew([each.vector for each in inside])
    notes = dict.fromkeys(filter(None, (obstacle(each.stage, each.read, each.location) for each in inside)))
    if weights is None and not notes:
        yield (
            "A distance is not constant (*), so the loops are not known to be fully permutable. Instead, the plan "
            "works out for each cell which others it must wait for."
        )
    elif weights is None:
        yield "One sequential loop does not suffice. A distance varies (*), so the loops are not fully permutable:"
        yield Grid([], [[str(note.location or ""), note.reason] for note in list(notes)[:_MOST_STAGES]])
        yield "So a step of the outer loop waits for the inner loop that it reads. The rest still overlaps."
    elif len(names) == 1:
        yield f"One sequential loop suffices: every distance, {distances}, lies along {names[0]}."
    else:
        total = " + ".join(name if weight == 1 else f"{weight} * {name}" for name, weight in zip(names, weights))
        if all((steps or 0) >= 0 for vector in vectors for steps in vector):
            order = (
                "No part of a distance is negative, so the loops are fully permutable: they may be nested in any order."
            )
        else:
            order = "A distance has a negative part, so the loops are fully permutable only once they are skewed."
        yield (
            f"The distances {distances} are constant. {order} One sequential loop suffices, since each distance "
            f"points to a smaller {total}. All cells with the same sum can run at once, which makes a wavefront."
        )
    if weights is not None and (deepest.loops or not group.has_waits):
        yield "Here a row needs only its own past, so each task loops by itself, and none waits for another."
    elif weights is not None and len(names) > 1 and not work.options.schedule.wavefront:
        yield "The schedule has wavefront=False, so the loops keep the program's order all the same."
