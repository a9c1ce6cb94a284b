"""The ladder as a student reads it: a section for each rung, and all of them side by side."""

from __future__ import annotations

import dataclasses
import difflib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fractalnb.cli.lesson import pictures
from fractalnb.cli.lesson.idea import drawn
from fractalnb.cli.lesson.recorded import Recorded, recorded
from fractalnb.cli.lesson.section import Section, Setting
from fractalnb.cli.page import Code, Grid, Heading, Part
from fractalnb.cli.rendering import verdict
from fractalnb.cli.roofline import Kind, Point, machine_for, roofline
from fractalnb.ladder.kernels import COUNTED, Plain, Planned, kernel_of
from fractalnb.ladder.rungs import RUNGS, TIMED_SIZE, Rung
from fractalnb.ladder.timing import Measurement
from fractalnb.ladder.trials import AWKWARD, Trial, counted_trial, spelled, try_shape

_COUNTS: dict[str, Callable[[Any], int]] = {
    "global loads": lambda counters: counters.global_loads,
    "load sectors": lambda counters: counters.global_load_sectors,
    "shared accesses": lambda counters: counters.shared_loads + counters.shared_stores,
    "bank conflicts": lambda counters: counters.bank_conflicts,
    "barriers": lambda counters: counters.barriers,
}
COUNT_NAMES = (*_COUNTS, "operations a byte")
COUNTED_WORDS = f"Counts, from the emulator, for m x k x n = {spelled(COUNTED)}"


def counts(trial: Trial) -> list[str]:
    return [*(f"{count(trial.report.counters):,}" for count in _COUNTS.values()), f"{trial.intensity:.3g}"]


def introduction(setting: Setting) -> Section:
    timed = "Times were recorded on another machine, and are marked as such."
    if watch := setting.stopwatch:
        timed = f"Times are measurements on this {watch.gpu}, with m = k = n = {watch.size}."
    return Section(
        [
            Heading("One program, seven schedules"),
            Code("@ft.program\ndef matmul(rows, b):\n    return ft.map(lambda row: row @ b, rows)"),
            "This is c = a @ b, where a is m x k and b is k x n. It takes 2mkn operations however it is done. The "
            "seven kernels below are the rungs of a ladder, from the simplest to the fastest. The compiler makes them "
            "all from this program, under a schedule, which is a set of choices that affect only speed. Each rung "
            f"changes one choice, and so how the numbers reach the arithmetic. {timed}",
            "Measure the naive kernel first, so that you have something to beat. This saves it, and runs it:",
            Code("fractalnb lesson naive --save naive.py\npython naive.py", "bash"),
        ]
    )


def figures(kernel: Plain | Planned) -> dict[str, int]:
    tiling = kernel.tiling
    found = {"rows": tiling.rows, "columns": tiling.width, "depth": tiling.depth}
    if isinstance(kernel, Plain):
        layout = kernel.layout
        rows, columns = tiling.rows // layout.down, tiling.width // layout.across
        found |= {"threads": layout.threads, "own_rows": rows, "own_columns": columns, "own": rows * columns}
    return found


def _time(rung: Rung, setting: Setting) -> Measurement | None:
    watch = setting.stopwatch
    return watch.measure(kernel_of(rung, setting.target)) if watch else recorded(rung, setting.target)


def _kernel_text(source: str) -> str:
    """From the kernel's own `def` on, without its imports and helpers."""
    return source[max(source.find("@cuda.jit\ndef"), 0) :].strip()


def _difference(before: Rung, rung: Rung, target: str) -> Code:
    old, new = (_kernel_text(kernel_of(each, target).source).splitlines() for each in (before, rung))
    lines = list(difflib.unified_diff(old, new, before.name, rung.name, n=1, lineterm=""))
    return Code("\n".join("..." if line.startswith("@@") else line for line in lines[3:]), "diff")


def _code(rung: Rung, kernel: Plain | Planned, setting: Setting) -> list[Part]:
    if isinstance(kernel, Planned):
        target = kernel.kernel.target
        other = f"The compiler uses no tensor cores on {setting.target}, so this is its kernel for {target}."
        changed = (
            f"The difference from rung {rung.number - 1}: {kernel.tiling.instruction} takes the place of the three "
            "inner loops, and asynchronous copies that of load4 and copy4. Hardly a line is the same."
        )
        return [*[other] * (target != setting.target), Code(kernel.source), changed]
    if rung.number == 1:
        return [Code(kernel.source)]
    before = RUNGS[rung.number - 2]
    return [
        Code(kernel.source if rung.name != "double-buffer" else _kernel_text(kernel.source)),
        Heading(f"The difference from rung {before.number}", 2),
        _difference(before, rung, setting.target),
    ]


def _pictures(rung: Rung, kernel: Plain | Planned) -> list[Part]:
    """Each rung gets the picture of what it changes."""
    if isinstance(kernel, Planned):
        return [Heading("Who loads what", 2), pictures.copy_path(kernel)]
    walk = lambda: [Heading("One block's walk along k", 2), *drawn(kernel)]
    if kernel.layout.buffers > 1:
        return [Heading("What overlaps", 2), pictures.timeline(), *walk()]
    if rung.name == "shared":
        return walk()
    return [Heading("Who loads what", 2), pictures.who_loads(kernel)]


@functools.cache
def _trials(kernel: Plain | Planned) -> list[Trial]:
    return [counted_trial(kernel), *(try_shape(kernel, shape) for shape in AWKWARD)]


def rung_figures(rung: Rung, setting: Setting) -> Section:
    """A rung's checks and figures, with nothing to read unless it fails."""
    trials, time = _trials(kernel_of(rung, setting.target)), _time(rung, setting)
    ok = all(trial.ok for trial in trials) and (time is None or time.ok)
    found = {
        "rung": rung.number,
        "name": rung.name,
        "dtype": rung.dtype,
        "schedule": repr(rung.schedule),
        "ok": ok,
        "shape": COUNTED,
        "counts": dataclasses.asdict(trials[0].report.counters) | {"operations_per_byte": trials[0].intensity},
        "measurement": measurement_figures(time if setting.stopwatch else None),
        "recorded": measurement_figures(recorded(rung, setting.target)),
    }
    return Section([] if ok else [verdict(False, f"rung {rung.number} is wrong or hazardous")], {"rungs": [found]}, ok)


def rung_section(rung: Rung, setting: Setting) -> Section:
    kernel = kernel_of(rung, setting.target)
    failed = [trial for trial in _trials(kernel) if not trial.ok]
    shapes = ", ".join(spelled(trial.shape) for trial in failed)
    right = f"agrees with NumPy, with no hazard, at {len(_trials(kernel))} shapes"
    checked = f"wrong or hazardous at {shapes}" if failed else right
    compared = RUNGS[max(rung.number - 2, 0) : rung.number]
    columns = [counts(counted_trial(kernel_of(each, setting.target))) for each in compared]
    parts = [
        Heading(str(rung)),
        rung.idea.format(**figures(kernel)),
        Code(f"matmul.on('cuda', schedule=ft.{rung.schedule!r})  # {rung.dtype}"),
        Heading("The kernel", 2),
        *_code(rung, kernel, setting),
        *_pictures(rung, kernel),
        Heading(COUNTED_WORDS, 2),
        Grid(["", *(each.name for each in compared)], list(zip(COUNT_NAMES, *columns)), numbers=(1, 2)),
        verdict(not failed, checked),
    ]
    if isinstance(time := _time(rung, setting), Recorded):
        parts.append(f"Recorded on one {time.gpu}, and not measured here, at size {time.size}: {time}.")
    elif time:
        parts.append(f"Measurement, at size {time.size}: {time}.")
    parts.append(rung.limit.format(**figures(kernel)))
    return dataclasses.replace(rung_figures(rung, setting), parts=parts)


def measurement_figures(measured: Measurement | None) -> dict[str, Any] | None:
    return dataclasses.asdict(measured) | {"share": measured.share} if measured else None


def _intensity(rung: Rung, setting: Setting, size: int) -> tuple[float, Kind]:
    """A plain kernel has the same at every size. The compiler's own gets larger tiles as the product grows."""
    kernel = kernel_of(rung, setting.target)
    if isinstance(kernel, Plain):
        return counted_trial(kernel).intensity, "count"
    tiling = kernel.tiling_at(size)
    rows, columns = tiling.task_rows, tiling.width
    return 2 * rows * columns / ((rows + columns) * np.dtype(rung.dtype).itemsize), "estimate"


def _times_table(times: dict[Rung, Measurement | None], setting: Setting) -> list[Part]:
    rows = [
        [rung.name, rung.dtype, f"{time.milliseconds:.4g}", f"{time.rate / 1e12:.3g}", _share(time)]
        for rung, time in times.items()
        if time
    ]
    table = Grid(["rung", "numbers", "ms", "TFLOP/s", "share of cuBLAS"], rows, numbers=(2, 3, 4))
    if watch := setting.stopwatch:
        return [Heading(f"Measurements, on this {watch.gpu}, at size {watch.size}", 2), table]
    missing = ", ".join(rung.name for rung, time in times.items() if not time)
    words = "These were not measured here. They come with the package, from a run of its benchmark. With a GPU, "
    words += "the lesson times every rung itself." + f" No time is recorded for {missing}." * bool(missing)
    return [Heading(f"Recorded times, from one {_gpu(times, setting)}, at size {TIMED_SIZE}", 2), table, words]


def _gpu(times: dict[Rung, Measurement | None], setting: Setting) -> str:
    if setting.stopwatch:
        return setting.stopwatch.gpu
    return " or ".join(dict.fromkeys(time.gpu for time in times.values() if isinstance(time, Recorded)))


def summary(setting: Setting) -> Section:
    trials = {rung: counted_trial(kernel_of(rung, setting.target)) for rung in RUNGS}
    times = {rung: _time(rung, setting) for rung in RUNGS}
    size = setting.stopwatch.size if setting.stopwatch else TIMED_SIZE
    points = [
        Point(rung.name, *_intensity(rung, setting, size), rate, rung.dtype != "float32", source)
        for rung, time in times.items()
        for rate, source in [(time.rate if time else None, "recorded" if isinstance(time, Recorded) else "measurement")]
    ]
    rows = [[rung.name, *counts(trial)] for rung, trial in trials.items()]
    parts: list[Part] = [
        Heading("The ladder at a glance"),
        Heading(COUNTED_WORDS, 2),
        Grid(["rung", *(name.replace(" ", "\n", 1) for name in COUNT_NAMES)], rows, numbers=range(1, 7)),
        "A load or an access counts once for each thread, whether it moves a number or a vector. A barrier counts once "
        "for each block. Global memory is read in sectors of 32 bytes, and the last column divides the arithmetic by "
        "those bytes. The tensor-core kernel has small tiles for so small a product. At size "
        f"{size} it makes about {points[-1].intensity:.0f} operations a byte.",
        *(_times_table(times, setting) if any(times.values()) else []),
        roofline(points, machine_for(setting.target, _gpu(times, setting))),
        "To read one rung, with its kernel and its pictures: fractalnb lesson shared",
    ]
    return Section(parts)


def _share(time: Measurement) -> str:
    return "WRONG" if not time.ok else f"{time.share:.1%}" if time.share else "needs PyTorch"
