"""Printing with rich. Strings are never read as markup, since names and messages come from the user."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions
    from rich.text import Text

PIPED_COLUMNS = 100

_UNUSUAL = re.compile(r"[^\n -~]")
# For an output whose encoding has no lines and blocks.
_ASCII = str.maketrans("─━│├┤┬┴┼┌┐└┘╭╮╰╯●○·█…←→↑↓↘↙", "--|" + "+" * 13 + "*o.#~<>^v\\/")


def printable(text: str) -> str:
    """`text` with whatever a terminal would obey, or that would not show, spelled out as in Python."""
    return _UNUSUAL.sub(lambda found: found[0] if found[0].isprintable() else ascii(found[0])[1:-1], text)


def hanging(line: Text, width: int, indent: int) -> Iterator[Text]:
    """`line` in pieces that fit, broken at spaces if it has any. All but the first are indented."""
    from rich.cells import set_cell_size
    from rich.text import Text

    indent = min(indent, width // 2)
    while line.cell_len > width > 1:
        fitting = len(set_cell_size(line.plain, width))
        space = line.plain.rfind(" ", max(indent, len(line) - len(line.plain.lstrip())) + 1, fitting + 1)
        yield line[: space if space > 0 else fitting]
        line = Text(" " * indent) + line[space + 1 if space > 0 else fitting :]
    yield line


def print_parts(parts: Iterable[Any]) -> None:
    """Print the parts of `page`, with a blank line between them. A pipe gets plain text of a fixed width."""
    for number, text in enumerate(rendered(parts)):
        print(f"\n{text}" if number else text)


def rendered(parts: Iterable[Any]) -> Iterator[str]:
    """The text of each part that has any."""
    console = _console(PIPED_COLUMNS)
    return filter(None, (_render(console, printable(part) if isinstance(part, str) else part) for part in parts))


def _console(piped_columns: int) -> Console:
    from rich.console import Console

    width = None if sys.stdout.isatty() else piped_columns
    return Console(markup=False, emoji=False, highlight=False, force_jupyter=False, width=width)


def _render(console: Console, renderable: Any) -> str:
    from rich.segment import Segment, Segments

    # Only now is everything text, whichever renderable the user's words went into.
    segments = [Segment(printable(text), style) for text, style, control in console.render(renderable) if not control]
    with console.capture() as capture:
        console.print(Segments(segments), crop=False, end="")
    text = "\n".join(line.rstrip() for line in capture.get().split("\n")).rstrip("\n")
    return text.translate(_ASCII) if console.options.ascii_only else text


@dataclass(frozen=True)
class _Indented:
    """The rest of a line that is too long stands to the right of its start, so that an outline keeps its shape."""

    text: Text

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        lines = self.text.split(allow_blank=True)
        for line in lines:
            indent = len(line) - len(line.plain.lstrip()) + 4 if len(lines) > 1 else 0
            yield from hanging(line, options.max_width, indent)


def print_pairs(pairs: Iterable[tuple[str, str | Text]]) -> None:
    """Two columns: a label, and text that may have several lines."""
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in pairs:
        table.add_row(printable(label), _Indented(Text(printable(text)) if isinstance(text, str) else text))
    # A file or a pipe has no width, and its reader would rather have whole lines.
    print(_render(_console(10_000), table))


def verdict(ok: bool, detail: str, inconclusive: bool = False) -> Text:
    from rich.text import Text

    failure = ("INCONCLUSIVE", "bold yellow") if inconclusive else ("FAIL", "bold red")
    return Text.assemble(("PASS", "bold green") if ok else failure, " ", printable(detail))


def counted(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.2f} ms"
