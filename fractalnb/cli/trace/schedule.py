"""What was derived, fused and scheduled and, at the user's line, why a rewrite did not apply."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from rich.text import Text

from fractalnb.cli.page import Grid, Heading, Part
from fractalnb.cli.rendering import counted, hanging
from fractalnb.cli.trace.fitting import WHOLE, Lines, ends, source_line, word
from fractalnb.cli.trace.tiles import visited_tiles
from fractalnb.ir.nest import Note
from fractalnb.ir.program import Type
from fractalnb.ir.skeleton import Block, Location, walk
from fractalnb.runtime.describe.summary import describe_memory
from fractalnb.runtime.explain.work import Work

_MOST_REASONS, _MOST_LINES = 12, 48


def schedule(work: Work) -> Iterator[Part]:
    steps = counted(work.plan.sequential_steps, "sequential step")
    yield f"{work.options.schedule!r} for {work.target.name} takes {steps}."
    yield describe_memory(work.scratch_bytes, work.nest)
    yield from _derived(work)
    yield from visited_tiles(work)
    yield from _reasons("Slow places", [note for note in work.notes if note.slow])
    yield from _reasons("Rewrites that did not apply", [x for x in work.notes if not (x.slow or x.derived)])


def _reasons(title: str, reasons: list[Note]) -> Iterator[Part]:
    if not reasons:
        return
    yield Heading(title, 2)
    by_line: dict[Location | None, list[str]] = {}
    for note in sorted(reasons[:_MOST_REASONS], key=lambda note: note.line):
        by_line.setdefault(note.location, []).append(word(note.reason, WHOLE))
    rows: list[list[str | Text]] = []
    for location, texts in by_line.items():
        quoted = [Text(line, "dim")] if location and (line := source_line(location)) else []
        rows.append([word(location or "", 30), Text("\n").join([*quoted, *map(Text, texts)])])
    yield Grid([], rows)
    if len(reasons) > _MOST_REASONS:
        yield f"`show --stage schedule` has {len(reasons) - _MOST_REASONS:,} more."


def _derived(work: Work) -> Iterator[Part]:
    forms = [note for note in work.notes if note.derived]
    if not forms:
        return
    yield Heading("Derived forms", 2)
    yield Grid([], [[word(note.location or "", 30), word(note.reason, WHOLE)] for note in forms[:_MOST_REASONS]])
    yield "These are the loops and products of the derived program. `show --stage derived` prints all of it."
    runs = [(line, len(list(run))) for line, run in itertools.groupby(_outline(work.function.body))]
    lines = [line + f", {count} times" * (count > 1) for line, count in runs]
    shown = ["…" if place is None else lines[place] for place in ends(len(lines), _MOST_LINES)]
    yield Lines(lambda width: (piece for line in shown for piece in hanging(Text(line), width, 16)))


def _outline(block: Block[Type]) -> Iterator[str]:
    for statement in block.statements:
        if statement.operation == "dot":
            yield f"{' @ '.join(str(each.type) for each in statement.operands)} -> {statement.results[0].type}"
        for body in statement.regions:
            if any(each.operation == "dot" for each in walk(body)):
                states = ", ".join(str(each.type) for each in body.parameters[: statement.attributes.get("states", 0)])
                steps = statement.attributes.get("derived")
                kind = statement.operation + (
                    f" over {steps if steps in ('tiles', 'pieces') else 'chunks'}" if steps else ""
                )
                yield f"{kind}, which carries {states}:" if states else f"{kind}:"
                yield from (f"    {line}" for line in _outline(body))
