"""The HTML by which Jupyter shows a value. Every piece of text is escaped."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

_CELL = 'style="text-align: left; white-space: pre-wrap"'


def _escaped(text: object) -> str:
    import html  # its table of entities would slow every import of the package

    return html.escape(str(text))


def title(text: str, ok: bool | None = None) -> str:
    """With `ok`, it stands beside a green or a red bar, which shows in light and dark themes alike."""
    bar = "" if ok is None else f"border-left: 4px solid {'#1a7f37' if ok else '#cf222e'}; padding-left: .5em"
    return f'<p style="{bar}"><b>{_escaped(text)}</b></p>'


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Nothing, if there are no rows."""

    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag} {_CELL}>{_escaped(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", cells) for cells in rows)
    head = f"<thead>{line('th', header)}</thead>" if header else ""
    return body and f'<table style="margin-left: 0">{head}<tbody>{body}</tbody></table>'


def folded(summary: str, text: str) -> str:
    lines = f'<pre style="word-break: normal">{_escaped(text)}</pre>'
    return f"<details><summary>{_escaped(summary)}</summary>{lines}</details>"
