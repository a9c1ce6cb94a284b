"""One benchmark, ready to time, and the random numbers that it is made of."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fractalnb.data.constructors import from_dense, from_lengths
from fractalnb.data.device_array import DeviceArray, as_device_array
from fractalnb.data.dtypes import BFLOAT16
from fractalnb.data.errors import DeviceError
from fractalnb.data.fractal import FractalTensor

LONG = 8192, 6000, 5000, 4096, 3500, 3000, 2000, 980  # the lengths of long lists, 32,768 tokens in all
SHORTER = tuple(length // 4 for length in LONG) * 2  # 16,384 tokens


@dataclass
class Peer:
    """What a user would run instead. A PyTorch call is timed as a CUDA graph, and a JAX one as it was compiled."""

    call: Callable[[], Any]
    leaves: Callable[[Any], Any] = lambda result: result  # what `call` returned, as our results' leaves in order
    jax_bytes: int | None = None  # for a JAX call, the memory that its compiler set aside
    form: str = ""  # which of several ways to write it this is
    ours: tuple[Callable[..., Any], Case] | None = None  # if it is another row of ours, whose results are unlike
    capturable: bool = True  # if not, it may count the sum of its kernels' own times, which a graph would come near
    comparable: bool = True  # if not, it only moves a like amount of data, and its result is not compared with ours


@dataclass
class Exact:
    """What takes the place of the reference, if even one row is too much for that."""

    results: Callable[..., Sequence[np.ndarray]]  # the numbers of each in float64, from the arguments on the host
    tolerance: float  # of any number, relative to the largest of its result
    follows: bool = False  # whether each choice rests on those before it, so that `results` is given ours as `found`


@dataclass
class Case:
    """Our arguments, the peer on the same numbers, and the least work that either must do."""

    arguments: tuple[Any, ...]
    peer: Callable[[], Peer | list[Peer]]  # builds the peer, or several forms of it, of which the quickest counts
    operations: int
    steps: int = 1  # the longest chain of dependent cells that cannot stay in one block
    fresh: Callable[[], tuple[Any, ...]] | None = None  # arguments with lengths that no call has seen
    constants: dict[str, Any] = field(default_factory=dict)  # the program's keyword-only arguments
    # If the reference can afford only a `part` of the rows: the arguments and results with rows. Others sum over them.
    by_row: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    part: Callable[[FractalTensor], Any] = lambda value: value[-1:]
    exact: Exact | None = None
    checked_rows: int = 4  # how many the reference runs

    def peers(self) -> list[Peer]:
        return built if isinstance(built := self.peer(), list) else [built]

    def next_arguments(self) -> tuple[Any, ...]:
        return self.fresh() if self.fresh else self.arguments


class Numbers:
    """Draws PyTorch tensors on one device, always the same ones. Floats have the row's dtype by default."""

    def __init__(self, dtype: str, device: str) -> None:
        import torch

        self.dtype, self.device = dtype, device
        self._torch, self._generator = torch, torch.Generator(device).manual_seed(0)

    def normal(
        self, *shape: int, scale: Any = 1.0, mean: Any = 0.0, dtype: str = "", then: Callable[[Any], Any] | None = None
    ) -> Any:
        """`scale` and `mean` are numbers, or NumPy arrays that broadcast. `then` maps the draw, still in float32."""
        torch = self._torch
        drawn = torch.randn(shape, generator=self._generator, device=self.device)
        scale, mean = (torch.as_tensor(x, dtype=torch.float32, device=self.device) for x in (scale, mean))
        drawn.mul_(scale).add_(mean)
        return (then(drawn) if then else drawn).to(getattr(torch, dtype or self.dtype))

    def integers(self, count: int, stop: int, least: int = 0) -> Any:
        torch = self._torch
        return torch.randint(least, stop, (count,), generator=self._generator, device=self.device, dtype=torch.int32)

    def ours(self, tensor: Any) -> Any:
        """A tensor on the GPU is an argument as it is. One on the host has to become a NumPy array."""
        return tensor if tensor.is_cuda else _numpy(tensor)

    def place(self, array: np.ndarray) -> Any:
        if self.device == "cpu":
            return array
        memory = self._torch.tensor(array.reshape(-1).view(np.uint8), device=self.device)
        return as_device_array(memory.view(getattr(self._torch, array.dtype.name)).view(array.shape))

    def layers(self, *tensors: Any) -> tuple[FractalTensor, ...]:
        return tuple(from_dense(self.ours(tensor), depth=1) for tensor in tensors)

    def sequences(self, tensor: Any, lengths: Any) -> FractalTensor:
        return from_lengths(self.ours(tensor), lengths)


class Blanks(Numbers):
    """Arrays with a type and no memory, which is enough to compile for them."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def normal(
        self, *shape: int, scale: Any = 1.0, mean: Any = 0.0, dtype: str = "", then: Callable[[Any], Any] | None = None
    ) -> DeviceArray:
        return DeviceArray(0, shape, dtype or self.dtype, None)

    def integers(self, count: int, stop: int, least: int = 0) -> DeviceArray:
        return self.normal(count, dtype="int32")

    def ours(self, tensor: Any) -> Any:
        return tensor

    def place(self, array: np.ndarray) -> DeviceArray:
        return DeviceArray(0, array.shape, array.dtype, None)


def _numpy(tensor: Any) -> Any:
    return tensor.float().numpy().astype(BFLOAT16) if str(tensor.dtype) == "torch.bfloat16" else tensor.numpy()


def ragged_lengths(batch: int, seed: int | None = 0) -> tuple[int, ...]:
    """Like the lengths of sentences: log-normal, with a median of 22 and at most 128."""
    return tuple(np.clip(np.random.default_rng(seed).lognormal(3.1, 0.7, batch).astype(int), 1, 128).tolist())


def padded(leaves: Any, lengths: Sequence[int]) -> Any:
    """`[longest, batch, *leaf]`, from the leaves of sequences that lie one after another."""
    import torch

    return torch.nn.utils.rnn.pad_sequence(list(leaves.split(list(lengths)))).contiguous()


def jax_peer(function: Callable[..., Any], tensors: Sequence[Any], leaves: Callable[[Any], Any]) -> Peer:
    """`function`, compiled for copies of PyTorch's `tensors` on their device."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes most of the GPU for itself
    try:
        import jax

        device = jax.devices("gpu" if tensors[0].is_cuda else "cpu")[0]
    except (ImportError, RuntimeError) as error:
        raise DeviceError(f"this row's peer needs JAX with CUDA: `pip install 'jax[cuda13]'` ({error})") from None
    arguments = [jax.device_put(_numpy(tensor.cpu()), device) for tensor in tensors]
    compiled = jax.jit(function).lower(*arguments).compile()
    memory: Any = compiled.memory_analysis()
    held = memory.temp_size_in_bytes + memory.output_size_in_bytes
    return Peer(lambda: compiled(*arguments), lambda result: leaves(jax.tree.map(np.asarray, result)), held)
