"""The wavefront: at which step each cell can run, and which leaves are packed together there."""

from __future__ import annotations

import contextlib
import string
from collections.abc import Callable, Iterator

import numpy as np
from rich.text import Text

from fractalnb.cli.page import Grid, Heading, Part
from fractalnb.cli.rendering import counted
from fractalnb.cli.trace.fitting import HUES, ends, listed, span, stage_name, word
from fractalnb.cli.trace.front import Cell, Front
from fractalnb.cli.trace.nests import MOST_RECURRENCES, stages_by_nest, whole_cell
from fractalnb.ir.plan import GroupPlan
from fractalnb.ir.stage import Stage
from fractalnb.runtime.describe.dependences import control_regions, dependences
from fractalnb.runtime.explain.wavefront import CellTable, PackedRows, Unplanned, leaf_read
from fractalnb.runtime.explain.work import Work
from fractalnb.specialize.analysis.vectors import Vector, sequential_axes

_MOST_PICTURES, _MOST_STEPS, _MOST_CELLS, _MOST_ROWS = 3, 16, 4, 1 << 16


def wavefronts(work: Work) -> Iterator[Part]:
    waiting = [group for group in work.plan.groups if group.kernel.group.has_waits and group.launches]
    if not waiting:
        yield "No task of this call waits for another, so the plan has no wavefront among its tasks."
    for group in waiting[:MOST_RECURRENCES]:
        yield from _wavefront(work, group)
    if len(waiting) > MOST_RECURRENCES:
        yield f"{counted(len(waiting) - MOST_RECURRENCES, 'more wavefront')} left out."


def _wavefront(work: Work, group: GroupPlan) -> Iterator[Part]:
    table = CellTable(group)
    # The stages of one step share their axes and their picture. A product's is the one whose packing matters.
    by_axes: dict[object, Stage] = {}
    for stage in sorted(table.stages, key=lambda stage: (not stage.products, leaf_read(stage) is None)):
        if (axes := tuple(sequential_axes(stage.points))) and len(table.cells_of(stage)):
            by_axes.setdefault(axes, stage)
    for stage in sorted(by_axes.values(), key=lambda each: -len(sequential_axes(each.points)))[:_MOST_PICTURES]:
        # A place in the picture is the cells that differ only in their parallel axes.
        steps, coordinates = table.cell_steps(stage), table.coordinates(stage, table.cells_of(stage))
        places = dict(zip(map(tuple, coordinates.tolist()), steps.tolist(), strict=True))
        names = [word(work.printer.name(axis), 20) for axis in sequential_axes(stage.points)]
        counts = f"{counted(len(places), 'cell')} in {counted(len(np.unique(steps)), 'step')}"
        yield Heading(f"{stage_name(work, stage)}: {counts} (counted in the plan)", 2)
        yield Front(names, places, _needs(work, table, stage), _region(table, stage)).figure()
        peers = table.peers(stage)
        awaited = {wait.producer for peer in peers for wait in peer.distinct_waits}
        if others := [stage_name(work, each) for each in table.stages if each in awaited and each not in peers]:
            yield f"These cells also wait for {word('; '.join(others), 200)}, which this picture does not show."
        if stage.products:
            yield "The sequences that are at one cell are packed as the rows of one product, with no padding."
        yield _packing(work, table, stage, steps, names)


def _needs(work: Work, table: CellTable, stage: Stage) -> Callable[[Cell], list[Cell]]:
    """What a cell reads at the constant distances. If a distance varies, also what the plan has it wait for."""
    axes, group = sequential_axes(stage.points), table.plan.kernel.group
    vectors: dict[Vector, None] = {}
    for each in (each for peer in table.peers(stage) for each in dependences(work.nest, group, peer)):
        along = dict(zip(sequential_axes(each.read.detail.axes), each.vector, strict=True))
        if along.keys() >= set(axes):
            vectors[tuple(along[axis] for axis in axes)] = None
    constant = [np.array(vector) for vector in vectors if None not in vector and any(vector)]
    varies = any(None in vector for vector in vectors)

    def needs(cell: Cell) -> list[Cell]:
        found = [tuple((cell - vector).tolist()) for vector in constant]
        return list(dict.fromkeys(found + (table.awaited(stage, cell) if varies else [])))

    return needs


def _region(table: CellTable, stage: Stage) -> Callable[[Cell], str]:
    """The letters are those of the table of control regions."""
    cell = whole_cell(next(stages for stages in stages_by_nest(table.plan.kernel.group) if stage in stages))
    (regions, count), axes = control_regions(cell), sequential_axes(stage.points)

    def letter(cell: Cell) -> str:
        firsts = {axis for axis, step in zip(axes, cell, strict=True) if step == 0}
        for name, region in zip(string.ascii_uppercase, regions, strict=False):
            if count > 1 and all(first == (axis in firsts) for axis, first in region.first.items()):
                return name
        return ""

    return letter


def _packing(work: Work, table: CellTable, stage: Stage, cell_steps: np.ndarray, axes: list[str]) -> Grid:
    steps = np.unique(cell_steps)
    rows: list[list[str | Text]] = []
    for place in ends(len(steps), _MOST_STEPS):
        if place is None:
            rows.append(["…", "", ""])
            continue
        cells = table.cells_of(stage)[cell_steps == steps[place]]
        points, which = np.unique(table.coordinates(stage, cells), axis=0, return_inverse=True)
        described = []
        for number in ends(len(points), _MOST_CELLS):
            if number is None:
                described.append(Text(f"… {len(points) - _MOST_CELLS + 1:,} more", "dim"))
            else:
                point = f"({','.join(map(str, points[number]))})", HUES[steps[place] % len(HUES)]
                described.append(Text.assemble(point, " ", _leaves(table, stage, cells[which.reshape(-1) == number])))
        rows.append([str(steps[place]), _rows(table, stage, cells)[0], Text("  ").join(described)])
    read = leaf_read(stage)
    what = f"packed leaves, numbered as in {word(work.printer.name(read.detail), 20)}" if read else "packed rows"
    return Grid(["step", "rows", f"({', '.join(axes)}) {what}"], rows, numbers=[0, 1], code=[2])


def _rows(table: CellTable, stage: Stage, cells: np.ndarray) -> tuple[str, PackedRows | None]:
    """How many are live, and which. If the plan cannot tell, or they are too many to list, how many it holds."""
    planned = int(table.column("row_count")[cells].sum(dtype=np.int64))
    if planned <= _MOST_ROWS and (packed := PackedRows(table, stage, cells)).exact:
        return f"{len(packed.rows):,}", packed
    return f"<= {planned:,}", None


def _leaves(table: CellTable, stage: Stage, cells: np.ndarray) -> str:
    read, (count, packed) = leaf_read(stage), _rows(table, stage, cells)
    if read and packed and len(packed.rows):
        with contextlib.suppress(Unplanned):
            leaves = np.unique(packed.leaves(read))
            runs = np.split(leaves, np.flatnonzero(np.diff(leaves) != 1) + 1)
            return listed([span(int(run[0]), int(run[-1]) + 1) for run in runs], 4, ",")
    return f"{count} row{'s' * (count != '1')}"
