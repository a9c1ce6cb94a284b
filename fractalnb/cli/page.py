"""One list of parts, for the terminal and for a self-contained HTML page.

A part is one of the classes below, a string (a paragraph), or any rich renderable. `rendering.print_parts` prints
the list, and `write_page` saves it. Strings are only ever text: never markup, HTML or control sequences.
`drawing.Drawing` makes the SVG of a `Figure`, and `roofline.roofline` is a ready one.
"""

from __future__ import annotations

import os
import secrets
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType
from rich.rule import Rule
from rich.segment import Segment
from rich.table import Table
from rich.terminal_theme import TerminalTheme
from rich.text import Text

from fractalnb.cli.drawing import escape
from fractalnb.cli.rendering import hanging, printable
from fractalnb.failures import UsageError

Part = Any

_COLUMNS = 100  # at which a rich renderable is laid out for the page
_GUTTER = 6  # the columns before a numbered line of source
_HUES = [(31, 35, 40), (207, 34, 46), (17, 99, 41), (154, 103, 0), (9, 105, 218), (130, 80, 223), (27, 124, 131)]
THEME = TerminalTheme((255, 255, 255), _HUES[0], [*_HUES, (110, 119, 129)], [(89, 99, 110), *_HUES[1:], _HUES[0]])

_INK = "color: #1f2328; background: #fff; font: 16px/1.5 system-ui, sans-serif; overflow-wrap: break-word"
_BODY = f"body {{ margin: 0 auto; padding: 1rem 1rem 4rem; max-width: 63rem; {_INK} }}"
_STYLE = """
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d1d9e0 }
h3 { margin: 1.8rem 0 .5rem }
p, figcaption { max-width: 48rem; white-space: pre-line }
nav a { display: inline-block; margin-right: 1rem; color: #0969da }
pre, td.code { font: 13px/1.2 "DejaVu Sans Mono", Menlo, Consolas, monospace }
pre { padding: .75rem; border-radius: 6px; background: #f6f8fa; overflow-x: auto }
figure { margin: 1rem 0 }
figcaption { color: #59636e; font-size: 14px }
.wide { overflow-x: auto }
table { margin: .5rem 0; border-collapse: collapse; font-size: 14px }
th, td { padding: .3rem 1.2rem .3rem 0; border-bottom: 1px solid #d1d9e0; text-align: left; vertical-align: baseline }
td { white-space: pre-wrap }
td.code { line-height: 1.4 }
.number { text-align: right; font-variant-numeric: tabular-nums }
details { margin: .5rem 0 }
summary { color: #0969da; cursor: pointer }
.steps { position: relative; display: flex; flex-wrap: wrap; gap: .3rem; margin: 1rem 0 }
.steps > input { position: absolute; opacity: 0 }
.steps label { padding: .1rem .45rem; border: 1px solid #d1d9e0; border-radius: 6px; font-size: 13px; cursor: pointer }
.steps > input:checked + label { color: #fff; background: #0969da }
.steps > input:focus-visible + label { outline: 2px solid #1f2328 }
.steps > div { display: none; order: 1; width: 100% }
.steps > input:checked + label + div { display: block }
.steps > div > label { display: inline-block; margin-top: .4rem; color: #0969da; font-size: 15px; user-select: none }
"""


@dataclass(frozen=True)
class Heading:
    """Level 1 is a section, which the page's contents list."""

    text: str
    level: int = 1

    def __rich__(self) -> RenderableType:
        title = Text(printable(self.text), "bold cyan" if self.level == 1 else "bold")
        return Rule(title, align="left", style="cyan") if self.level == 1 else title


@dataclass(frozen=True)
class Figure:
    """`svg` goes into the page as it is, so make it with `drawing.Drawing`. The terminal shows `text`, if any."""

    svg: str
    caption: str = ""
    text: Part = None

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        if self.text is not None:
            yield self.text
            if self.caption:
                yield Text(printable(self.caption), "dim")


@dataclass(frozen=True)
class Grid:
    """A table that reflows. With no `header` its first column holds labels. Columns are named by their numbers."""

    header: Sequence[str]
    rows: Sequence[Sequence[str | Text]]
    numbers: Collection[int] = ()  # aligned to the right
    code: Collection[int] = ()  # monospaced

    def __rich__(self) -> RenderableType:
        table = Table(box=box.SIMPLE_HEAD if self.header else None, show_header=bool(self.header), show_edge=False)
        table.pad_edge, table.collapse_padding, table.border_style = False, bool(self.header), "dim"
        for column in range(len(self.header or next(iter(self.rows), ()))):
            table.add_column(
                Text(printable(self.header[column]) if self.header else ""),
                justify="right" if column in self.numbers else "left",
                overflow="fold",
                style="" if self.header or column else "cyan",
            )
        for row in self.rows:
            table.add_row(*(Text(printable(cell)) if isinstance(cell, str) else cell for cell in row))
        return table


@dataclass(frozen=True)
class Code:
    """Source, coloured by a lexer of Pygments such as "python" or "diff". Long lines wrap or scroll, and stay whole."""

    source: str
    language: str = "python"
    first_line: int | None = None  # numbers the lines from there on

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        for line in self.lines():
            gutter = 0 if self.first_line is None else _GUTTER
            indent = len(line) - len(line.plain[gutter:].lstrip(" +-"))
            yield from hanging(line, options.max_width, indent + 8)

    def lines(self) -> list[Text]:
        from rich.syntax import Syntax

        text = Syntax("", self.language, theme="ansi_light").highlight(printable(self.source))
        text.rstrip()
        text.justify, text.no_wrap, text.overflow = "default", False, "fold"
        lines = list(text.split(allow_blank=True))
        if self.first_line is None:
            return lines
        numbered = enumerate(lines, self.first_line)
        return [Text.assemble((f"{number:>{_GUTTER - 2}}  ", "dim"), line) for number, line in numbered]


@dataclass(frozen=True)
class Details:
    """Parts that the page keeps folded, and that the terminal leaves out."""

    summary: str
    parts: Sequence[Part]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        yield from ()


@dataclass(frozen=True)
class Steps:
    """Frames with their labels, which the page shows one at a time, with no script. The terminal shows `text`."""

    frames: Sequence[tuple[str, Sequence[Part]]]
    text: Sequence[Part]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        for number, part in enumerate(self.text):
            yield from ["", part] if number else [part]


def _page_console() -> Console:
    settings: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False, "force_jupyter": False}
    return Console(width=_COLUMNS, height=25, file=_Nowhere(), **settings)  # type: ignore[arg-type]


def render_fragment(parts: Iterable[Part]) -> str:
    """For the output of a notebook's cell. Its styles reach nothing around it."""
    console = _page_console()
    body = "\n".join(_html(part, console) for part in parts)
    scope = ".fractalnb" * 4  # repeated, so that it outweighs Jupyter's own rules for tables and code
    return f'<style>{scope} {{ padding: 0 1rem; {_INK}; {_STYLE} }}</style>\n<div class="fractalnb">{body}</div>'


def render_page(title: str, parts: Iterable[Part]) -> str:
    parts, console = list(parts), _page_console()
    sections = {number: part for number, part in enumerate(parts) if isinstance(part, Heading) and part.level == 1}
    links = " ".join(f'<a href="#part{number}">{escape(part.text)}</a>' for number, part in sections.items())
    body = [
        f'<h2 id="part{number}">{escape(part.text)}</h2>' if number in sections else _html(part, console)
        for number, part in enumerate(parts)
    ]
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">",
            f"<title>{escape(title)}</title>\n<style>{_BODY}{_STYLE}</style>\n</head>\n<body>",
            f"<h1>{escape(title)}</h1>\n<nav>{links}</nav>",
            *body,
            "</body>\n</html>\n",
        ]
    )


def write_page(path: str | Path, title: str, parts: Iterable[Part]) -> None:
    write_whole(path, render_page(title, parts))


def check_page(path: str | Path) -> None:
    """A page replaces only a page, so that a slip on the command line costs nobody a program or its data."""
    target = check_writable(path)
    if target.is_file() and target.stat().st_size and target.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--html {path} would replace a file that is not named as a page. End the name in .html.")


def check_writable(path: str | Path) -> Path:
    """Refuse a place that cannot take a file. Call it before long work."""
    target = Path(os.path.realpath(path))
    if os.path.exists(target) and not target.is_file():
        raise UsageError(f"cannot write {path}: it is {'a folder' if target.is_dir() else 'not a plain file'}")
    if not os.path.isdir(target.parent):
        raise UsageError(f"cannot write {path}: there is no folder {target.parent}")
    return target


def write_whole(path: str | Path, text: str) -> None:
    """The file holds all of `text` afterwards, or what it held before."""
    target = check_writable(path)
    temporary = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        try:
            temporary.write_text(text, encoding="utf-8")
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


class _Nowhere:
    """Keeps the page's layout independent of the terminal and its encoding."""

    encoding = "utf-8"


def _html(part: Part, console: Console) -> str:
    match part:
        case Heading():
            return f"<h{part.level + 1}>{escape(part.text)}</h{part.level + 1}>"
        case str() | Text():
            fixed = isinstance(part, Text) and part.no_wrap
            return f"<pre>{_inline(part, console)}</pre>" if fixed else f"<p>{_inline(part, console)}</p>"
        case Code():
            return "<pre>" + "\n".join(_inline(line, console) for line in part.lines()) + "</pre>"
        case Figure():
            return f'<figure><div class="wide">{part.svg}</div><figcaption>{escape(part.caption)}</figcaption></figure>'
        case Details():
            inside = "\n".join(_html(inner, console) for inner in part.parts)
            return f"<details><summary>{escape(part.summary)}</summary>\n{inside}\n</details>"
        case Steps():
            return _steps(part, console)
        case Grid():
            return _table(part, console)
    lines = console.render_lines(part, pad=False)
    return "<pre>" + "\n".join(_spans(line).rstrip() for line in lines) + "</pre>"


def _steps(steps: Steps, console: Console) -> str:
    """Radio buttons choose the frame, so the arrow keys work too."""
    name, count, written = f"steps-{secrets.token_hex(4)}", len(steps.frames), []  # a notebook has many in one page
    for number, (label, parts) in enumerate(steps.frames):
        own, back, ahead = (f"{name}-{(number + move) % count}" for move in (0, -1, 1))
        written += [
            f'<input type="radio" name="{name}" id="{own}"{" checked" * (number == 0)}>',
            f'<label for="{own}">{escape(label)}</label>',
            f'<div><label for="{back}">← back</label> <label for="{ahead}">next →</label>',
            *(_html(part, console) for part in parts),
            "</div>",
        ]
    return '<div class="steps">' + "\n".join(written) + "</div>"


def _table(grid: Grid, console: Console) -> str:
    def row(cells: Sequence[str | Text], heads: int) -> str:
        written = []
        for column, cell in enumerate(cells):
            tag = "th" if column < heads else "td"
            kind = ' class="number"' if column in grid.numbers else ' class="code"' * (column in grid.code)
            written.append(f"<{tag}{kind}>{_inline(cell, console)}</{tag}>")
        return f"<tr>{''.join(written)}</tr>"

    rows = [row(grid.header, len(grid.header))] if grid.header else []
    rows += [row(cells, 0 if grid.header else 1) for cells in grid.rows]
    return '<div class="wide"><table>\n' + "\n".join(rows) + "\n</table></div>"


def _inline(text: str | Text, console: Console) -> str:
    if isinstance(text, str):
        return escape(text)
    return _spans(Segment.apply_style(text.render(console), console.get_style(text.style)))


def _spans(segments: Iterable[Segment]) -> str:
    written = []
    for text, style, control in Segment.simplify(segments):
        if not control:
            rule = style.get_html_style(THEME) if style else ""
            written.append(f'<span style="{rule}">{escape(text)}</span>' if rule else escape(text))
    return "".join(written)
