"""`lesson check`: is a student's kernel right, is it safe, and which rung has it reached?"""

from __future__ import annotations

import dataclasses
import linecache
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fractalnb.cli.lesson.advice import advice
from fractalnb.cli.lesson.barriers import APART, wrong_numbers
from fractalnb.cli.lesson.causes import likely_cause
from fractalnb.cli.lesson.compiling import Compiled, compiled
from fractalnb.cli.lesson.idea import drawn
from fractalnb.cli.lesson.ladder import COUNT_NAMES, counts, figures, measurement_figures
from fractalnb.cli.lesson.occupancy import WARP
from fractalnb.cli.lesson.recording import survey
from fractalnb.cli.lesson.section import Section, Setting
from fractalnb.cli.lesson.student import Student
from fractalnb.cli.page import Code, Details, Grid, Heading, Part
from fractalnb.cli.rendering import verdict
from fractalnb.data.errors import Error
from fractalnb.emulator.report import Hazard, Place
from fractalnb.failures import UsageError
from fractalnb.ladder.kernels import COUNTED, Shape, plain_kernel
from fractalnb.ladder.rungs import RUNGS, STARTERS, Rung, find_rung
from fractalnb.ladder.trials import AWKWARD, Trial, spelled, try_shape

SHAPES: tuple[Shape, ...] = (*AWKWARD, (32, 128, 32), (5, 131, 67), (67, 3, 5))
_SMALL: Shape = (32, 64, 32)
_MOST_BLOCKS = 256  # of the run whose traffic is counted. The emulator's time goes by blocks.
_LARGEST_SIDE = 128  # of a tile, for the square product that looks for a transposed index

_HAZARD_NAMES = {
    "race": "a race",
    "barrier": "a barrier that some threads miss",
    "bounds": "an index out of bounds",
    "uninitialized": "a read of unwritten memory",
    "deadlock": "an endless loop or wait",
}
_ADVICE = {
    "race": "Two threads touch one word, one of them writes, and nothing makes either wait for the other. In shared "
    "memory, put cuda.syncthreads() after the tiles are loaded, and again before they are overwritten. In c, give "
    "each element to one thread.",
    "barrier": "Every thread of a block must reach the same cuda.syncthreads(). A thread that is outside c must not "
    "return early or skip the loop, since the others need its loads. Guard its loads and its store instead.",
    "bounds": "The grid overhangs the matrix, and the last tile overhangs k. Test each index against its own axis, and "
    "let a load that is outside give 0. A GPU reports nothing here: it reads or overwrites whatever lies there.",
    "uninitialized": "Shared and local arrays start with whatever the memory held. Zero a total before adding to it, "
    "store 0 in the part of a tile that is outside the matrix, and wait at a barrier for what other threads load.",
    "deadlock": "The kernel would never end. Look at the condition of the loop, and at what should change it.",
}


def wanted_rung(word: str | int | None) -> Rung | None:
    rung = None if word is None else find_rung(str(word))
    if rung and rung.dtype != "float32":
        raise UsageError(
            f"only the compiler's kernels reach rung {rung.number}. A kernel of yours can reach the others."
        )
    return rung


def _run(student: Student, shape: Shape) -> tuple[Trial, bool]:
    """Also says whether the kernel adds to what `c` holds, in which case `c` starts as zeros."""
    trial = try_shape(student, shape)
    if (missing := np.isnan(trial.found)).any() and trial.report.counters.global_stores:
        zeroed = try_shape(student, shape, 0)
        if np.nan_to_num(zeroed.found[missing]).any():
            return zeroed, True
    return trial, False


def _outcome(trial: Trial) -> str:
    found: list[str] = sorted({hazard.kind for hazard in trial.report.hazards})
    if trial.overwrote:
        found.append(f"it overwrites {trial.overwrote}")
    if trial.wrong.any():
        found.append(wrong_numbers(trial))
    return "; ".join(found) or "agrees with NumPy"


def _at(student: Student, file: str, line: int, message: str, other_line: int | None = None) -> list[Part]:
    lines = [f"{number:4} {linecache.getline(file, number).strip()}" for number in sorted({line, other_line or line})]
    name = student.name if Path(file) == student.file else Path(file).name
    return [f"{name}:{line}: {message}", Code("\n".join(lines))]


def matching_rung(trial: Trial, threads: int) -> Rung:
    """The highest rung whose technique shows in the traffic. `threads` is the number in the whole grid."""
    (m, k, n), counters = trial.shape, trial.report.counters
    reuse = 8 * m * k * n / max(counters.global_load_bytes, 1)
    if reuse < 2 or not counters.shared_loads:
        # A warp that reads 32 neighbours touches 4 sectors.
        sectors = counters.global_load_sectors + counters.global_store_sectors
        requests = (counters.global_loads + counters.global_stores) / WARP
        return find_rung("naive" if sectors > 4 * requests else "coalesced")
    if threads >= m * n and counters.shared_loads >= m * k * n:
        return find_rung("shared")
    if counters.global_load_bytes < 16 * counters.global_loads or counters.bank_conflicts:
        return find_rung("registers")
    # A single buffer takes two barriers a step. A double one takes one, and stores a step's tiles more than it loads.
    ahead = counters.shared_stores > counters.global_loads
    return find_rung("double-buffer" if ahead else "vectors")


def _traffic(student: Student, trial: Trial, passes: bool, wanted: Rung | None) -> tuple[Rung, list[Part]]:
    grid, block, _ = student.grid_and_block(trial.shape[0], trial.shape[2])
    rung = matching_rung(trial, math.prod(grid) * math.prod(block))
    kernel = plain_kernel(rung.schedule)
    rows = list(zip(COUNT_NAMES, counts(trial), counts(try_shape(kernel, trial.shape))))
    following = RUNGS[rung.number]
    step = f"starter {following.name}" if following.number <= STARTERS else following.name
    return rung, [
        Heading(f"Counts, from the emulator, for m x k x n = {spelled(trial.shape)}", 2),
        Grid(["", "yours", rung.name], rows, numbers=(1, 2)),
        f"Its traffic matches rung {rung.number}, {rung.name}. What holds that rung back: "
        + rung.limit.format(**figures(kernel)),
        *[f"Next: fractalnb lesson {step}"] * (passes and wanted in (None, rung)),
    ]


def _trials(student: Student) -> tuple[list[Trial], bool]:
    """The last is the one whose traffic is counted. Also says whether the kernel adds to what `c` holds."""
    # A guessed grid is square, and over any other result its idle blocks would add to the counts.
    counted = (COUNTED[0], COUNTED[1], COUNTED[0]) if student.guess else COUNTED
    blocks = math.prod(student.grid_and_block(counted[0], counted[2])[0])
    trials, adds = [], False
    for shape in (*SHAPES, counted if blocks <= _MOST_BLOCKS else _SMALL):
        trial, needs_zeros = _run(student, shape)
        trials.append(trial)
        adds |= needs_zeros
        if any(hazard.kind == "deadlock" for hazard in trial.report.hazards):
            break
    return trials, adds


def _hazards(trials: list[Trial]) -> dict[Hazard, Shape]:
    """The first of each kind at each line."""
    found: dict[tuple[str, str, int], tuple[Hazard, Shape]] = {}
    for trial in trials:
        for hazard in trial.report.hazards:
            found.setdefault((hazard.kind, hazard.file, hazard.line), (hazard, trial.shape))
    return dict(found.values())


def _hazard_parts(student: Student, trials: list[Trial]) -> Iterator[Part]:
    hazards = _hazards(trials)
    for kind in dict.fromkeys(hazard.kind for hazard in hazards):
        yield Heading(f"Hazard: {kind}", 2)
        for hazard, shape in hazards.items():
            if hazard.kind == kind:
                message = f"at {spelled(shape)}, {hazard.message}."
                yield from _at(student, hazard.file, hazard.line, message, hazard.other_line)
        yield _ADVICE[kind]
        if kind == "race" and not any(trial.wrong.any() for trial in trials):
            exposed = try_shape(student, _SMALL, fill=0, probe=APART)
            if exposed.wrong.any():
                yield (
                    "The numbers above are right only because the threads ran in lockstep. When one warp runs ahead "
                    f"of the others, at {spelled(_SMALL)}, there are {wrong_numbers(exposed)}."
                )


def _against(wanted: Rung, rung: Rung) -> str:
    side = "below" if rung.number < wanted.number else "beyond"
    return f"it is at rung {rung.number}, {rung.name}, which is {side} rung {wanted.number}, {wanted.name}"


def check_section(student: Student, setting: Setting, wanted: Rung | None = None) -> Section:
    """With `wanted`, a kernel passes only at that rung."""
    parts: list[Part] = [Heading(f"{student.kernel.__name__} in {student.name}"), *filter(None, [student.guess])]
    code = compiled(student, setting.target)
    try:
        trials, adds = _trials(student)
    except Error as error:
        if not code.refusal:
            raise
        trials, adds = [], False
        # Numba often names no line, but the emulator has stopped at it.
        if stop := re.match(rf"{re.escape(str(student.file))}:(\d+): (.*)", str(error)):
            code = Compiled(refusal=f"{code.refusal} The emulator says: {stop[2].rstrip('.')}.", line=int(stop[1]))
    problems = []  # the worst first
    if trials:
        rows: list[list[Part]] = [[spelled(trial.shape), verdict(trial.ok, _outcome(trial))] for trial in trials]
        parts.append(Grid(["m x k x n", "on the emulator"], rows))
    if adds:
        parts.append("It adds to c, so it is right only if c starts as zeros. Sum in a variable, and store once.")
    if code.refusal:
        parts += [Heading("It does not compile", 2), *_at(student, str(student.file), code.line, code.refusal)]
        problems.append(f"Numba will not compile line {code.line}")
    elif not code.ptx:
        parts.append("Whether Numba compiles it was not tried. That takes the cuda12 or cuda13 extra, but no GPU.")
    hazards = _hazards(trials)
    parts += _hazard_parts(student, trials)
    ends = bool(trials) and all(hazard.kind != "deadlock" for hazard in hazards)
    cause, hints = None, []
    if ends:
        recording = survey(student)
        cause = likely_cause(trials, min(recording.tile[0], _LARGEST_SIDE), lambda shape: _run(student, shape)[0])
        hints = advice(recording, Place(str(student.file), student.line), code.ptx)
        parts.append(Details("One block's walk along k", drawn(student)))
    if cause:
        parts += [Heading("A likely cause of the wrong numbers", 2), cause]
        problems.append(cause[0].lower() + cause.partition(". ")[0][1:].rstrip("."))
    problems += list(dict.fromkeys(f"{_HAZARD_NAMES[each.kind]} on line {each.line}" for each in hazards))[:2]
    if not problems and (failed := [trial for trial in trials if not trial.ok]):
        problems.append(f"at {spelled(failed[0].shape)}, {_outcome(failed[0])}")
    rung = measured = None
    if ends and not trials[-1].wrong.any():
        rung, traffic = _traffic(student, trials[-1], not problems, wanted)
        parts += [] if cause else traffic
    if hints:
        parts.append(Heading("What slows it down", 2))
        parts += [part for hint in hints for part in _at(student, hint.file, hint.line, hint.message)]
    if not problems and (watch := setting.stopwatch):
        measured = watch.measure_function(student.kernel, *student.grid_and_block(watch.size, watch.size))
        parts.append(f"Measurement, on this {watch.gpu}, at size {watch.size}: {measured}.")
        problems += ["it is wrong on the GPU"] * (not measured.ok)
    if wanted and rung and rung != wanted:
        problems.append(_against(wanted, rung))
    right = f"right, with no hazard, on {sum(trial.ok for trial in trials)} of {len(trials)} shapes"
    ending = "; ".join(problems) if problems else f"{right}, and at rung {rung.number}, {rung.name}" if rung else right
    parts.append(verdict(not problems, ending))
    slow = ", ".join(dict.fromkeys(hint.kind for hint in hints))
    found = {
        "shapes": [{"shape": trial.shape, "ok": trial.ok, "outcome": _outcome(trial)} for trial in trials],
        "hazards": [dataclasses.asdict(hazard) for hazard in hazards],
        "counts": dataclasses.asdict(trials[-1].report.counters) if trials else None,
        "rung": rung.number if rung else None,
        "name": rung.name if rung else None,
        "measurement": measurement_figures(measured),
        "compiles": False if code.refusal else True if code.ptx else None,
        "cause": cause,
        "advice": [dataclasses.asdict(hint) for hint in hints],
        "summary": "; ".join(problems) or "right" + " if c starts as zeros" * adds + f", but slow: {slow}" * bool(slow),
    }
    return Section(parts, found, not problems)
