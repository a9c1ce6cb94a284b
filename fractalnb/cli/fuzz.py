"""`fractalnb fuzz`: try generated programs, or one program on generated inputs, and shrink what fails."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fractalnb.check.fuzz import coverage
from fractalnb.check.fuzz.campaign import Campaign, Outcome, Trials
from fractalnb.check.fuzz.case import Subject
from fractalnb.check.fuzz.generated import Differentiated, Generated
from fractalnb.check.fuzz.generator import NAME
from fractalnb.check.fuzz.respelled import PLANS, Respelled
from fractalnb.check.report import LEVELS, Verdict
from fractalnb.cli.fuzz_program import UserProgram
from fractalnb.cli.rendering import counted, print_pairs, printable, verdict
from fractalnb.cli.run import STATUSES
from fractalnb.failures import UsageError
from fractalnb.runtime.devices import cuda_device, has_gpu

_USUAL_COUNT = 100
_SHRUNK_OF_A_KIND = 2
_SECONDS_BETWEEN_LINES = 10  # of progress, where it cannot be rewritten in place


@dataclass
class _Tally:
    tried: int = 0
    refused: int = 0
    inconclusive: int = 0
    features: Counter[str] = field(default_factory=Counter)
    failures: list[dict[str, Any]] = field(default_factory=list)

    @property
    def agreed(self) -> int:
        return self.tried - self.inconclusive - len(self.failures)

    @property
    def verdict(self) -> Verdict:
        if self.failures:
            return "disagrees"
        return "inconclusive" if self.inconclusive and not self.agreed else "agrees"


def main(options: argparse.Namespace) -> int:
    trials, tally = Trials(_subject(options), _backends(options), options.target), _Tally()
    count = _USUAL_COUNT if options.count is None and options.seconds is None else options.count
    started = shown = time.monotonic()

    def goes_on(seed: int) -> bool:
        in_time = options.seconds is None or time.monotonic() - started < options.seconds
        return in_time and seed - options.seed != count and (options.keep_going or not tally.failures)

    with _scratch_cache(), Campaign(trials, options.jobs, options.timeout) as campaign:
        for outcome in campaign.outcomes(itertools.takewhile(goes_on, itertools.count(options.seed))):
            tally.tried += 1
            tally.refused += outcome.refused
            tally.inconclusive += outcome.inconclusive
            if outcome.finding:
                tally.failures.append(_record(campaign, trials, outcome, tally, options))
            elif not outcome.inconclusive:
                tally.features.update(outcome.features)
            if sys.stderr.isatty() or time.monotonic() - shown > _SECONDS_BETWEEN_LINES:
                shown, total = time.monotonic(), f" of {count:,}" if count else ""
                _progress(f"{tally.tried:,}{total} tried, {len(tally.failures)} failed, {shown - started:.0f} s")
    if sys.stderr.isatty():
        _progress("")
    _report(options, trials, tally)
    return STATUSES[tally.verdict]


def _subject(options: argparse.Namespace) -> Subject:
    if not (options.jobs and options.timeout) or 0 in (options.count, options.seconds):
        raise UsageError("--count, --seconds, --jobs and --timeout must be at least 1")
    folder = Path(options.output).absolute()
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(f"--output {options.output}: {nearest} is not a folder that can be written")
    if options.program is not None:
        if options.gradients:
            raise UsageError(
                "--gradients is for generated programs. To fuzz your own gradient, name a program made by ft.grad."
            )
        if options.spellings:
            raise UsageError("--spellings is for generated programs. To compare two of your own, use program.explain.")
        return UserProgram(options)
    if options.set or options.input:
        raise UsageError("--set and --input need a PROGRAM")
    plain = Differentiated() if options.gradients else Generated()
    return Respelled(plain) if options.spellings else plain


def _backends(options: argparse.Namespace) -> list[str]:
    chosen = options.backend or ["cpu", "cuda" if has_gpu() else "emulator"]
    if "cuda" in chosen:
        cuda_device()  # having none is bad usage, and no finding
    return [PLANS] * options.spellings + ["interp"] * options.gradients + [name for name in LEVELS if name in chosen]


@contextlib.contextmanager
def _scratch_cache() -> Iterator[None]:
    """Kernels that will never run again must not push the user's own out of the cache."""
    before = os.environ.get("FRACTALNB_CACHE")
    with tempfile.TemporaryDirectory(prefix="fractalnb-fuzz-") as os.environ["FRACTALNB_CACHE"]:
        try:
            yield
        finally:
            del os.environ["FRACTALNB_CACHE"]
            os.environ.update({"FRACTALNB_CACHE": before} if before is not None else {})


def _progress(text: str, keep: bool = False) -> None:
    """In a terminal the cursor goes back, so that whatever comes next takes the line's place."""
    line = f"\r\x1b[K{text}" + ("\n" if keep else "\r") if sys.stderr.isatty() else f"{text}\n"
    print(line, end="", file=sys.stderr, flush=True)


def _record(
    campaign: Campaign, trials: Trials, outcome: Outcome, tally: _Tally, options: argparse.Namespace
) -> dict[str, Any]:
    """Save the failure at once, and again when it is shrunk, so that an interruption loses nothing."""
    assert outcome.finding is not None
    case, finding = trials.case(outcome.seed), outcome.finding
    path = Path(options.output) / f"seed_{outcome.seed}.py"
    path.parent.mkdir(parents=True, exist_ok=True)
    trials.subject.save(case, path, finding.backend)
    _progress(printable(f"seed {outcome.seed} fails on {finding.backend} ({finding.kind}): {path}"), keep=True)
    if sum(failure["kind"] == finding.kind for failure in tally.failures) < _SHRUNK_OF_A_KIND and options.shrink:
        _progress(f"shrinking it, for up to {options.shrink} s")
        case, finding = campaign.shrink(case, finding, options.shrink)
        trials.subject.save(case, path, finding.backend)
    return {"seed": outcome.seed, **vars(finding), "file": str(path)}


def _report(options: argparse.Namespace, trials: Trials, tally: _Tally) -> None:
    expected = set() if options.program or options.spellings else coverage.language() | {coverage.DEEP}
    if expected and list(trials.backends) != ["cpu"]:
        expected |= coverage.compiler()
    groups: dict[str, dict[str, int]] = defaultdict(dict)
    for feature in sorted(expected | tally.features.keys()):
        group, _, name = feature.partition(": ")
        groups[group][name] = tally.features[feature]
    if options.json:
        found = {"ok": tally.verdict == "agrees", "backends": trials.backends, "first_seed": options.seed}
        print(json.dumps(found | vars(tally) | {"features": groups}))
        return
    seeds = f"{options.seed} to {options.seed + tally.tried - 1}, on {' and '.join(trials.backends)}"
    lines: list[tuple[str, Any]] = [("seeds", seeds), *((group, _reach(counts)) for group, counts in groups.items())]
    for failure in tally.failures:
        command = f"fractalnb run {failure['file']} --backend {failure['backend']}"
        if failure["backend"] == PLANS:
            command = "\n".join(f"fractalnb show {failure['file']}:{name}" for name in ("original", NAME))
        lines.append((f"seed {failure['seed']}", f"{failure['message']}\n{command}"))
    summary = f"{tally.agreed:,} of {counted(tally.tried, 'trial')} agreed with the reference"
    if tally.refused:
        summary += f", {tally.refused:,} of them by raising its DataError"
    if tally.inconclusive:
        summary += f"; {tally.inconclusive:,} inconclusive"
    print_pairs([*lines, ("check", verdict(tally.verdict == "agrees", summary, tally.verdict == "inconclusive"))])


def _reach(counts: dict[str, int]) -> str:
    if len(counts) < 5:
        return ", ".join(f"{name} ({count:,})" for name, count in counts.items())
    rarest = ", ".join(f"{name} ({counts[name]:,})" for name in sorted(counts, key=counts.__getitem__)[:3])
    return f"{sum(map(bool, counts.values()))} of {len(counts)} reached; least often {rarest}"
