"""The short way through a call on the GPU whose types have been seen before, and its lengths or ones like them.

The GPU may stand idle until the launch, so this does as little as it can. Whatever is unusual takes the long way.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fractalnb.data import tree
from fractalnb.data.device_array import DeviceArray
from fractalnb.data.fractal import FractalTensor
from fractalnb.data.libraries import Library, library_of
from fractalnb.runtime.devices import gpu_numbered
from fractalnb.runtime.prepared import Prepared

if TYPE_CHECKING:
    from fractalnb.ir.launch import Memory
    from fractalnb.specialize.plan.revision import Reviser

ALIGNMENT = 16  # of an argument, for vector loads and TMA
_KEPT = 16


class Seen(NamedTuple):
    """What tells a call from others, and where its values lie."""

    types: Hashable  # with the outermost lengths
    lengths: Hashable  # the rest of them
    addresses: list[int]
    offsets: tuple[np.ndarray, ...]  # of its last ragged argument


class Shortcuts:
    """Those of one program, for its latest calls."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Shortcut] = {}
        self._revisable: dict[Hashable, Shortcut] = {}  # by all but the offsets of their ragged argument
        self._lock = threading.Lock()

    def add(self, seen: Seen, shortcut: Shortcut) -> None:
        with self._lock:
            _keep(self._known, (seen.types, seen.lengths), shortcut)
            known = self._revisable.get(seen.types)
            if shortcut.reviser and not (known and known.prepared.handles == shortcut.prepared.handles):
                _keep(self._revisable, seen.types, shortcut)

    def take(self, seen: Seen) -> Any:
        """The result of the call, or None if it must take the long way."""
        types, lengths, addresses, offsets = seen
        if shortcut := self._known.get((types, lengths)):
            return shortcut(addresses)
        model = self._revisable.get(types)
        if not (shortcut := model and model.revised(offsets)):
            return None
        result = shortcut(addresses)
        self.add(seen, shortcut)
        return result


def _keep(latest: dict[Hashable, Shortcut], key: Hashable, shortcut: Shortcut) -> None:
    latest[key] = shortcut
    if len(latest) > _KEPT:
        del latest[next(iter(latest))]


def recognize(arguments: Sequence[Any], context: Hashable) -> Seen | None:
    """None unless the values are ready on one library's GPU."""
    key: list[Any] = [context]
    lengths: tuple[Hashable, ...] = ()
    offsets: tuple[np.ndarray, ...] = ()
    addresses: list[int] = []
    library: Library | None = None
    for value in arguments:
        kind = type(value)
        if kind is FractalTensor:
            view = value._view
            if type(view) is not DeviceArray or value._layout:
                return None
            found, address = view.library, view.address
            if value._library and not found.is_ready(value.values, view):  # type: ignore[union-attr]
                return None
            if value.offsets:
                offsets = value.offsets
                key += view.dtype, view.shape[1:], len(offsets), len(offsets[0])
                lengths += (value._key or value._structure,)
            else:
                key += view.dtype, view.shape
        elif kind is int or kind is float or kind is bool:
            key += kind, value.hex() if kind is float else value
            addresses.append(0)
            continue
        else:
            found = value.library if kind is DeviceArray else library_of(value)
            if found is None or found.ordinal is None:
                return _recognize_trees(arguments, context) if tree.is_node(value) else None
            seen = (value.address, value.dtype, value.shape) if kind is DeviceArray else found.glance(value)
            if seen is None:
                return None
            address = seen[0]
            key.append(seen[1:])
        if address % ALIGNMENT or found is None or (library is not found and library is not None):
            return None
        library = found
        addresses.append(address)
    if library is None or not library.allocates:
        return None
    gpu = gpu_numbered(library.ordinal)
    queue = gpu.stream_of(library)
    return None if gpu.poison or queue.capturing else Seen((queue, *key), lengths, addresses, offsets)


def _recognize_trees(arguments: Sequence[Any], context: Hashable) -> Seen | None:
    try:
        leaves, structure = tree.flatten(arguments)
    except RecursionError:
        return None
    return recognize(leaves, (context, structure))


@dataclass(slots=True)
class Shortcut:
    prepared: Prepared
    numbers: list[tuple[int, Memory]]  # where the Python numbers among the values were put
    constants: list[Memory]
    results: list[tuple[int, tuple[np.ndarray, ...] | None]]  # for each, its place in memory and any offsets
    library: Library | None  # None if results stay DeviceArrays
    structure: tree.Structure
    reviser: Reviser | None  # if the plan may serve other lengths

    def revised(self, offsets: tuple[np.ndarray, ...]) -> Shortcut | None:
        plan, old = self.reviser.revise(offsets[0]) if self.reviser and offsets else None, self.prepared
        if plan is None:
            return None
        prepared = Prepared(old.queue, old.storage, plan, None, old.handles, 0)
        results = [
            (place, tuple(levels[1:]) if levels else None)
            for (place, _), levels in zip(self.results, plan.result_offsets)
        ]
        return Shortcut(prepared, self.numbers, self.constants, results, self.library, self.structure, self.reviser)

    def __call__(self, addresses: list[int]) -> Any:
        for place, number in self.numbers:
            addresses[place] = number.address
        if self.constants:
            count = self.prepared.storage.own_inputs - len(self.constants)
            addresses[count:count] = [constant.address for constant in self.constants]
        (memory, alarms, _), library, results = self.prepared.run(addresses), self.library, []
        if any(alarms):
            return None  # the long way has the words for it
        for place, offsets in self.results:
            array = memory[place]
            native = array.owner if library else array
            results.append(native if offsets is None else FractalTensor._trusted(array, offsets, library, native))
        return results[0] if self.structure is None else tree.unflatten(self.structure, results)
