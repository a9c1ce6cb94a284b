"""Rows with no peer, which are timed beside another of our rows. A program's own file may define one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fractalnb.data import tree
from fractalnb.data.fractal import FractalTensor
from fractalnb.failures import UsageError, blaming

from .case import Case, Numbers, Peer
from .row import Limit, Row, definitions, named_program
from .timing import our_call

_FORM = 'BENCHMARK = {"row": "my_cell", "beside": "lstm_512", "operations": 2e12, "settings": {"hidden": 512}}'


def variant_row(file: Path, find: Callable[[str], Sequence[Row | Limit]]) -> Row:
    namespace = definitions(str(file))
    match namespace:
        case {
            "inputs": _,
            "BENCHMARK": {"row": str(name), "beside": str(word), "operations": int() | float() as operations},
        } if operations > 0:
            pass
        case _:
            raise UsageError(f"{file.name} needs a function inputs(rng, ...), and a line such as\n    {_FORM}")
    if not isinstance(rows := namespace["BENCHMARK"].get("checked_rows", Case.checked_rows), int) or rows < 1:
        raise UsageError(f"{file.name}: checked_rows must be a positive integer, not {rows!r}")
    try:
        found = find(word)
    except UsageError as error:
        raise UsageError(f"{file.name}: beside: {error}") from None
    if len(found) != 1 or not isinstance(other := found[0], Row) or other.autograd:
        raise UsageError(f"{file.name}: beside must name one row that times a program, such as lstm_512, not {word!r}")
    prepare = partial(_case, str(file), int(operations), rows, other)
    return Row(name, other.shape, str(file), other.dtype, f"our {other.sample}", prepare)


def _case(file: str, operations: int, rows: int, other: Row, numbers: Numbers) -> Case:
    namespace = definitions(file)
    with blaming(Path(file)):
        made = namespace["inputs"](np.random.default_rng(0), **namespace["BENCHMARK"].get("settings", {}))
    _, arguments, constants = named_program(file)._sort_arguments((), made)
    leaves, structure = tree.flatten(tuple(arguments))
    placed = tree.unflatten(structure, [_placed(leaf, numbers) for leaf in leaves])
    return Case(placed, partial(_as_peer, other, numbers), operations, constants=constants, checked_rows=rows)


def beside(row: Row, other: Row, time_limit: float) -> Row:
    """`row`, with another of our rows in place of a peer."""
    prepare = partial(_case_beside, row.prepare, other)
    return replace(
        row, peer=f"our {other.name}", prepare=prepare, time_limit=time_limit, memory_limit=None, allowed_bytes=0
    )


def _case_beside(prepare: Callable[[Numbers], Case], other: Row, numbers: Numbers) -> Case:
    return replace(prepare(numbers), peer=partial(_as_peer, other, numbers))


def _as_peer(row: Row, numbers: Numbers) -> Peer:
    theirs = row.timed("cuda" if numbers.device == "cuda" else "interp"), row.prepare(numbers)
    return Peer(our_call(*theirs), ours=theirs)


def _placed(value: Any, numbers: Numbers) -> Any:
    if isinstance(value, FractalTensor):
        return FractalTensor._trusted(numbers.place(np.asarray(value.values)), value.offsets)
    return numbers.place(value) if isinstance(value, np.ndarray) else value
