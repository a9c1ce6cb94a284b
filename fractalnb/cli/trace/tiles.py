"""A picture of the tiles that a reduction over pairs visits."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from rich.text import Text

from fractalnb.cli.page import Heading, Part
from fractalnb.cli.rendering import counted
from fractalnb.cli.trace.fitting import Lines, word
from fractalnb.ir.nest import PairTiles
from fractalnb.runtime.explain.work import Work

_MOST_PICTURES, _MOST_TILES = 3, 32  # the latter along each side
_MARKS = (("·", "dim"), ("▒", "yellow"), ("█", "green"))


def visited_tiles(work: Work) -> Iterator[Part]:
    for tiles in work.nest.pair_tiles[:_MOST_PICTURES]:
        yield Heading(f"Tiles of the reduction at {word(tiles.location or '', 30)}", 2)
        if tiles.kind is None:
            yield "Its mask or its lengths follow from data, so the kernel itself finds the tiles to visit."
        else:
            yield from _picture(tiles, _kinds(work, tiles))


def _kinds(work: Work, tiles: PairTiles) -> np.ndarray:
    """For the longest list, by block of rows and by block of columns."""
    assert tiles.kind
    *outer, down, across = tiles.axes
    points, count = work.lengths.points(tuple(outer))
    heights, widths = (work.lengths.counts(axis.length, points, count) for axis in (down, across))
    if not count:
        return np.zeros((0, 0), int)
    chosen = int(np.argmax(heights.astype(np.int64) * widths))
    rows, columns = np.indices((heights[chosen], widths[chosen]))
    places = {axis: np.full(rows.shape, own[chosen]) for axis, own in points.items()} | {down: rows, across: columns}
    return np.broadcast_to(work.lengths.evaluate(tiles.kind, places), rows.shape)


def _picture(tiles: PairTiles, kinds: np.ndarray) -> Iterator[Part]:
    visited, whole = np.count_nonzero(kinds), np.count_nonzero(kinds == 2)
    yield (
        f"The longest list has {counted(kinds.size, 'tile')} of {tiles.rows} by {tiles.columns} pairs. Its tasks visit "
        f"{visited:,}, and the mask cuts {visited - whole:,} of those. Each line has the tiles of the same "
        f"{tiles.rows} rows: █ is a whole tile, ▒ a cut one, and · one that is skipped."
    )
    shown = kinds[:_MOST_TILES, :_MOST_TILES]
    yield Lines(lambda _: (Text(" ").join(Text(*_MARKS[kind]) for kind in line) for line in shown))
    if shown.size < kinds.size:
        yield f"The picture has only the first {_MOST_TILES} tiles along each side."
