"""Who loads what: the corners of the three matrices, marked from the kernel's accesses on the emulator."""

from __future__ import annotations

import numpy as np
from rich.text import Text

from fractalnb.cli.drawing import FAINT, INK, PALETTE, PAPER, Drawing
from fractalnb.cli.lesson.occupancy import WARP
from fractalnb.cli.lesson.recording import Recording, survey
from fractalnb.cli.page import Figure
from fractalnb.ladder.kernels import Plain, Planned

_ROWS, _COLUMNS = 8, 32  # of a corner
_DIGITS = "0123456789abcdefghijklmnopqrstuv"
_ALL, _OTHER, _NOBODY = "*", "-", "·"
_CELL = 14


def _corner(recording: Recording, name: str, height: int, width: int) -> list[str]:
    touches = recording.phases[-1 if name == "c" else 0].of_matrix(name)
    elements = np.concatenate([touch.elements.ravel() for touch in touches])
    owners = np.concatenate([touch.threads.repeat(touch.elements.shape[1]) for touch in touches])

    def mark(row: int, column: int) -> str:
        threads = np.unique(owners[elements == row * recording.shape_of(name)[1] + column])
        own = threads[threads < WARP]
        return _ALL if len(own) > 1 else _DIGITS[own[0]] if len(own) else _OTHER if len(threads) else _NOBODY

    return ["".join(mark(row, column) for column in range(width)) for row in range(height)]


def who_loads(kernel: Plain) -> Figure:
    depth, found = min(max(2 * kernel.tiling.depth, _ROWS), _COLUMNS), survey(kernel)
    a, c = _corner(found, "a", _ROWS, depth), _corner(found, "c", _ROWS, _COLUMNS)
    b = _corner(found, "b", _ROWS if kernel.layout.buffers else 2, _COLUMNS)
    gap = " " * (depth + 5)
    lines = [f"{gap}{' ' if row else 'b'} {marks}" for row, marks in enumerate(b)] + [""]
    lines += [f"{' ' if row else 'a'} {left}   {' ' if row else 'c'} {c[row]}" for row, left in enumerate(a)]
    text, drawing = Text(no_wrap=True), Drawing(_CELL * len(lines[0]), _CELL * len(lines) + 2, "Who loads what")
    for row, line in enumerate(lines):
        for column, mark in enumerate(line):
            x, y = _CELL * column, _CELL * row
            if mark == " " or column in (0, depth + 5):
                text.append(mark, "bold")
                drawing.text(
                    x + _CELL / 2, y + _CELL / 2, mark, "middle", 13, font_weight="bold"
                ) if mark != " " else None
                continue
            own = mark not in (_OTHER, _NOBODY)
            text.append(mark, "dim" if not own else "bold yellow" if mark in "0*" else "cyan")
            fill = {_OTHER: "#d1d9e0", _NOBODY: "#f6f8fa", _ALL: PALETTE[1], "0": PALETTE[1]}.get(mark, PALETTE[0])
            drawing.shape("rect", x=x, y=y, width=_CELL - 1, height=_CELL - 1, fill=fill)
            drawing.text(x + _CELL / 2 - 0.5, y + _CELL / 2 - 0.5, mark, "middle", 10, fill=PAPER if own else FAINT)
        text.append("\n")
    text.rstrip()
    caption = (
        "The top left corners of the matrices: what the first warp loads of a and b in its first step along k, and "
        f"what it computes of c. 0-9 and a-v are its 32 threads. A {_ALL} stands for all of them, a {_OTHER} for "
        f"another warp, and a {_NOBODY} for nobody yet."
    )
    return Figure(drawing.svg(), caption, text)


def timeline() -> Figure:
    """What double buffering changes."""
    lines = [
        "one buffer   memory      load 0 ······ load 1 ······ load 2 ······",
        "             arithmetic  ······ mult 0 ······ mult 1 ······ mult 2",
        "",
        "two buffers  memory      load 0 load 1 load 2 ······",
        "             arithmetic  ······ mult 0 mult 1 mult 2",
    ]
    return _diagram(lines, "Three steps of one block, with time running to the right. Who loads what has not changed.")


def copy_path(kernel: Planned) -> Figure:
    tiling = kernel.tiling
    sides = [f"a: {tiling.rows} x {tiling.depth}", f"b: {tiling.depth} x {tiling.width}"]
    result = f"c: {tiling.rows} x {tiling.width}"
    lines = [
        f"{'global memory':16}{'':14}{'shared memory':16}{'':12}registers",
        f"{sides[0]:16}{'─async copy─→':14}{'a pipeline of':16}{f'─{tiling.instruction}─→':12}{result}",
        f"{sides[1]:16}{'─async copy─→':14}{'such tiles':16}{'':12}in float32",
    ]
    return _diagram(lines, "One step of one block. Threads only start the copies, and wait for them to land.")


def _diagram(lines: list[str], caption: str) -> Figure:
    drawing = Drawing(8 * max(map(len, lines)), 18 * len(lines), caption)
    for row, line in enumerate(lines):
        drawing.text(0, 18 * row + 9, line, size=13, fill=INK, style="white-space: pre")
    return Figure(drawing.svg(), caption, Text("\n".join(lines), no_wrap=True))
