"""Tile size against occupancy: a sweep over sizes of tile, the lesson's or the reader's own."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass

from fractalnb.cli.lesson.ladder import measurement_figures
from fractalnb.cli.lesson.occupancy import WARP, Occupancy, occupancy
from fractalnb.cli.lesson.section import Section, Setting
from fractalnb.cli.page import Grid, Heading, Part
from fractalnb.cuda.device import dispatching
from fractalnb.cuda.printer.plain import KERNEL_NAME
from fractalnb.data.errors import DeviceError
from fractalnb.emulator.limits import STATIC_SHARED_LIMIT
from fractalnb.failures import UsageError
from fractalnb.ir.schedule import Schedule
from fractalnb.isa.targets import find_target
from fractalnb.ladder.kernels import Plain, plain_kernel
from fractalnb.ladder.sized import sized_kernel
from fractalnb.ladder.timing import Measurement

Size = tuple[int, int, int]  # rows, columns, depth

_SWEEPS = {
    "Larger tiles, with one element for each thread": (
        ("4", "8", "16", "32"),
        "With one element for each thread, 32 x 32 is the end, since a block has at most 1024 threads.",
    ),
    "Deeper steps along k": (
        ("8x8x32", "8x8x128", "8x8x512"),
        "A deeper step passes fewer barriers, but has no more reuse. Its tiles soon fill the shared memory, and then "
        "fewer blocks fit.",
    ),
    "Register tiles, with several elements for each thread": (
        ("64", "128"),
        "Occupancy is a means, not an end. A thread with a register tile has much independent work of its own, so a "
        "few such warps keep a processor busier than many plain ones.",
    ),
}
_HEADER = ("tile", "depth", "threads", "reuse", "shared\nbytes", "registers", "blocks", "warps", "limited\nby")
_MOST_REGISTERS = 255


def parse_size(word: object) -> Size:
    """From `16`, `32x64` or `16x16x128`. A square of up to 32 is as deep as it is wide, and others are 16 deep."""
    sides = re.split(r"\s*[xX\N{MULTIPLICATION SIGN}]\s*", str(word).strip())
    if len(sides) > 3 or not all(side.isdecimal() and 0 < int(side) < 10**6 for side in sides):
        raise UsageError(
            f"{word!r} is no size of tile. Give a side, ROWSxCOLUMNS or ROWSxCOLUMNSxDEPTH, as in 16x16x64."
        )
    rows, columns, *depth = map(int, sides * 2 if len(sides) == 1 else sides)
    return rows, columns, depth[0] if depth else rows if rows == columns <= 32 else 16


@dataclass(frozen=True)
class TileSize:
    tile: str
    depth: int
    threads: int
    reuse: float  # multiply-adds that each loaded element takes part in
    shared_bytes: int
    registers: int | None
    occupancy: Occupancy
    measurement: Measurement | None
    refusal: str = ""  # why no GPU can run it

    def row(self, timed: bool) -> list[str]:
        held, bound = self.occupancy, "" if self.registers or self.refusal else "<= "
        cells = [self.tile, str(self.depth), str(self.threads), f"{self.reuse:.3g}", f"{self.shared_bytes:,}"]
        cells += [str(self.registers or "?"), f"{bound}{held.blocks}", f"{held.warps}/{held.most_warps}", held.limit]
        return cells + [f"{self.measurement.milliseconds:.4g}" if self.measurement else ""] * timed


def _registers(kernel: Plain, target: str) -> int | None:
    try:
        return dispatching.assemble_for_matrices(dispatching.define(kernel.source, KERNEL_NAME), target).registers
    except DeviceError:  # there is no compiler
        return None


def tile_size(size: Size, setting: Setting) -> TileSize:
    rows, columns, depth = size
    own = rows == columns == depth and rows in (4, 8, 16, 32)  # rung 3 itself can have these
    kernel = plain_kernel(Schedule(register_tiles=False, rows=rows)) if own else sized_kernel(*size)
    threads, shared, totals = kernel.layout.threads, kernel.shared_bytes, -(-rows * columns // kernel.layout.threads)
    facts = f"{rows}x{columns}", depth, threads, 2 * rows * columns / (rows + columns), shared
    if shared > STATIC_SHARED_LIMIT or totals > _MOST_REGISTERS:
        limit, why = "registers", f"a thread has {_MOST_REGISTERS} registers at most, and would need {totals:,} totals"
        if shared > STATIC_SHARED_LIMIT:
            limit, why = "shared", f"a block's shared arrays can have {STATIC_SHARED_LIMIT:,} bytes at most"
        nothing = Occupancy(0, 0, find_target(setting.target).resident_warps, limit)
        return TileSize(*facts, None, nothing, None, f"{rows}x{columns}x{depth} does not fit: {why}.")
    measured = setting.stopwatch.measure(kernel) if setting.stopwatch else None
    registers = measured.registers if measured else _registers(kernel, setting.target)
    held = occupancy(setting.target, threads, shared, registers)
    if measured and measured.resident_blocks not in (None, held.blocks):  # a GPU that is newer than the table
        blocks = measured.resident_blocks or 0
        held = Occupancy(blocks, blocks * -(-threads // WARP), held.most_warps, "driver")
    return TileSize(*facts, registers, held, measured)


def tiles_section(setting: Setting, words: Sequence[object] = ()) -> Section:
    sweeps = {"Your sizes": (words, "")} if words else _SWEEPS
    asked = {title: [*map(parse_size, sizes)] for title, (sizes, _) in sweeps.items()}
    gpu, timed = find_target(setting.target), bool(setting.stopwatch)
    parts: list[Part] = [
        Heading("Tile size against occupancy"),
        "A larger tile uses each loaded element more often: that is its reuse. But it takes more threads, shared "
        "memory and registers, so fewer blocks fit on a processor at one time. Occupancy is how many warps of 32 "
        "threads they have together, and it matters because some warps can run while others wait for memory.",
        f"A processor of {gpu.name} holds at most {gpu.resident_blocks} blocks, {gpu.resident_warps * WARP:,} threads, "
        f"{gpu.shared_per_processor:,} bytes of shared memory and 65,536 registers. The last column says which of "
        "these runs out first.",
    ]
    sizes: list[TileSize] = []
    for title, (_, remark) in sweeps.items():
        swept = [tile_size(size, setting) for size in asked[title]]
        rows = [size.row(timed) for size in swept]
        parts += [Heading(title, 2), Grid([*_HEADER, *["ms"] * timed], rows, numbers=(*range(1, 8), 9))]
        parts += filter(None, [*(size.refusal for size in swept), remark])
        if times := {f"{s.tile}x{s.depth}": s.measurement.milliseconds for s in swept if s.measurement}:
            parts.append(f"The fastest of these is {min(times, key=times.__getitem__)}.")
        sizes += swept
    if setting.stopwatch:
        source = f"Blocks are the driver's figures, and times are measurements at size {setting.stopwatch.size}."
    elif all(size.registers or size.refusal for size in sizes):
        source = f"Registers are the compiler's count for {setting.target}, and blocks follow from the limits above."
    else:
        source = (
            f"Blocks are estimates: upper bounds for {setting.target} that leave registers out. Counting those takes "
            "the CUDA compiler, but no GPU: install the cuda13 extra."
        )
    more = "" if words else "\nTo try your own sizes: fractalnb lesson tiles 24 32x64 16x16x256"
    parts.append(f"Reuse and shared bytes are counts. {source}{more}")
    found = [dataclasses.asdict(size) | {"measurement": measurement_figures(size.measurement)} for size in sizes]
    return Section(parts, {"tiles": found}, all(size.measurement.ok for size in sizes if size.measurement))
