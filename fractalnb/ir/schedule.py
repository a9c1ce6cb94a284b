"""The choices that change a program's speed and never its meaning."""

from __future__ import annotations

from dataclasses import dataclass, fields

from fractalnb.data.errors import ProgramError

CHOICES: dict[str, tuple[object, ...]] = {
    "launch": (None, "persistent", "pinned", "stepped"),
    "instruction": (None, "fma", "mma", "wgmma"),
    "rows": (None, 4, 8, 16, 32, 64, 128),
    "columns": (None, 32, 64, 128, 256),
    "slots": (None, 2, 3, 4, 5, 6, 7, 8),
    "pairs": (None, True, False),
    "fuse": (True, False),
    "pack": (True, False),
    "wavefront": (True, False),
    "rings": (True, False),
    "chains": (True, False),
    "row_stages": (True, False),
    "sweeps": (True, False),
    "chunked_scans": (True, False),
    "online_reductions": (True, False),
    "parallel_scans": (True, False),
    "checkpoints": (True, False),
    "split_reductions": (True, False),
    "overlap": (True, False),
    "bundle": (True, False),
    "coalesce": (True, False),
    "shared_tiles": (True, False),
    "register_tiles": (True, False),
    "vectors": (True, False),
    "double_buffer": (True, False),
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Schedule:
    """Choices that change a program's speed, and never its meaning. Pass one as `program.on(..., schedule=)`.

    The defaults are meant to be fast, so set a field only to tune or to see what a technique gains. The compiler
    chooses the value of a field that is None. A tile size that an instruction or the shared memory cannot hold is
    moved to the nearest one that it can.

    >>> ft.Schedule(rows=64, wavefront=False)
    Schedule(rows=64, wavefront=False)
    """

    # The comment above each field is its entry in docs/reference.md.

    # How a recurrence is launched. "stepped" launches the kernel once for each step of its wavefront. "persistent"
    # launches it once, and blocks take tasks in order. "pinned" is persistent and weight-stationary: each block has a
    # fixed list of tasks and, with wgmma, keeps their weights in shared memory if they fit.
    launch: str | None = None
    # The instruction for products. "fma" keeps them off the tensor cores, and "mma" keeps them off Hopper's "wgmma".
    instruction: str | None = None
    # The rows of a product's tile.
    rows: int | None = None
    # The columns of a product's tile, for all its accumulators together.
    columns: int | None = None
    # The slots of the pipeline: how many tiles of operands are on their way to the tensor cores at one time.
    slots: int | None = None
    # How many layers of a stack run at one time. Few enough keep their weights in the L2 cache.
    band: int | None = None
    # On Hopper, two blocks with different rows form a cluster, which loads its weights once for both.
    pairs: bool | None = None
    # Values stay in registers between operations.
    fuse: bool = True
    # Independent list elements that use the same weights become the rows of one tiled product.
    pack: bool = True
    # A cell runs as soon as its inputs are ready, and not in the program's order.
    wavefront: bool = True
    # States are kept in rolling buffers, and a recurrence stores over values that it no longer needs.
    rings: bool = True
    # A product stays on the chip for the products, and the reduction over a list, that read it.
    chains: bool = True
    # A team of threads holds a row, and computes its reductions and the work around them in one kernel.
    row_stages: bool = True
    # One warp fills a table whose cells need their neighbours, as in edit distance, along its diagonals.
    sweeps: bool = True
    # A linear recurrence with a matrix state goes by chunks of tokens, as matrix products.
    chunked_scans: bool = True
    # A reduction over all pairs of two lists, such as attention, goes tile by tile in one pass.
    online_reductions: bool = True
    # An affine or associative scan runs in parallel along its list, if its rows are too few to fill the GPU.
    parallel_scans: bool = True
    # How many steps of a parallel scan one task takes.
    scan_chunk: int | None = None
    # A gradient keeps a large state only at checkpoints, and computes the states between them again.
    checkpoints: bool = True
    # Many blocks share a long reduction that has few results.
    split_reductions: bool = True
    # One tile's epilogue runs while the tensor cores work on the next tile.
    overlap: bool = True
    # Cells of one step of a wavefront share a tile, if each has few rows and all have the same weights.
    bundle: bool = True
    # In a product, neighbouring threads take neighbouring columns, so that their loads coalesce. The next four fields
    # need this one, and tensor cores need all five.
    coalesce: bool = True
    # A block loads each tile of an operand once, into shared memory. The next three fields need this one.
    shared_tiles: bool = True
    # Each thread computes several results. Without it, a tile is a square of side `rows`. The next two need this one.
    register_tiles: bool = True
    # Operands move 16 bytes at a time, and neighbouring threads use different banks of shared memory.
    vectors: bool = True
    # The next tiles of the operands load while the current ones are multiplied.
    double_buffer: bool = True

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                allowed = ", ".join(map(repr, choices))
                raise ProgramError(f"Schedule({name}={getattr(self, name)!r}): {name} must be one of {allowed}")
        for name, count in (("band", self.band), ("scan_chunk", self.scan_chunk)):
            if count is not None and not (isinstance(count, int) and 1 <= count < 1 << 31):
                raise ProgramError(f"Schedule({name}={count!r}): {name} must be a positive integer or None")

    def __repr__(self) -> str:
        chosen = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        return f"Schedule({', '.join(f'{name}={getattr(self, name)!r}' for name in chosen)})"
