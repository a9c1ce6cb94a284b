"""Kernel source to PTX, and PTX to machine code. Neither step needs a GPU."""

from __future__ import annotations

import ast
import re
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from fractalnb.cuda.compile.assembler import MISSING_EXTRA, Assembled, assemble
from fractalnb.cuda.compile.preparation import prepare
from fractalnb.data.errors import DeviceError
from fractalnb.ir.launch import Kernel
from fractalnb.isa.instructions import TENSOR_MAP_BYTES, TENSOR_MAPS_PARAMETER
from fractalnb.isa.targets import find_target

__all__ = ["Assembled", "assemble", "compile_ptx", "entry_name"]


def entry_name(kernel: Kernel) -> str:
    """The kernel's name in its PTX and its cubin."""
    return "fractalnb_" + re.sub(r"\W", "_", kernel.name, flags=re.ASCII)


def compile_ptx(kernel: Kernel) -> str:
    """The PTX of `kernel`, for its target."""
    find_target(kernel.target)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Numba's are about code that the user did not write
        try:
            from fractalnb.cuda.intrinsics import binding
        except (ImportError, OSError) as error:
            raise DeviceError(f"{MISSING_EXTRA} ({error})") from None
        try:
            text = binding.compile_function(_define(kernel), kernel)
        except Exception as error:
            raise _explain(kernel, error, binding.MISUSE_MARK) from None
    return _finish(kernel, text)


def _file_name(kernel: Kernel) -> str:
    return f"<kernel {kernel.name}>"


def _define(kernel: Kernel) -> Callable[..., None]:
    tree = prepare(ast.parse(kernel.source, _file_name(kernel)))
    scope: dict[str, Any] = {"__name__": __name__}
    exec(compile(tree, _file_name(kernel), "exec", dont_inherit=True), scope)
    if kernel.name not in scope:
        raise NameError(f"its source defines no function {kernel.name}")
    return getattr(scope[kernel.name], "py_func", scope[kernel.name])  # type: ignore[no-any-return]


def lacks_compiler(error: Exception) -> bool:
    return type(error).__name__ in ("NvvmSupportError", "DynamicLibNotFoundError") or "Missing libdevice" in str(error)


def _explain(kernel: Kernel, error: Exception, mark: str) -> DeviceError:
    """A short error, with the kernel's line, for one that came out of Numba."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    if lacks_compiler(error):
        return DeviceError(f"{MISSING_EXTRA} ({text.strip().splitlines()[0]})")
    misuse = re.search(f"{mark}(.*)", text)
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("Failed in ")]
    cause = misuse[1] if misuse else f"{type(error).__name__}: {' '.join(lines[:3])}"
    source, line = kernel.source.splitlines(), _line_of(error, _file_name(kernel))
    if 0 < line <= len(source):
        cause += f"\n  line {line}: {source[line - 1].strip()}"
    return DeviceError(f"the kernel {kernel.name} does not compile for {kernel.target}: {cause}")


def _line_of(error: Exception, file_name: str) -> int:
    """The kernel's line at fault, or 0. Often the error lacks it, but the object that was being typed has it."""
    owners = [error, *(frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))]
    places = [getattr(owner, "__dict__", {}).get("loc") for owner in owners]
    lines = [place.line for place in places if place is not None and getattr(place, "filename", "") == file_name]
    return int(lines[-1]) if lines else 0


def _finish(kernel: Kernel, text: str) -> str:
    """Make the changes to the PTX that Numba has no words for."""
    entry = re.search(r"\.entry\s+([\w$]+)", text)
    assert entry is not None
    # Numba's names hold a counter, which would make the text depend on what was compiled before.
    text = re.sub(r"^.*NumbaEnv.*\n", "", text, flags=re.MULTILINE).replace(entry[1], entry_name(kernel))
    if re.search(r"\b(wgmma|setmaxnreg|multicast)[.:]", text):
        text = re.sub(r"^\.target sm_90\b", ".target sm_90a", text, flags=re.MULTILINE)
    # An acquiring load empties the processor's L1 cache, under every other warp too. So where PTX has a fence that only
    # acquires, a wait spins on relaxed loads and acquires once. A fence that also releases costs more than that saves.
    version = re.search(r"^\.version (\d+)\.(\d+)", text, re.MULTILINE)
    if version and (int(version[1]), int(version[2])) >= (8, 7) and find_target(kernel.target).capability >= (9, 0):
        text = re.sub(r"(bra DONE; AGAIN: ld)\.acquire(.*bra AGAIN;)", r"\1.relaxed\2 fence.acquire.gpu;", text)
    # Dynamic shared memory is declared with its dtype's alignment, but is read as vectors.
    text = re.sub(r"(\.extern \.shared \.align) [1248] ", r"\1 16 ", text)

    used = [int(offset) // TENSOR_MAP_BYTES for offset in re.findall(r", maps, (\d+);", text)]
    if used and max(used) >= kernel.tensor_maps:
        raise DeviceError(f"the kernel {kernel.name} uses tensor map {max(used)}, but has {kernel.tensor_maps}")
    if kernel.tensor_maps:
        maps = f".param .align 64 .b8 {TENSOR_MAPS_PARAMETER}[{kernel.tensor_maps * TENSOR_MAP_BYTES}]"
        separator = "," if kernel.parameters else ""
        text = re.sub(r"(\.entry\s+\w+\([^)]*?)\s*\)", rf"\1{separator}\n\t{maps}\n)", text, count=1)
    return text + "\n"
