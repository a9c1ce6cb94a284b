"""Fuzzing a user's program: each seed stands for other lengths, values and schedules."""

from __future__ import annotations

import argparse
import functools
import inspect
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fractalnb.check import nests
from fractalnb.check.fuzz.case import Case
from fractalnb.check.fuzz.settings import random_setting
from fractalnb.check.fuzz.variations import is_number, shorter, vary
from fractalnb.cli import loading
from fractalnb.data import files, tree
from fractalnb.data.replacing import replacing
from fractalnb.runtime.call import Call
from fractalnb.runtime.program import Program

_FILE = """from pathlib import Path

import fractalnb as ft
from fractalnb.testing import replay

program, arguments = replay({program!r}, Path(__file__).with_suffix(".npz"), set={set!r}, input={input!r}, seed={seed})
{setting}


def inputs(rng):
    return arguments
"""


class UserProgram:
    """A case's content is a value for each parameter of the traced function. Each process loads the file itself."""

    def __init__(self, options: argparse.Namespace) -> None:
        place = options.program
        if os.path.isfile(place) or os.path.isfile(place.rpartition(":")[0]):
            place = os.path.abspath(place)
        sources = [
            f"{name}={os.path.abspath(file)}" for name, _, file in (item.partition("=") for item in options.input)
        ]
        self._origin = {"program": place, "set": options.set, "input": sources, "seed": options.seed}
        self._loaded = _on_host(*loading.load(options))

    def __getstate__(self) -> dict[str, Any]:
        return {"_origin": self._origin}

    @functools.cached_property
    def _loaded(self) -> tuple[Program, Call]:
        return _on_host(*loading.load(argparse.Namespace(**self._origin)))

    def case(self, seed: int) -> Case:
        return Case(vary(self._loaded[1].values, np.random.default_rng(seed)), random_setting(seed))

    def load(self, case: Case) -> tuple[Program, Call]:
        program, call = self._loaded
        return program, replace(call, values=case.content)

    def simpler(self, case: Case) -> Iterator[Case]:
        return (replace(case, content=values) for values in shorter(case.content))

    def is_fair(self, case: Case) -> bool:
        return True

    def features(self, case: Case) -> set[str]:
        return set()

    def save(self, case: Case, path: Path, backend: str) -> None:
        arrays = {f"value{number}": value for number, value in enumerate(case.content)}
        files.save(path.with_suffix(".npz"), arrays)
        with replacing(path) as file:
            file.write(_FILE.format(**self._origin, setting=case.setting.code("program", backend)).encode())


def _on_host(program: Program, call: Call) -> tuple[Program, Call]:
    return program, replace(call, values=[nests.on_host(value) for value in call.values])


def replay(
    program: str, values: Path | str, *, set: Sequence[str] = (), input: Sequence[str] = (), seed: int = 0
) -> tuple[Program, dict[str, Any]]:
    """The program and the arguments of a failure that `fractalnb fuzz` saved, whose data is in the file `values`.

    `program`, `set`, `input` and `seed` are as on its command line.
    """
    loaded, arguments, _ = loading.load_arguments(argparse.Namespace(program=program, set=set, input=input, seed=seed))
    saved, numbers = files.load(values), itertools.count()

    def replaced(leaf: Any) -> Any:
        value = saved[f"value{next(numbers)}"]
        return leaf if is_number(value) else value  # a Python number must stay one

    for name, parameter in inspect.signature(loaded).parameters.items():
        if parameter.kind < parameter.VAR_POSITIONAL:
            arguments[name] = tree.map_leaves(replaced, arguments.get(name, parameter.default))
    return loaded, arguments
