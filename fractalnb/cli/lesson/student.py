"""A student's file: which function is the kernel, and how it is launched."""

from __future__ import annotations

import ast
import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fractalnb.cli.loading import execute_file
from fractalnb.cuda.printer.plain import KERNEL_NAME
from fractalnb.data.errors import DeviceError, ProgramError
from fractalnb.data.places import file_name
from fractalnb.emulator.host import emulate_probed
from fractalnb.emulator.lanes import MOST_THREADS
from fractalnb.emulator.limits import dimensions
from fractalnb.emulator.machine import Probe
from fractalnb.emulator.names import function_of, python_function
from fractalnb.emulator.report import Report, Unsupported
from fractalnb.failures import UsageError, blaming
from fractalnb.ladder.kernels import UNPROBED
from fractalnb.runtime.devices import usable_gpu
from fractalnb.runtime.program import Program

LAUNCH_NAME = "grid_and_block"
_SIDE_NAMES = ("BLOCK", "BLOCK_SIZE", "THREADS", "TPB", "TILE", "TILE_SIZE")


@dataclass(frozen=True, eq=False)
class Student:
    file: Path
    kernel: Any
    launch: Callable[[int, int], Any]
    guess: str  # how the launch was made up, if the file does not say
    dtype = "float32"

    @property
    def line(self) -> int:
        """That of the kernel's `def`."""
        function = python_function(self.kernel)
        assert function is not None
        return function_of(function).tree.lineno

    @property
    def name(self) -> str:
        return file_name(self.file)

    def grid_and_block(self, m: int, n: int) -> tuple[tuple[int, ...], tuple[int, ...], int]:
        """And the bytes of dynamic shared memory."""
        with blaming(self.file), contextlib.redirect_stdout(sys.stderr):
            given = self.launch(m, n)
        if not isinstance(given, tuple | list) or len(given) not in (2, 3):
            raise ProgramError(f"{self.file.name}: {LAUNCH_NAME}({m}, {n}) must return (grid, block), not {given!r}")
        try:
            return dimensions("grid", given[0]), dimensions("block", given[1]), given[2] if given[2:] else 0
        except DeviceError as error:
            advice = " Round the number of blocks up, as in (n + 31) // 32." * ("at least 1" in str(error))
            raise DeviceError(f"{self.name}: in {LAUNCH_NAME}({m}, {n}), {error}{advice}") from None

    def emulate(self, a: np.ndarray, b: np.ndarray, c: np.ndarray, probe: Probe = UNPROBED) -> Report:
        grid, block, shared_bytes = self.grid_and_block(*c.shape)
        with contextlib.redirect_stdout(sys.stderr):
            return emulate_probed(self.kernel, grid, block, (a, b, c), probe, shared_bytes)


@contextlib.contextmanager
def _compiling_lazily() -> Iterator[None]:
    """`cuda.jit` with a signature compiles at once, which needs a GPU. With none, drop the signature."""
    if usable_gpu():
        yield
        return
    from numba import cuda

    original = cuda.jit

    def jit(function: Any = None, *_: Any, **options: Any) -> Any:
        return original(function, **options) if inspect.isfunction(function) else original(**options)

    cuda.jit = jit
    try:
        yield
    finally:
        cuda.jit = original


def load_student(text: str) -> Student:
    head, colon, tail = text.rpartition(":")
    place, name = (head, tail) if colon and tail.isidentifier() else (text, None)
    file = Path(place).absolute()
    try:
        with blaming(file), contextlib.redirect_stdout(sys.stderr), _compiling_lazily():
            namespace = execute_file(file)
    except ProgramError as error:
        if "Cuda" not in type(error.__cause__).__name__:
            raise
        first, *_, line = str(error).splitlines()
        raise ProgramError(
            f"{first.partition(': ')[0]}: this line needs a GPU\n{line}\n"
            'Put the code that launches the kernel under `if __name__ == "__main__":`.'
        ) from None
    return _launched(file, _find_kernel(file, namespace, name), namespace)


def student_of(kernel: Any, launch: Callable[[int, int], Any] | None) -> Student:
    """A kernel that is already defined, as in a notebook. With no `launch`, its module's is used, or one is guessed."""
    function = python_function(kernel)
    if function is None or not _takes(function, 3):
        raise ProgramError(f"the lesson takes a kernel of three matrices, (a, b, c), not {kernel!r}")
    namespace = function.__globals__ | ({LAUNCH_NAME: launch} if launch else {})
    return _launched(Path(function.__code__.co_filename), kernel, namespace)


def _launched(file: Path, kernel: Any, namespace: dict[str, Any]) -> Student:
    if LAUNCH_NAME not in namespace:
        return Student(file, kernel, *_guess_launch(file, kernel, namespace))
    if not _takes(namespace[LAUNCH_NAME], 2):
        raise ProgramError(f"{file.name}: {LAUNCH_NAME} must be a function of (m, n), the shape of c")
    return Student(file, kernel, namespace[LAUNCH_NAME], "")


def _takes(value: Any, count: int) -> bool:
    try:
        inspect.signature(python_function(value) or value).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


def _find_kernel(file: Path, namespace: dict[str, Any], name: str | None) -> Any:
    functions = {key: value for key, value in namespace.items() if python_function(value)}
    jitted = {
        key: value
        for key, value in functions.items()
        if not inspect.isfunction(value) and not getattr(value, "targetoptions", {}).get("device")
    }
    if not jitted and name is None and any(isinstance(value, Program) for value in namespace.values()):
        raise UsageError(f"{file.name} holds a program, not a numba.cuda kernel. Check it with `fractalnb run`.")
    fitting = [key for key, value in (jitted or functions).items() if _takes(value, 3)]
    if name is None and len(fitting) > 1 and KERNEL_NAME not in fitting:
        raise UsageError(
            f"{file.name} has several kernels: {', '.join(fitting)}. Name one, as in {file.name}:{fitting[0]}."
        )
    name = name or (fitting[0] if len(fitting) == 1 else next(iter(jitted)) if len(jitted) == 1 else KERNEL_NAME)
    if name not in functions:
        raise UsageError(f"{file.name} defines no kernel {name}(a, b, c). `fractalnb lesson starter 1` shows the form.")
    if not _takes(functions[name], 3):
        raise ProgramError(f"{file.name}: {name} must take three matrices, (a, b, c), and read the sizes from .shape")
    return functions[name]


def declared_shapes(kernel: Any) -> Iterator[tuple[str, ast.expr]]:
    """The space, "shared" or "local", and the shape of each array that the kernel itself declares."""
    function = python_function(kernel)
    assert function is not None
    with contextlib.suppress(Unsupported):  # the run will say so
        for node in ast.walk(function_of(function).tree):
            match node:
                case ast.Call(func=ast.Attribute(ast.Attribute(attr="shared" | "local" as space), "array")):
                    shapes = [*node.args, *(keyword.value for keyword in node.keywords if keyword.arg == "shape")]
                    yield from ((space, shape) for shape in shapes[:1])


def _sides(kernel: Any, namespace: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """What may give a block's side: a constant with a usual name, else the rows of a shared tile."""
    yield from ((name, namespace.get(name)) for name in _SIDE_NAMES)
    for space, shape in declared_shapes(kernel):
        match space, shape:
            case "shared", ast.Tuple(elts=[ast.Name(id=name), _]):
                yield name, namespace.get(name)
            case "shared", ast.Tuple(elts=[ast.Constant(value=side), _]):
                yield "shared tile", side


def _guess_launch(file: Path, kernel: Any, namespace: dict[str, Any]) -> tuple[Callable[[int, int], Any], str]:
    """A thread for each element, on a square grid, which covers c whichever axis the kernel takes for its rows."""
    name, given = next((pair for pair in _sides(kernel, namespace) if isinstance(pair[1], int | tuple)), (None, 16))
    if isinstance(given, int) and given**2 > MOST_THREADS:
        raise UsageError(
            f"{file.name} does not say how to launch its kernel, and its {name}, {given}, is too large for the side "
            f"of a square block. Add a function {LAUNCH_NAME}(m, n) that returns (grid, block) for a result of m x n."
        )
    block = dimensions("block", (given, given) if isinstance(given, int) else given)[:2]

    def launch(m: int, n: int) -> Any:
        return tuple(-(-max(m, n) // side) for side in block), block

    return launch, (
        f"The file has no {LAUNCH_NAME}(m, n) that returns (grid, block). So it gets blocks of {block[0]} x {block[1]} "
        f"threads{f', after its {name}' if name else ''}, on a square grid with a thread for each element of c."
    )
