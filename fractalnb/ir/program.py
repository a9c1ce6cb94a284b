"""The program IR: what tracing yields, and what the reference interpreter runs literally.

Trees are gone (a list of pairs is two lists), and so are weak types: every conversion is an `astype`.

Tensor operations
    constant                        value: a NumPy array or a FractalTensor on the host
    <a name in POINTWISE>(x, ...)   operands share one dtype (but for `where`'s condition) and broadcast as in NumPy
    astype(x)                       to the result's dtype; float to integer truncates and saturates, NaN gives 0
    broadcast(x), reshape(x)        to the result's shape
    permute(x)                      axes
    slice(x)                        starts, steps: one of each for every axis; the counts are the result's shape
    concat(x, ...)                  axis
    dot(a, b)                       [*batch, m, k] by [*batch, k, n], one dtype; half types accumulate in float32,
                                    which may also be the result's dtype
    reduce_tensor(x)                kind: sum, max, min or argmax; axes: sorted, dropped from the shape (argmax: one)
    complex(a, b), real(z), imag(z) only a trace has complex variables, and it only moves and sums them. The pass
                                    `split_complex` makes two real ones of each.

Parallel patterns
    map(xs, ...)                    region (x, ...) -> (y, ...); the lists are checked to have one length
    scan(state, ..., xs, ...)       states: how many operands are states; reverse; region (state, ..., x, ...) ->
                                    (state, ..., y, ...); the results are the last states, then the lists of `y`.
                                    The lists are checked as in `map`, and lists in a state to keep their lengths.
                                    With `offsets`, it only adds up lengths, and gives the total before each.
    loop(state, ..., xs, ...)       a scan that no rewrite may take for one. grows: a Growth for each state whose lists
                                    get longer. until: its one list is `steps`, and it ends after the first step whose
                                    first `y` is true; endless: the user gave no limit, so to reach one is a fault.
    same_length(xs, ...)            no results: a fault unless the lengths are equal

Each list operation, such as `index`, `join` or `filter`, is described by its class in `fractalnb.operations`.

For gradients
    pullback(x, ..., y, ..., dy, ...)   the cotangent of each `x`, given one for each `y` that was computed from them.
                                    cotangents: the names of the `dy`; with none, that of the one `y` is 1. The pass
                                    `differentiate` replaces it, so no back end sees it.
    cotangent(y)                    a value with the lengths of the result `y`. The caller gives its numbers once it has
                                    the first `early_results` results, and the call then goes on to the rest.
    custom(y, ..., y, ..., x, ..., c, ..., r, ...)   each `y`, of which the second set is taken where a gradient passes.
                                    inputs: how many `x` there are; closed: how many `c`, which the `y` also come from,
                                    but which can get no gradient. backward: a block from each residual `r` and the
                                    cotangents of the results to those of the `x`; or a function of the language that
                                    takes the results too, after the residuals. No back end sees it.

For the reference alone
    print(x, ...)                   no results; text: a format; structure: the tree of its positional and named values;
                                    known: the leaves of that tree, with None for each `x`

For the programs that rewrites derive
    blocks(xs)                      reverse, fill: tensors of consecutive elements, the last filled up. The first axes
                                    of the elements become list levels around them, as the result's type says.
    unblock(blocks, like)           reverse: the inverse, with as many elements as the list `like`
    inverted(x, lower)              `x`, which is the inverse of `I - lower` for a strictly lower triangular matrix
    solved(u, r, lower, inverse)    `u`, which is `r @ inverse.T` for that inverse; pieces
    approximated(x, rounded)        `x`, for which the backward pass may take `rounded`
    pairs(x, ...)                   pairs: the reductions over all pairs of two lists; see `transform.pairs.form`.
                                    `operations.tiling` has the operations of the loops that replace it.

Some attributes change no result, only the gradient or the speed
    associative                     a scan's function takes two elements, and may be regrouped
    on_host                         the host launches the steps of this scan in turn. They are the "pieces" of a scan
                                    with checkpoints, or the "layers" around one
    large_state                     this scan goes through one of those pieces
    crosswise                       this scan's step sums along several axes of its state
    stored                          the list is worth a copy in one piece
    inlined                         it is a part of its readers' expressions, and is never stored
    frozen                          no gradient flows through the statement
    recomputed                      its results are not kept for the backward pass
    strict                          a maximum gives nothing to an operand that ties, and a logarithm nothing to a zero
    transparent                     a `where` passes its whole cotangent on, whichever side it chose
    kept                            its result is kept for the backward pass, though it is cheap
    derived                         a rewrite wrote this loop, whose values are small matrices. The backward pass
                                    computes them again, and has no guards against NaN. If it says "staged", the tensor
                                    cores may take its products, so one task can go through its body. If it says
                                    "tiles" or "pieces", it goes through the columns of a reduction over pairs.
    unstored                        the elements of this map are computed where they are read
    checks_only                     this map stays only for the faults that it may raise
    pieces                          the tensor cores may take each operand of this `dot`, and its cotangent, as a sum
                                    of that many bfloat16
    form                            what a rewrite has found here, in words
    guard                           the statement only keeps a zero cotangent from becoming NaN, or checks a count
    slow                            why the statement missed its fast form, as a sentence for the user. The pass that
                                    refused writes it, and `explain` shows it at the statement's line.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fractalnb.ir.skeleton import Block, Location


@dataclass(frozen=True)
class Type:
    """A tensor, inside one list level for each entry of `lengths`: a number if it is known while tracing."""

    dtype: np.dtype
    shape: tuple[int, ...] = ()
    lengths: tuple[int | None, ...] = ()

    @property
    def depth(self) -> int:
        return len(self.lengths)

    @property
    def element(self) -> Type:
        return replace(self, lengths=self.lengths[1:])

    def listed(self, length: int | None = None) -> Type:
        """The type of a list of such values."""
        return replace(self, lengths=(length, *self.lengths))

    def __str__(self) -> str:
        leaf = self.dtype.name + (f"[{', '.join(map(str, self.shape))}]" if self.shape else "")
        return "list of " * self.depth + leaf


class Level(NamedTuple):
    """One list level of an argument. The outermost is 0."""

    argument: int
    level: int


class Growth(NamedTuple):
    """Each step puts `added` elements at the end of every list on that `level` of that `state`."""

    state: int
    level: int
    added: int


@dataclass(eq=False)
class Function:
    """A traced program. The parameters of `body` are named after the arguments, as `xss` or `weights[0]`."""

    name: str
    body: Block[Type]
    location: Location | None = None
    measured: bool = False  # lengths that follow from data are measured by a run, and not planned at their bounds
    equal_levels: dict[Level, Level] = field(default_factory=dict)  # the host has found each equal to an earlier one
    assumed_levels: tuple[tuple[Level, Level], ...] = ()  # a rewrite holds only if these are equal
    lists: int | None = None  # no argument has more innermost lists, if that is known and decides something
    early_results: int = 0  # see `cotangent`
    printing: Function | None = field(default=None, init=False)  # itself with its `print` statements, if it had any
    trace: Function | None = field(default=None, init=False)  # what it was made from. A changed copy has none.
