"""Running a call as generated kernels, on the GPU or on the emulator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fractalnb.data.collector import fewer_collections
from fractalnb.data.device_array import DeviceArray
from fractalnb.data.errors import DataError, DeviceError
from fractalnb.data.fractal import FractalTensor
from fractalnb.ir.expression import INDEX
from fractalnb.ir.launch import Device, Memory
from fractalnb.ir.nest import Definition
from fractalnb.ir.program import Function, Type
from fractalnb.ir.skeleton import Block, Statement, Variable
from fractalnb.isa.targets import Target, find_target
from fractalnb.runtime.cache import Cache
from fractalnb.runtime.call import Call, Execution
from fractalnb.runtime.describe.summary import summarize
from fractalnb.runtime.devices import cuda_device, default_target, gpu_numbered
from fractalnb.runtime.engine import Attempt, on_host, with_leaves
from fractalnb.runtime.exchange import first_on_gpu, leaves
from fractalnb.runtime.executable import Executable
from fractalnb.runtime.options import Options
from fractalnb.runtime.prepared import Prepared
from fractalnb.runtime.queues import PlainQueue, Queue
from fractalnb.runtime.running import run_on
from fractalnb.runtime.shortcuts import ALIGNMENT, Shortcut
from fractalnb.runtime.variants import compiled_form
from fractalnb.specialize.plan.revision import Reviser
from fractalnb.specialize.specialization import Specialization

if TYPE_CHECKING:
    from fractalnb.cuda.device.stream import CudaStream

_executables: Cache[Executable] = Cache(256)


def executable_for(
    function: Function, options: Options, target: Target, processors: int, explain: int | None = None
) -> Executable:
    def make() -> Executable:
        allowed = replace(target, tf32=options.precision == "tf32")
        with fewer_collections():
            return Executable(Specialization(function, options.schedule, allowed, explain), processors)

    return _executables.get((function, options.schedule, options.precision, target.name, processors, explain), make)


def run_on_gpu(call: Call, options: Options) -> Execution:
    """On the GPU and the current stream of the first argument that is on one. The results then stay there."""
    if (first := first_on_gpu(call.values)) is None:
        gpu = cuda_device()
        return _Gpu(gpu.stream_of(gpu.library), options).execute(call.function, call.values, stay=False)
    library = first.home
    engine = _Gpu(gpu_numbered(library.ordinal).stream_of(library), options)
    try:
        execution = engine.execute(call.function, call.values, stay=True)
    finally:
        engine.give_back()
    execution.shortcut = engine.shortcut(call, execution.results)
    return execution


def run_on_emulator(call: Call, options: Options) -> Execution:
    from fractalnb.emulator.device import EmulatedDevice

    target = find_target(options.target or default_target())
    device = EmulatedDevice(target.name, target.processors)
    engine, function = _Kernels(PlainQueue(device), target, options), call.function
    execution = engine.execute(function, on_host(call.values), stay=True)
    # What a forward pass keeps may have gaps, as a list with room to spare does, so reading it back is no hazard.
    count = function.early_results * (len(call.values) == len(function.body.parameters)) or len(execution.results)
    results = [with_leaves(each, engine.to_host) for each in execution.results[:count]]
    execution.hazards = list(device.hazards)
    execution.results = [*results, *map(engine.to_host, execution.results[count:])]
    return execution


def run_on_device(device: Device, call: Call, options: Options) -> Execution:
    """A call from and to the host, with every launch made by `device.launch`. A trace watches kernels this way."""
    target, function = find_target(options.target or device.target), compiled_form(call, options.schedule)
    return _Kernels(PlainQueue(device), target, options).execute(function, on_host(call.values), stay=False)


class _Kernels:
    """The engine of one call on a device. A DeviceArray among its inputs must already be on that device."""

    def __init__(self, queue: Queue, target: Target, options: Options) -> None:
        self.queue, self._target, self._options = queue, target, options
        self._execution = Execution([])
        self._runs: dict[Function, tuple[Executable, Prepared, list[Memory | None]]] = {}

    def execute(self, function: Function, values: Sequence[Any], stay: bool) -> Execution:
        results, execution = run_on(self, function, values), self._execution
        executable, prepared, _ = self._runs[function]
        execution.results = results if stay else [with_leaves(result, self.to_host) for result in results]
        execution.sequential_steps = prepared.plan.sequential_steps
        execution.instructions = prepared.plan.instructions
        execution.describe = functools.partial(summarize, executable.nest, prepared.plan)
        return execution

    def start(
        self, function: Function, values: Sequence[Any], explain: int | None
    ) -> tuple[Executable, Callable[[tuple[int, ...]], Attempt]]:
        queue, execution = self.queue, self._execution
        executable = executable_for(function, self._options, self._target, queue.processors, explain)
        values, further = values[: len(function.body.parameters)], values[len(function.body.parameters) :]
        placed = [*self.place_all(function, executable, values), *map(self.place, further)]
        addresses = [0 if memory is None else memory.address for memory in placed]

        def run(rooms: tuple[int, ...]) -> Attempt:
            prepared = executable.prepare(queue, [*values, *executable.nest.constants], rooms, late=bool(further))
            memory, alarms, launches = prepared.run(addresses)
            execution.launches += launches
            execution.compiled += prepared.compiled
            prepared.compiled = 0
            self._runs[function] = executable, prepared, placed

            def array(result: Definition, shape: tuple[int, ...]) -> DeviceArray:
                whole = memory[prepared.storage.results[result]]
                return whole if whole.shape == shape else whole._view(0, shape)

            kept = [] if further else [memory[prepared.storage.results[each]] for each in prepared.storage.kept]
            return Attempt(alarms, prepared.fault, prepared.plan.result_offsets, array, kept)

        return executable, run

    def place_all(self, function: Function, executable: Executable, values: Sequence[Any]) -> list[Memory | None]:
        placed = [None if passed else self.place(leaves(value)) for passed, value in zip(executable.by_value, values)]
        return [*placed, *self.place_constants(executable)] if executable.nest.constants else placed

    def place(self, array: np.ndarray | DeviceArray) -> Memory:
        return array if isinstance(array, DeviceArray) else self.queue.upload(np.ascontiguousarray(array))

    def place_constants(self, executable: Executable) -> list[Memory]:
        return [self.place(leaves(value)) for value in on_host(executable.nest.constants)]

    def to_host(self, array: DeviceArray) -> np.ndarray:
        return self.queue.download(array.address, array.shape, array.dtype)

    def take(self, array: DeviceArray, places: np.ndarray) -> DeviceArray:
        lists = [FractalTensor._trusted(array, ()), FractalTensor._trusted(places.astype(INDEX), ())]
        return run_on(self, _taking(Type(array.dtype, array.shape[1:])), lists)[0].values


class _Gpu(_Kernels):
    queue: CudaStream

    def __init__(self, stream: CudaStream, options: Options) -> None:
        super().__init__(stream, _gpu_target(options.target, stream.target), options)
        self._borrowed: list[DeviceArray] = []  # whose owners know nothing of this stream

    def place_all(self, function: Function, executable: Executable, values: Sequence[Any]) -> list[Memory | None]:
        if self.queue.capturing and executable.nest.alarms:
            raise DeviceError(
                f"{function.name} cannot be captured in a CUDA graph: the host must wait for it, to check an index or "
                "to learn a length that depends on data. Call it outside the graph."
            )
        return super().place_all(function, executable, values)

    def place(self, array: np.ndarray | DeviceArray) -> Memory:
        queue = self.queue
        if not isinstance(array, DeviceArray):
            return super().place(array)
        if array.library is not queue.library and array.address:
            if (ordinal := array.home.ordinal) != queue.gpu.ordinal:
                raise DataError(f"the arguments lie on GPUs {queue.gpu.ordinal} and {ordinal}. Move them to one.")
            queue.wait_for(array.stream)
            self._borrowed.append(array)
        return queue.duplicate(array) if array.address % ALIGNMENT else array

    def place_constants(self, executable: Executable) -> list[Memory]:
        gpu = self.queue.gpu
        if gpu.ordinal not in executable.constants:
            constants = on_host(executable.nest.constants)
            executable.constants.setdefault(gpu.ordinal, [gpu.upload_now(leaves(value)) for value in constants])
        self.queue.keep(*executable.constants[gpu.ordinal])
        return executable.constants[gpu.ordinal]

    def give_back(self) -> None:
        if self._borrowed:
            self.queue.give_back(self._borrowed)

    def shortcut(self, call: Call, results: Sequence[Any]) -> Shortcut | None:
        """None if more than types and lengths decided what was launched, or how its results are to be seen."""
        executable, prepared, placed = self._runs[call.function]
        nest, numbers, shown = executable.nest, [], []
        if nest.rooms:
            return None
        for number, (value, memory) in enumerate(zip(call.values[: len(call.function.body.parameters)], placed)):
            if memory is None and isinstance(value, DeviceArray):
                return None
            if memory is not None and isinstance(value, np.ndarray):
                numbers.append((number, memory))
        storage = prepared.storage
        for result, value in zip((each for each in nest.results if each.values in storage.results), results):
            place = storage.results[result.values]
            if result.lengths or prepared.shapes[place][0] != leaves(value).shape:
                return None
            shown.append((place, value.offsets if result.type.depth else None))
        shown += [(storage.results[each], None) for each in storage.kept if not storage.late]
        library = None if self.queue is self.queue.gpu else self.queue.library
        constants = executable.constants.get(self.queue.gpu.ordinal, [])
        values = [*call.values, *nest.constants]
        reviser = None if nest.cotangents else Reviser.of(executable.planner, values, prepared.plan)
        return Shortcut(prepared, numbers, constants, shown, library, call.result_structure, reviser)


@functools.cache
def _gpu_target(wanted: str | None, own: str) -> Target:
    target, gpu = find_target(wanted or own), find_target(own)
    if target.name != gpu.name and (target.capability > gpu.capability or target.has_wgmma):
        raise DeviceError(
            f"kernels for {target.name} cannot run on this GPU, which is {own}. "
            "Leave out the target, or use the emulator."
        )
    return target


@functools.lru_cache(maxsize=64)
def _taking(leaf: Type) -> Function:
    """The program `[values[place] for place in places]`."""
    values, places = Variable(leaf.listed(), "values"), Variable(Type(INDEX).listed(), "places")
    place, element, result = Variable(Type(INDEX), "place"), Variable(leaf), Variable(leaf.listed())
    region = Block((place,), [Statement("index", (values, place), (element,))], (element,))
    return Function(
        "compact", Block((values, places), [Statement("map", (places,), (result,), {}, (region,))], (result,))
    )
