"""What `Program.explain` returns."""

from __future__ import annotations

import contextlib
import shutil
import sys
import textwrap
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fractalnb.data import notebooks, tree
from fractalnb.data.device_array import DeviceArray
from fractalnb.data.dtypes import DTYPES
from fractalnb.data.errors import DataError
from fractalnb.data.libraries import library_of
from fractalnb.ir.nest import Note
from fractalnb.runtime.explain.listings import LISTINGS
from fractalnb.runtime.explain.work import Work


@dataclass(frozen=True, repr=False)
class Explanation:
    """The plan of one call on a GPU. It prints as `fractalnb show --stage schedule` does."""

    launches: int
    sequential_steps: int
    instructions: list[str]
    scratch_bytes: int  # the peak of device memory beyond arguments and results
    slow: list[Note]  # the places that missed a fast form, each with its `file`, `line` and `reason`
    _text: str = field(compare=False)

    @classmethod
    def of(cls, work: Work) -> Explanation:
        work.settle()
        plan, slow = work.plan, [note for note in work.notes if note.slow]
        text = LISTINGS["schedule"](work)
        return cls(plan.launches, plan.sequential_steps, list(plan.instructions), work.scratch_bytes, slow, text)

    def __repr__(self) -> str:
        """In a terminal, the rest of a long line stands to the right of its start, so the outline keeps its shape."""
        if not sys.stdout.isatty():
            return self._text
        width = shutil.get_terminal_size().columns
        return "\n".join(
            textwrap.fill(
                line, width, subsequent_indent=" " * (len(line) - len(line.lstrip()) + 4), break_on_hyphens=False
            )
            for line in self._text.split("\n")
        )

    def _repr_html_(self) -> str:
        facts = [
            ["launches", f"{self.launches:,}"],
            ["sequential steps", f"{self.sequential_steps:,}"],
            ["instructions", ", ".join(self.instructions) or "none for products"],
            ["memory beyond arguments and results", f"{self.scratch_bytes:,} bytes"],
        ]
        return (
            notebooks.title("The plan of this call on a GPU")
            + notebooks.table([], facts)
            + notebooks.table(["slow place", "why"], [[note.location or "", note.reason] for note in self.slow])
            + notebooks.folded("The whole schedule", self._text)
        )


def without_data(argument: Any) -> Any:
    """`argument`, with a blank in place of each strided array, of which a call would make a copy."""
    leaves, structure = tree.flatten(argument)
    return tree.unflatten(structure, list(map(_blank, leaves)))


def _blank(leaf: Any) -> Any:
    if type(leaf) is np.ndarray and not leaf.flags.c_contiguous and leaf.dtype in DTYPES:
        return DeviceArray(0, leaf.shape, leaf.dtype, None)
    with contextlib.suppress(DataError):  # binding has the words for it
        if library := library_of(leaf):
            return library.blank(leaf)
    return leaf
