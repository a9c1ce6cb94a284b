"""A plan whose tables are on a device, and the one routine that allocates and launches."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fractalnb.data.device_array import DeviceArray
from fractalnb.ir.expression import INDEX
from fractalnb.ir.launch import TensorMap
from fractalnb.ir.nest import Buffer, Definition, Input, Size
from fractalnb.ir.plan import GroupPlan, Plan, Repeated, launch_order
from fractalnb.ir.tile import MapSource, TileKernel
from fractalnb.runtime.arena import Storage
from fractalnb.runtime.queues import Queue
from fractalnb.specialize.plan.faults import Fault

_WORD = INDEX.itemsize
_BYTE: np.dtype = np.dtype(np.uint8)
_ENCODINGS_KEPT = 4  # an allocator hands a loop the same few addresses in turn
_LAUNCHES_KEPT = 1 << 15
_LONGEST_BATCH = 64  # steps, so that Ctrl-C need not wait long

_Items = Sequence[GroupPlan | Repeated]


class Prepared:
    """A call has *bases*: the addresses of its inputs, then of its results, and then of its working memory."""

    def __init__(
        self, queue: Queue, storage: Storage, plan: Plan, fault: Fault | None, handles: Sequence[Any], compiled: int
    ) -> None:
        # The GPU may stand idle while new lengths are prepared, so this goes through the groups only once.
        self.queue, self.plan, self.fault, self.compiled = queue, plan, fault, compiled
        self.storage, self.handles, self._alarm_count = storage, handles, storage.alarm_count
        self._launched: dict[GroupPlan, _Launched] = {}
        self.launches, self._words = 0, storage.alarm_count  # the count of launches holds unless a loop stops
        self._stops = has_loops = False
        own = [group for group in plan.groups if group.kernel.group.late == storage.late]
        tables: list[np.ndarray] = []
        for group in own:
            if group.launches:
                parameters, repeats = _parameters(group.kernel), group.repeats
                self._launched[group] = _Launched(handles[len(self._launched)], parameters, self._words, [])
                self._words += group.counters * repeats * group.kernel.persistent
                self.launches += len(group.launches) * repeats
                self._stops, has_loops = self._stops or parameters.stops, has_loops or bool(group.counts)
                tables += group.tables.values()
        self._order: _Items = launch_order(list(self._launched)) if has_loops else list(self._launched)
        self._after_alarms = _launches_after_alarms(self._order) if self._alarm_count else 0
        self.shapes = storage.result_shapes(plan)
        self._places, sizes = storage.lay_out(plan, _WORD * self._words, queue.guarded)
        self._requests = self.shapes + [((size,), _BYTE) for size in sizes]
        self._cleared = len(storage.inputs) + len(self.shapes)  # the base at which the alarms and counters lie
        self._encoded: dict[tuple[int, ...], _Encoding] = {}
        self._tables = queue.upload_words(tables)
        self._place_known_arguments()
        for group in own:
            group.tables = {}  # the device has them now, and the next plan can use this memory

    def _place_known_arguments(self) -> None:
        address = self._tables.address
        for group, (_, parameters, _, arguments) in self._launched.items():
            places = parameters.places
            arguments += [0] * len(places)
            for source, number in group.numbers.items():
                if (place := places.get(source)) is not None:
                    arguments[place] = number
            for source, table in group.tables.items():
                if (place := places.get(source)) is not None:
                    arguments[place] = address
                address += _WORD * len(table)

    def run(self, inputs: list[int]) -> tuple[list[DeviceArray], list[int], int]:
        """Queue the call, given its inputs' addresses. Gives its results and working memory, its alarms and launches.

        It waits for the kernels that can raise an alarm, but not for those after them.
        """
        queue = self.queue
        memory = [queue.empty(shape, dtype) for shape, dtype in self._requests]
        bases = *inputs, *[array.address for array in memory]
        if (encoding := self._encoded.get(bases)) is None:
            if len(self._encoded) >= _ENCODINGS_KEPT:
                self._encoded.clear()
            addresses = {buffer: bases[base] + offset for buffer, (base, offset) in self._places.items()}
            encoding = _Encoding(addresses, bases[self._cleared] if self._words else 0)
            if not self._stops:
                self._walk(encoding, self._order, (), _Sender(queue, encoding.whole))
            self._encoded[bases] = encoding
        cleared, words, launches, count = encoding.cleared, self._words, encoding.whole, self.launches
        if self._stops:
            queue.submit(cleared, words, [])
            self._walk(encoding, self._order, (), sender := _Sender(queue, []))
            words, launches, count = 0, sender.waiting, sender.sent + len(sender.waiting)
        if not self._alarm_count:
            queue.submit(cleared, words, launches)
            return memory, [], count
        alarming = len(launches) - self._after_alarms
        queue.submit(cleared, words, launches[:alarming])
        return memory, queue.read_ahead_of(cleared, self._alarm_count, launches[alarming:]), count

    def _walk(self, encoding: _Encoding, items: _Items, steps: tuple[int, ...], sender: _Sender) -> None:
        """Go through `items` at these steps of the host loops around them."""
        for item in items:
            if isinstance(item, GroupPlan) and not self._stops:
                sender.waiting += self._encode(encoding, item, steps)
            elif isinstance(item, GroupPlan):
                parameters = self._launched[item].parameters
                key = item, parameters.placing(steps)
                if (launches := encoding.known.get(key)) is None:
                    launches = self._encode(encoding, item, steps)
                    if len(encoding.known) < _LAUNCHES_KEPT:
                        encoding.known[key] = launches
                for launch in launches:
                    for place, depth in parameters.numbered:
                        launch = self.queue.amend(launch, place, steps[depth])
                    sender.waiting.append(launch)
            elif item.loop.signal:
                signal = encoding.cleared + _WORD * self.storage.alarm_numbers[item.loop.signal]
                sender.repeat(item.steps, signal, functools.partial(self._step, encoding, item.body, steps, sender))
            else:
                for step in range(item.steps):
                    self._step(encoding, item.body, steps, sender, step)

    def _step(self, encoding: _Encoding, body: _Items, outer: tuple[int, ...], sender: _Sender, step: int) -> None:
        self._walk(encoding, body, (*outer, step), sender)

    def _encode(self, encoding: _Encoding, group: GroupPlan, steps: tuple[int, ...]) -> list[Any]:
        (handle, parameters, first_counter, known), addresses = self._launched[group], encoding.addresses
        arguments, turn = known.copy(), 0
        slices: dict[Buffer, int] = {}
        if steps:
            for step, count in zip(steps, group.counts, strict=True):
                turn = turn * count + step
            for each, depth in parameters.stacked:
                slices[each] = addresses[each] + self.storage.slice_bytes(self.plan, each, steps[depth])
            for place, depth in parameters.steps:
                arguments[place] = steps[depth]
        counters = encoding.cleared + _WORD * (first_counter + turn * group.counters)
        zeroed = {"alarms": encoding.cleared, "counters": counters}
        for place, buffer in parameters.buffers:
            arguments[place] = slices[buffer] if buffer in slices else addresses[buffer]
        for place, name in parameters.cleared:
            arguments[place] = zeroed[name]
        spans = [(slices[x] if x in slices else addresses[x], self.plan.elements[x]) for x in parameters.mapped]
        maps, launches = _tensor_maps(group.kernel, tuple(spans)), []
        for launch in group.launches:
            for place, name in parameters.bounds:
                arguments[place] = getattr(launch, name)
            launches.append(self.queue.encode(handle, launch.blocks, arguments, maps))
        return launches


class _Launched(NamedTuple):
    """A group that has launches."""

    handle: Any
    parameters: _Parameters
    first_counter: int  # among the words that a call clears
    known: list[int]  # its arguments, with 0 for those that differ from call to call


@dataclass
class _Encoding:
    """The launches for one set of bases: the `whole` call's, or those `known` so far if a loop stops by itself.

    Steps that give a kernel the same addresses share what is known, and amend only its step numbers.
    """

    addresses: dict[Buffer, int]
    cleared: int
    whole: list[Any] = field(default_factory=list)
    known: dict[tuple[GroupPlan, object], list[Any]] = field(default_factory=dict)


@dataclass
class _Sender:
    """Holds launches back until the host must look at a signal."""

    queue: Queue
    waiting: list[Any]
    sent: int = 0

    def repeat(self, count: int, signal: int, add_step: Callable[[int], None]) -> None:
        """Run up to `count` steps, in batches. The host waits for all but the last step of each, so the GPU works on.

        A batch is an eighth as long as the steps so far, so there are few waits, and few steps past the end.
        """
        done, going = 0, True
        while going and done < count:
            batch = range(done, min(done + min(done // 8 + 2, _LONGEST_BATCH), count))
            for step in batch:
                self.queue.submit(0, 0, self._taken())  # so that the GPU need not wait while this step is encoded
                add_step(step)
            if (done := batch.stop) < count:
                going = self.queue.read_ahead_of(signal, 1, self._taken())[0] >= done - 1
            else:
                self.queue.submit(0, 0, self._taken())
        self.queue.submit(signal, 1, [])

    def _taken(self) -> list[Any]:
        taken, self.waiting = self.waiting, []
        self.sent += len(taken)
        return taken


def _launches_after_alarms(items: _Items) -> int:
    """How many follow the last that can raise an alarm."""
    return sum(map(_launch_count, itertools.takewhile(lambda item: not _raises_alarms(item), reversed(items))))


def _raises_alarms(item: GroupPlan | Repeated) -> bool:
    return any(map(_raises_alarms, item.body)) if isinstance(item, Repeated) else "alarms" in item.kernel.parameters


def _launch_count(item: GroupPlan | Repeated) -> int:
    return item.steps * sum(map(_launch_count, item.body)) if isinstance(item, Repeated) else len(item.launches)


class _Parameters:
    """The places of a kernel's parameters, by where their arguments come from."""

    def __init__(self, kernel: TileKernel) -> None:
        listed = list(enumerate(kernel.parameters))
        self.places = {source: place for place, source in listed}
        self.buffers = [(place, source) for place, source in listed if isinstance(source, Input | Definition)]
        self.cleared = [(place, str(source)) for place, source in listed if source in ("counters", "alarms")]
        self.bounds = [(place, str(source)) for place, source in listed if source in ("first_task", "stop_task")]
        self.mapped = list(dict.fromkeys(each.buffer for each in kernel.maps))
        depths = {loop: depth for depth, loop in enumerate(kernel.group.loops)}
        self.stops = any(loop.signal for loop in depths)
        self.steps = [(place, depths[x.source]) for place, x in listed if isinstance(x, Size) and x.kind == "step"]
        buffers = [*(source for _, source in self.buffers), *self.mapped]
        self.stacked = [(each, depths[each.loop]) for each in buffers if isinstance(each, Definition) and each.loop]
        # The loops whose steps move an address. Every launch of a persistent kernel has counters of its own.
        moving = sorted(depths.values() if kernel.persistent else {depth for _, depth in self.stacked})
        self.placing: Callable[[tuple[int, ...]], object] = operator.itemgetter(*moving) if moving else lambda _: ()
        self.numbered = [(place, depth) for place, depth in self.steps if depth not in moving]


_parameters = functools.lru_cache(maxsize=256)(_Parameters)


@functools.lru_cache(maxsize=256)
def _tensor_maps(kernel: TileKernel, spans: tuple[tuple[int, int], ...]) -> list[TensorMap]:
    """`spans` has the address and the elements of each buffer that the kernel maps."""
    of_buffer = dict(zip(_parameters(kernel).mapped, spans, strict=True))
    return [_tensor_map(each, *of_buffer[each.buffer]) for each in kernel.maps]


def _tensor_map(source: MapSource, address: int, elements: int) -> TensorMap:
    (width, rows), words = source.sizes, elements * source.buffer.dtype.itemsize // 2 - source.offset
    rows = rows or max((words - width) // source.stride + 1, 1)
    spare = words - (rows - 1) * source.stride - width
    sheets = 0 if spare < 0 else spare // source.sheet_stride + 1 if source.sheet_stride else 1
    strides = 2 * source.stride, 2 * (source.sheet_stride or source.stride)
    return TensorMap(address + 2 * source.offset, (width, rows, sheets), strides, (*source.box, 1))
