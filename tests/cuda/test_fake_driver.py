"""The host's side of the device, over a driver that only notes what it is asked."""

import itertools
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest

import fractalnb as ft
from fractalnb.cli import main
from fractalnb.cuda.device import capture, gpu
from fractalnb.cuda.device.launching import LoadedKernel, amended
from fractalnb.data import driver as loading
from fractalnb.data.device_array import DeviceArray
from fractalnb.data.libraries import Library
from fractalnb.ir.launch import Kernel, Parameter
from fractalnb.runtime import devices

STREAM = 0x70


class Names:
    def __getattr__(self, name):
        return name


class Driver:
    """Stands for both `cuda.bindings.driver` and the shared library."""

    CUDA_VERSION, CUdevice_attribute = 13000, Names()

    def __init__(self):
        self.capability, self.version, self.capture = (9, 0), 13000, 0
        self.calls, self.allocated, self.marks, self._addresses = [], set(), [], itertools.count(1 << 40, 1 << 30)

    def __getattr__(self, name):
        return MagicMock() if name.startswith("CU") else lambda *arguments: self.calls.append(name) or (0, 1)

    def cuDriverGetVersion(self):
        return 0, self.version

    def cuDeviceGetName(self, size, device):
        return 0, b"Fake"

    def cuDeviceGetAttribute(self, name, device):
        return 0, {"MAJOR": self.capability[0], "MINOR": self.capability[1]}.get(name.rpartition("_")[2], 1)

    def cuMemAlloc(self, size):
        self.allocated.add(address := next(self._addresses))
        return 0, address

    def cuMemFree(self, address):
        self.allocated.remove(address)

    def cuStreamIsCapturing(self, stream):
        return 0, self.capture

    def cuStreamGetCaptureInfo_v2(self, stream, state, number, graph, *rest):
        number._obj.value = graph._obj.value = self.capture

    def cuUserObjectCreate(self, token, word, destructor, *rest):
        self.marks.append(lambda: destructor(word))

    def cuGraphRetainUserObject(self, *arguments):
        return 0


class Streaming(Library):
    module, ordinal, allocates = "torch", 0, True

    def stream(self):
        return STREAM


@pytest.fixture
def driver(monkeypatch):
    def forget():
        for cached in loading.load_driver, loading.primary_context, devices.cuda_device, devices.has_gpu:
            cached.cache_clear()

    fake = Driver()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cuda.bindings", SimpleNamespace(driver=fake))
        patch.setitem(sys.modules, "cupy", None)
        patch.setattr(devices, "_opened", {})
        for module in capture, loading:
            patch.setattr(module, "driver_library", lambda: fake)
        for name in "gpu_count", "gpu_available":
            patch.setattr(gpu, name, lambda: 1)
        forget()
        yield fake
    forget()


@pytest.mark.parametrize(
    ("fault", "message"), [({"capability": (7, 0)}, "7.0, but 7.5 is needed"), ({"version": 12040}, "CUDA 12.4")]
)
def test_what_needs_no_gpu_works_beside_one_that_cannot_be_used(fault, message, driver, tmp_path, monkeypatch):
    vars(driver).update(fault)
    monkeypatch.setenv("FRACTALNB_SCHEDULES", str(tmp_path))
    program, x = ft.program(lambda x: 2 * x), np.ones(2, np.float32)
    assert program.on("emulator")(x).tolist() == [2, 2]
    assert main(["show", "rnn_cell", "--stage", "kernel"]) == main(["lesson", "1"]) == 0
    with pytest.raises(ft.DeviceError, match=message):
        program(x)


def test_the_uploads_of_a_graph_are_freed_by_the_first_call_after_its_end(driver):
    device, library = gpu.CudaDevice(0), Streaming()
    for driver.capture in 1, 2, 3:
        device.stream_of(library).upload(np.zeros(100, np.uint8))
    driver.marks[0]()
    device.stream_of(library)
    assert (len(driver.allocated), device.pool.live) == (2, 200)
    driver.capture = 0
    driver.marks[2]()
    device.stream_of(library)
    assert (len(driver.allocated), device.live_bytes()) == (1, 100)
    assert "cuCtxSynchronize" not in driver.calls


def test_work_outside_a_capture_is_refused_before_the_driver_hears_of_it(driver, monkeypatch):
    device = gpu.CudaDevice(0)
    array = DeviceArray(1 << 40, (2,), "float32", None, None, device.library)
    capturing = SimpleNamespace(is_initialized=lambda: True, is_current_stream_capturing=lambda: True)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=capturing))
    other = Streaming()
    other.module = "cupy"
    driver.calls.clear()
    for work in lambda: device.stream_of(other), lambda: device.stream_of(device.library), lambda: device.allocate(4):
        with pytest.raises(ft.DeviceError, match="PyTorch is capturing"):
            work()
    assert driver.calls == []
    with pytest.raises(ft.DeviceError, match="being captured"):
        array.numpy()
    driver.capture = 1
    assert device.stream_of(Streaming()).capturing


def test_a_call_waits_for_a_library_that_may_take_its_arrays_back(driver):
    device, library = gpu.CudaDevice(0), Library()
    array = DeviceArray(1 << 40, (2,), "float32", None, None, library)
    for library.reclaims in True, False:
        driver.calls.clear()
        device.give_back([array])
        assert ("cuStreamSynchronize" in driver.calls, bool(device._held)) == (library.reclaims, not library.reclaims)


def test_an_amended_launch_is_what_packing_it_anew_gives():
    parameters = Parameter("x", np.dtype("float32")), *(Parameter(name, np.dtype("int32"), False) for name in "ab")
    kernel = LoadedKernel(Kernel("k", "", parameters, 256, "sm_90", tensor_maps=1), None, 1)
    first, second = (kernel.pack(3, STREAM, [1 << 40, step, -1], [b"m" * 128]) for step in (70_000, 5))
    assert amended(first, 1, 5) == second != first
