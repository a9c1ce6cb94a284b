"""A kernel's arguments, laid out as the driver takes them."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from fractalnb.cuda.compile.assembler import Assembled
from fractalnb.data.driver import driver_library, failure, load_driver
from fractalnb.data.errors import DeviceError
from fractalnb.ir.launch import Kernel, Parameter, TensorMap
from fractalnb.isa.instructions import TENSOR_MAP_BYTES

_SWIZZLES = {16: 1, 32: 2, 64: 3}  # CUtensorMapSwizzle, by the elements in a row of a box
_CONFIGURATION = "7I4xQQI4x"  # CUlaunchConfig: grid, block, shared bytes, stream, attributes and their count
_FIRST_SLOT = struct.calcsize("<" + _CONFIGURATION)
_NUMBER = struct.Struct("<i4x")  # the slot of an int32
_ATTRIBUTE = struct.Struct("<I4x3I52x")  # CUlaunchAttribute
_CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION = 4, 6
_UINT16, _NO_INTERLEAVE, _L2_PROMOTION_128, _FILL_ZEROS = 1, 0, 2, 0  # the other settings of a tensor map


def _slot(parameter: Parameter) -> str:
    """The `struct` format of a parameter's 8 bytes. The driver reads as many of them as the parameter has."""
    dtype = np.dtype(np.uint64 if parameter.pointer else parameter.dtype)
    letter = {"int64": "q", "uint64": "Q"}.get(dtype.name, dtype.char)
    return letter + "x" * (8 - dtype.itemsize)


class LoadedKernel:
    """A kernel on the GPU. Its launches share one buffer of settings and arguments, which the driver copies at each."""

    def __init__(self, kernel: Kernel, assembled: Assembled, function: Any) -> None:
        self.kernel, self.assembled, self.function = kernel, assembled, function
        slots = "".join(map(_slot, kernel.parameters)) + f"{TENSOR_MAP_BYTES}s" * kernel.tensor_maps
        self._layout = struct.Struct("<" + _CONFIGURATION + slots)
        self._buffer = ctypes.create_string_buffer(self._layout.size)
        count = len(kernel.parameters) + (kernel.tensor_maps > 0)  # the maps are one parameter
        start = ctypes.addressof(self._buffer) + _FIRST_SLOT
        self._pointers = (ctypes.c_void_p * (count + 1))(*range(start, start + 8 * count, 8))
        self._function = ctypes.c_void_p(int(function))
        attributes = [_ATTRIBUTE.pack(_CLUSTER_DIMENSION, kernel.cluster, 1, 1)] * (kernel.cluster > 1)
        attributes += [_ATTRIBUTE.pack(_PROGRAMMATIC_SERIALIZATION, 1, 0, 0)] * kernel.starts_early
        self._attributes = ctypes.create_string_buffer(b"".join(attributes))
        self._shape = 1, 1, kernel.threads, 1, 1, kernel.shared_bytes
        self._extras = ctypes.addressof(self._attributes), len(attributes)

    def pack(self, blocks: int, stream: int, arguments: Sequence[int], maps: Sequence[bytes]) -> bytes:
        kernel = self.kernel
        if len(arguments) != len(kernel.parameters) or len(maps) != kernel.tensor_maps:
            raise DeviceError(
                f"the kernel {kernel.name} takes {len(kernel.parameters)} arguments and {kernel.tensor_maps} tensor "
                f"maps, but got {len(arguments)} and {len(maps)}"
            )
        try:
            return self._layout.pack(blocks, *self._shape, stream, *self._extras, *arguments, *maps)
        except (struct.error, OverflowError) as error:
            raise DeviceError(f"an argument of the kernel {kernel.name} does not fit its type: {error}") from None

    def launch(self, packed: bytes) -> int:
        """Gives the driver's status. The caller binds the context and holds the device's lock."""
        self._buffer.raw = packed
        return driver_library().cuLaunchKernelEx(self._buffer, self._function, self._pointers, None)


def amended(packed: bytes, place: int, number: int) -> bytes:
    """What `LoadedKernel.pack` gives if the int32 argument at that place is `number`."""
    start = _FIRST_SLOT + 8 * place
    return packed[:start] + _NUMBER.pack(number) + packed[start + 8 :]


def encode_tensor_map(tensor: TensorMap) -> bytes:
    # An axis of one element never uses its stride, but the driver still checks it.
    strides = [16 if size == 1 else stride for size, stride in zip(tensor.sizes[1:], tensor.strides, strict=True)]
    if tensor.address % 16 or any(stride % 16 for stride in strides):
        raise DeviceError(f"the address and strides of a tensor map must be multiples of 16 bytes: {tensor}")
    if tensor.box[0] not in _SWIZZLES or not all(1 <= size <= 256 for size in tensor.box):
        raise DeviceError(f"a box has rows of 16, 32 or 64 elements, and at most 256 on its other axes: {tensor}")
    # The result must be aligned to 64 bytes. Older releases of cuda.bindings do not see to that, so call the library.
    buffer = ctypes.create_string_buffer(TENSOR_MAP_BYTES + 128)
    aligned = -(-ctypes.addressof(buffer) // 128) * 128
    status = driver_library().cuTensorMapEncodeTiled(
        ctypes.c_void_p(aligned),
        _UINT16,
        3,
        ctypes.c_void_p(int(tensor.address)),
        (ctypes.c_uint64 * 3)(*tensor.sizes),
        (ctypes.c_uint64 * 2)(*strides),
        (ctypes.c_uint32 * 3)(*tensor.box),
        (ctypes.c_uint32 * 3)(1, 1, 1),
        _NO_INTERLEAVE,
        _SWIZZLES[tensor.box[0]],
        _L2_PROMOTION_128,
        _FILL_ZEROS,
    )
    if status:
        raise failure(load_driver().CUresult(status), f"encode {tensor}")
    return ctypes.string_at(aligned, TENSOR_MAP_BYTES)
