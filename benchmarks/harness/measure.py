"""Building, timing and checking one row. Only the timing has the GPU to itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fractalnb.check import nests
from fractalnb.check.report import Report
from fractalnb.check.verify import execute_poisoned, verify
from fractalnb.data import tree
from fractalnb.data.errors import DeviceError, Error
from fractalnb.data.fractal import FractalTensor
from fractalnb.failures import describe_failure
from fractalnb.jobs import workers
from fractalnb.lang.signature import describe
from fractalnb.runtime.call import Call, Execution
from fractalnb.runtime.program import Program

from . import timing
from .case import Case, Exact, Peer
from .machine import Machine, Work
from .row import LIMITED, Limit, Row

Entry = dict[str, Any]

_PEER_SLACK = 16  # how many of the check's tolerances we may be from the peer, which has its own error


@dataclass
class Evidence:
    """A call and its results on the host, to be judged once the GPU has been given back."""

    program: Program
    call: Call
    results: list[Any]
    distances: list[float]  # of the results from those of each form of the peer
    checked_rows: int | str = "all"  # of the timed call, that `call` has
    exact: Exact | None = None
    sample: int = Case.checked_rows  # how many rows of `call` to check


class _Form(NamedTuple):
    """One form of the peer, ready to be timed."""

    peer: Peer
    replay: Work
    peak_bytes: int | None


def measure(row: Row | Limit, machine: Machine) -> Entry:
    """The row's entry. A step that fails keeps what the earlier ones measured."""
    entry, evidence = row.blank_entry(), None
    try:
        try:
            if isinstance(row, Limit):
                _read(entry, row, machine)
            else:
                evidence = race(entry, row, machine)
        except Error as error:
            entry |= {"ok": False, "failure": describe_failure(error)}
        with workers.sharing():
            machine.release()  # which fails if the GPU has met a fault
        return judge(entry, evidence) if evidence else entry
    except Exception as error:
        workers.retire()
        return entry | {"ok": False, "failure": entry.get("failure") or describe_failure(error)}


def race(entry: Entry, row: Row, machine: Machine) -> Evidence:
    with workers.sharing():
        machine.release()
        program, case = row.program(machine.backend), row.case(machine.device)
        peers = case.peers()
        for peer in peers:
            peer.call()  # which loads its kernels
        ours = row.timed(machine.backend) if row.autograd else program
        call = program._bind(*case.arguments, **case.constants)
        # Poisoned memory is never reused within a call, so the peak is that of an ordinary one.
        entry["peak_bytes"] = machine.our_peak(timing.our_call(ours, case))[1]
        if row.autograd:
            results = describe(["result"], [machine.poisoned(timing.our_call(ours, case))])[0]
        else:
            execution = execute_poisoned(program, call)
            results = execution.results
            entry |= {"launches": execution.launches, "instructions": list(execution.instructions)}
        entry |= {"operations": case.operations, "bytes": byte_count([call.values, results]), "steps": case.steps}
        on_host = replace(call, values=_on_host(call.values))
        evidence = Evidence(program, on_host, _on_host(results), [], exact=case.exact, sample=case.checked_rows)
        evidence = _one_row(evidence, case) if case.by_row else evidence
        forms = [_ready(peer, results, evidence, machine) for peer in peers]
        if case.by_row and not evidence.distances and distance(results, results, machine) == math.inf:
            raise DeviceError("the result has numbers that are not finite, or were never written")
        machine.synchronize()
    with workers.alone():
        _time_both(entry, ours, case, forms, results, machine)
    entry["ratio"] = rounded(entry["peer_ms"] / entry["ours_ms"])
    return evidence


def _one_row(evidence: Evidence, case: Case) -> Evidence:
    """The case's part of the arguments and results with rows. The others are left to the comparison with the peer."""
    assert case.by_row
    (arguments, results), part, structure = case.by_row, case.part, tree.flatten(case.arguments)[1]

    def chosen(*values: Any) -> list[Any]:
        found = tree.flatten(evidence.program(*tree.unflatten(structure, values), **case.constants))[0]
        return [found[number] for number in results]

    program = Program(chosen)._placed_like(evidence.program)
    call = program._bind(*(part(value) if n in arguments else value for n, value in enumerate(evidence.call.values)))
    return Evidence(program, call, [part(evidence.results[number]) for number in results], [], checked_rows=1)


def judge(entry: Entry, evidence: Evidence) -> Entry:
    """The reference sees a few rows. The peer is less exact, but sees them all, and shows that it did the same work."""
    report = _report(evidence)
    entry = entry | {
        "error": rounded(report.error),
        "checked_rows": len(report.rows) if report.rows else evidence.checked_rows,
    }
    furthest = max(evidence.distances, default=0)
    if evidence.distances:
        entry["peer_error"] = rounded(furthest)
    if not report.ok:
        entry["failure"] = str(report)
    elif furthest > _PEER_SLACK * report.tolerance:
        entry["failure"] = f"the result differs from the peer's by {furthest:.2g} in norm"
    elif excess := _excess(entry):
        entry["excess"] = excess
    return entry | {"ok": "failure" not in entry and "excess" not in entry}


def _report(evidence: Evidence) -> Report:
    if evidence.exact is None:
        return verify(evidence.program, evidence.call, Execution(evidence.results), evidence.sample)
    ours = {"found": evidence.results} if evidence.exact.follows else {}
    pairs = zip(evidence.results, evidence.exact.results(*evidence.call.values, **ours), strict=True)
    error = float(np.max([np.abs(_array(found) - exact).max() / np.abs(exact).max() for found, exact in pairs]))
    tolerance = evidence.exact.tolerance
    problems = () if error <= tolerance else (f"the result differs from that in float64 by {error:.2g}",)
    return Report(evidence.program.backend, error=error, tolerance=tolerance, problems=problems)


def _excess(entry: Entry) -> str:
    """Which of its limits a row has passed. Its result is right all the same, so its figures stand."""
    return "; ".join(
        f"it takes {entry[ours] / entry[theirs]:.3g} times {what}, over its limit of {limit:g}"
        for name, (ours, theirs, what) in LIMITED.items()
        if (limit := entry.get(f"{name}_limit"))
        and entry[ours] > max(limit * entry[theirs], entry.get("allowed_bytes", 0) * (name == "memory"))
    )


def _ready(peer: Peer, results: Sequence[Any], evidence: Evidence, machine: Machine) -> _Form:
    """Compare the peer with us, and capture it."""
    if peer.ours:
        return _Form(peer, peer.call, None)
    theirs, peak = machine.peer_peak(peer)
    if peer.comparable:
        evidence.distances.append(distance(results, peer.leaves(theirs), machine))
    captures = peer.capturable and peer.jax_bytes is None
    return _Form(peer, machine.capture(peer.call) if captures else peer.call, peak)


def _time_both(
    entry: Entry, ours: Callable[..., Any], case: Case, forms: Sequence[_Form], checked: Sequence[Any], machine: Machine
) -> None:
    theirs = [timing.peer_stopwatch(form.peer, form.replay, machine) for form in forms]
    own, replay = timing.our_stopwatches(ours, case, machine), None
    if machine.has_graphs and min(each.estimate for each in (own[-1], *theirs)) < timing.GRAPH_BELOW:
        in_graph, replay = timing.graph_stopwatch(timing.our_call(ours, case), machine)
        own, entry["graph"] = [own[0], in_graph], True
    times = timing.in_turns([*theirs, *own[::-1]], machine.turns)  # the two that make the ratio are neighbours
    for number, form in enumerate(forms):
        if not form.peer.capturable:
            times[number] = min(times[number], machine.kernel_milliseconds(form.replay) or math.inf)
    best = min(range(len(forms)), key=times.__getitem__)
    entry |= {"peer_ms": rounded(times[best]), "peer_peak_bytes": forms[best].peak_bytes}
    entry |= {"peer_form": forms[best].peer.form} if forms[best].peer.form else {}
    if replay:
        for result in tree.flatten(replay())[0]:
            machine.tensor(_array(result)).fill_(1)
        if distance(checked, replay(), machine):
            raise DeviceError("replayed as a graph, the call gives another result")
    entry |= {"single_ms": rounded(times[-1]), "ours_ms": rounded(times[len(forms)])}


def _read(entry: Entry, row: Limit, machine: Machine) -> None:
    found = row.read(machine)
    entry |= {name: rounded(value) if isinstance(value, float) else value for name, value in found.items()}
    limit = found.get("limit", row.limit)
    entry["ok"] = "failure" not in entry and (limit is None or found["value"] <= limit)


def distance(actual: Any, expected: Any, machine: Machine) -> float:
    """Relative, in norm, over all the numbers of two trees. It is worked out where they lie."""
    import torch

    left, right = (
        torch.cat([machine.tensor(_array(value)).float() for value in tree.flatten(side)[0]])
        for side in (actual, expected)
    )
    found = float((left - right).norm() / right.norm()) if left.shape == right.shape else math.inf
    return math.inf if math.isnan(found) else found


def floor(milliseconds: dict[str, float]) -> Entry:
    """The largest of these lower bounds on a call's time, and its name."""
    name = max(milliseconds, key=milliseconds.__getitem__)
    return {"floor_ms": rounded(milliseconds[name]), "floor": name}


def byte_count(values: Any) -> int:
    return sum(_array(value).nbytes for value in tree.flatten(values)[0])


def rounded(x: float) -> float | None:
    return float(f"{x:.4g}") if math.isfinite(x) else None


def _array(value: Any) -> Any:
    return value.values if isinstance(value, FractalTensor) else value


def _on_host(values: Sequence[Any]) -> list[Any]:
    return [nests.on_host(value) for value in values]
