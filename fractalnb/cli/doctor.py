"""`fractalnb doctor`: what is installed, what it runs on, and whether a kernel works."""

from __future__ import annotations

import argparse
import json
import platform
import tempfile
from importlib import metadata

import numpy as np

import fractalnb as ft
from fractalnb.cli.rendering import print_pairs
from fractalnb.cuda.device.gpu import gpu_count
from fractalnb.data.disk_cache import CACHE_ADVICE, cache_folder
from fractalnb.data.driver import INSTALL_HINT, checked, load_driver
from fractalnb.failures import describe_failure
from fractalnb.runtime.devices import cuda_device

_REQUIRED = ("fractalnb", "numpy", "numba", "llvmlite")
_OPTIONAL = ("numba-cuda", "cuda-bindings", "pyarrow", "safetensors", "torch", "jax")


def main(options: argparse.Namespace) -> int:
    """Having no GPU is no fault. Having one that cannot be used is."""
    found = {"python": f"{platform.python_version()} on {platform.system()} {platform.machine()}"}
    found |= {name: _version(name) or "not installed" for name in (*_REQUIRED, *_OPTIONAL)}
    backends, healthy = ["cpu", "emulator"], True
    try:
        device, driver = cuda_device(), checked(load_driver().cuDriverGetVersion(), "query the driver")
        found["gpu"] = (
            f"{device.name}, {device.processors} processors, a driver for CUDA {driver // 1000}.{driver % 1000 // 10}"
        )
        found["target"] = device.target
        backends.append("cuda")
    except ft.DeviceError as error:
        healthy = not gpu_count()
        found["gpu"] = (
            f"none was found. A GPU needs its driver, and the CUDA extra. {INSTALL_HINT}" if healthy else str(error)
        )
        found["target"] = "sm_90, on the emulator"
    found["cache"], writable = _cache()
    verdicts = {backend: _try(backend) for backend in backends}
    found |= {backend: verdict or "a small kernel ran, and was right" for backend, verdict in verdicts.items()}
    healthy = healthy and writable and not any(verdicts.values())
    if options.json:
        print(json.dumps(found | {"ok": healthy}))
    else:
        print_pairs(found.items())
    return int(not healthy)


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _cache() -> tuple[str, bool]:
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(4096))
        sizes = [path.stat().st_size for path in folder.glob("*/*") if path.is_file()]
    except OSError as error:
        return f"{folder} cannot be written ({error.strerror}). {CACHE_ADVICE}", False
    return f"{folder}, {len(sizes)} entries, {sum(sizes) / 2**20:.1f} MiB", True


def _try(backend: str) -> str | None:
    """What went wrong, if anything did."""

    def running_sums(xs: ft.FractalTensor) -> ft.FractalTensor:
        return ft.scan(lambda total, x: total + x, xs, 0)

    try:
        found = ft.program(running_sums).on(backend)(ft.from_dense(np.arange(5, dtype=np.int32), 1)).to_lists()
    except Exception as error:
        return describe_failure(error)
    return None if found == [0, 1, 3, 6, 10] else f"a small kernel gave a wrong result: {found}"
