"""`lesson check` for a class: many submissions, and one table."""

from __future__ import annotations

import contextlib
import io
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import track
from rich.text import Text

from fractalnb.cli.lesson.checking import check_section
from fractalnb.cli.lesson.section import Section, Setting
from fractalnb.cli.lesson.student import load_student
from fractalnb.cli.page import Details, Grid, Heading, Part
from fractalnb.cli.rendering import counted, verdict
from fractalnb.failures import UsageError
from fractalnb.jobs.compiling import cores
from fractalnb.jobs.workers import Failure, Workers
from fractalnb.ladder.rungs import Rung

SECONDS = 120  # for one submission


@dataclass(frozen=True)
class _Check:
    """Runs in another process, so a file that hangs or crashes costs only its own row."""

    place: str
    target: str
    wanted: Rung | None

    def __call__(self) -> Section:
        path, folder = list(sys.path), Path(self.place).absolute().parent
        known = set(sys.modules)
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                return check_section(load_student(self.place), Setting(self.target, None), self.wanted)
        finally:
            # The next student may have a helper module of the same name.
            sys.path[:] = path
            for name in sys.modules.keys() - known:
                file = Path(getattr(sys.modules[name], "__file__", None) or os.sep)
                if file.is_relative_to(folder) and not file.is_relative_to(sys.prefix):
                    del sys.modules[name]


def _submissions(places: Sequence[str]) -> dict[str, str]:
    """Each file, and its name in the table."""
    found = {}
    for place in places:
        if not (folder := Path(place)).is_dir():
            found[place] = place
            continue
        files = []
        for parent, folders, names in os.walk(folder):
            # An archive from a Mac brings the second, and a student's virtual environment the third.
            folders[:] = [
                name
                for name in folders
                if not (name.startswith(".") or name == "__MACOSX" or Path(parent, name, "pyvenv.cfg").exists())
            ]
            files += [Path(parent, name) for name in names if name.lower().endswith(".py") and name[0] != "."]
        if not files:
            raise UsageError(f"there is no Python file in {place}")
        found |= {str(file): str(file.relative_to(folder) if len(places) == 1 else file) for file in sorted(files)}
    return found


def folder_section(places: Sequence[str], setting: Setting, wanted: Rung | None) -> Section:
    names, errors = _submissions(places), Console(stderr=True)
    with Workers(min(cores(), len(names)), SECONDS) as pool:
        outcomes = pool.run(_Check(each, setting.target, wanted) for each in names)
        shown = track(outcomes, "Checking", len(names), console=errors, transient=True, disable=not errors.is_terminal)
        done = {task.place: found for task, found in shown}
    rows: list[list[str | Text]] = []
    reports: list[Part] = []
    entries = []
    for place, name in names.items():
        if isinstance(section := done[place], Failure):
            message = section.message.replace(f"{Path(place).absolute().parent}{os.sep}", "")
            first = re.sub(r"^\w+Error: ", "", message.splitlines()[0])
            section = Section([message], {"rung": None, "summary": first}, ok=False)
        rows.append([name, verdict(section.ok, ""), str(section.figures["rung"] or ""), section.figures["summary"]])
        reports.append(Details(name, section.parts))
        entries.append({"file": place, "ok": section.ok} | section.figures)
    passed = sum(entry["ok"] for entry in entries)
    parts: list[Part] = [
        Heading(counted(len(names), "submission") + (f" for rung {wanted.number}, {wanted.name}" if wanted else "")),
        Grid(["file", "verdict", "rung", "what was found"], rows, numbers=[2]),
        *reports,
        f"{passed} of {len(names)} passed. The page of --html has the whole report on each file.",
    ]
    return Section(parts, {"submissions": entries}, passed == len(names))
