"""Starting the message of an error with the user's line."""

from __future__ import annotations

import os
import re
import sys
import traceback

from fractalnb.data.errors import Error

_PLACE = re.compile(r"[^\n:]+:\d+: ")
_LIBRARIES = ("fractalnb", "torch", "numpy", *sys.stdlib_module_names)


def file_name(path: str | os.PathLike[str]) -> str:
    """What messages call a file. That of a notebook's cell is only a number, which its user has never seen."""
    folder, name = os.path.split(path)
    return "cell" if name.removesuffix(".py").isdecimal() and "ipykernel" in os.path.basename(folder) else name


def has_place(error: Error) -> bool:
    return bool(_PLACE.match(str(error)))


def placed(error: Error, place: object) -> Error:
    """`error`, at `place` unless it has one or that is None."""
    if place and not has_place(error):
        error.args = (f"{place}: {error}",)
    return error


def at_users_line(error: Error) -> Error:
    """`error`, at the innermost line of the user's that led to it. A command of ours has none."""
    inwards = list(traceback.walk_tb(error.__traceback__))
    for frame, line in [*reversed(inwards), *traceback.walk_stack(sys._getframe())]:
        module = frame.f_globals.get("__name__") or ""
        if module.startswith("fractalnb.cli"):
            break
        if module.partition(".")[0] not in _LIBRARIES and module:
            return placed(error, f"{file_name(frame.f_code.co_filename)}:{line}")
    return error
