"""A group of stages as one kernel of tile IR."""

from __future__ import annotations

import math

from fractalnb.ir.expression import INDEX
from fractalnb.ir.nest import Nest
from fractalnb.ir.schedule import Schedule
from fractalnb.ir.skeleton import Block, Variable
from fractalnb.ir.stage import Group, Stage
from fractalnb.ir.tile import Tile, TileKernel, TileStage, Tiling, record_fields
from fractalnb.ir.tile_verifier import verify_kernel
from fractalnb.isa.targets import Target
from fractalnb.specialize.analysis.products import weight_axes
from fractalnb.specialize.schedule.chains.stage import StagedChainStage, StreamedChainStage
from fractalnb.specialize.schedule.costs.fma import SharedTiles, shared_tiles
from fractalnb.specialize.schedule.costs.tiling import choose_tilings
from fractalnb.specialize.schedule.costs.wgmma import make_pipeline
from fractalnb.specialize.schedule.forming import FormedStage
from fractalnb.specialize.schedule.loops.stage import LoopStage
from fractalnb.specialize.schedule.outer_sums import OuterStage
from fractalnb.specialize.schedule.rows.stage import RowStage
from fractalnb.specialize.schedule.sources import early_waits, list_sources
from fractalnb.specialize.schedule.sweeps import SweepStage
from fractalnb.specialize.tile.chains.staged.lowering import StagedLowering
from fractalnb.specialize.tile.chains.streamed.kernel import lower_streamed
from fractalnb.specialize.tile.elements import lower_elements
from fractalnb.specialize.tile.evaluation import Task
from fractalnb.specialize.tile.loops.lowering import lower_loop
from fractalnb.specialize.tile.outer_sums.lowering import OuterByFma, OuterByMma, OuterLowering
from fractalnb.specialize.tile.outer_sums.wgmma import OuterByWgmma
from fractalnb.specialize.tile.placement import uneven_axis
from fractalnb.specialize.tile.products.fma import lower_fma
from fractalnb.specialize.tile.products.mma import lower_mma
from fractalnb.specialize.tile.products.sites import PlannedSite
from fractalnb.specialize.tile.products.wgmma import lower_multiply
from fractalnb.specialize.tile.products.wgmma_fetch import lower_gather, lower_stream
from fractalnb.specialize.tile.rows.lowering import lower_rows
from fractalnb.specialize.tile.sweeps import lower_sweep
from fractalnb.specialize.tile.task_loops.dependent import start_early
from fractalnb.specialize.tile.task_loops.plain import TaskLoop, TicketLoop
from fractalnb.specialize.tile.task_loops.warp_specialized import WarpSpecializedLoop

_TASK_LOOP_BYTES = 2048  # the pipeline's alignment, its barriers and the mailboxes
_OUTER_SUMS: dict[str, type[OuterLowering]] = {"fma": OuterByFma, "mma": OuterByMma, "wgmma": OuterByWgmma}


def make_kernel(
    nest: Nest, group: Group, name: str, rows_class: int, schedule: Schedule, target: Target, blocks: int = 1
) -> TileKernel:
    if isinstance(stage := group.stages[0], StreamedChainStage):
        kernel = TileKernel(name, group, target.name)
        loop = lower_streamed(nest, kernel, stage, stage.tiling(group, rows_class, schedule, target))
    else:
        loop = _lower_stages(nest, group, name, rows_class, schedule, target, blocks)
        start_early(loop.kernel)
    loop.build()
    verify_kernel(loop.kernel)
    return loop.kernel


def _lower_stages(
    nest: Nest, group: Group, name: str, rows_class: int, schedule: Schedule, target: Target, blocks: int
) -> TaskLoop:
    tilings = choose_tilings(group, rows_class, schedule, target, blocks)
    kernel = _empty_kernel(name, group, tilings, schedule, target)
    tiles = shared_tiles(tilings)
    kernel.shared = [tile for pair in tiles.values() for tile in pair]
    lowered = {
        stage: TileStage(stage, tiling, _lower(Task(nest, kernel, stage), tiling, tiles))
        for stage, tiling in tilings.items()
        if isinstance(stage, FormedStage) or tiling.instruction != "wgmma"
    }
    # The pipeline takes the shared memory that the other stages leave.
    static = sum(math.prod(tile.type.shape) * tile.type.dtype.itemsize for tile in kernel.shared)
    budget = target.shared_bytes - static - _TASK_LOOP_BYTES
    pipeline = kernel.pipeline = make_pipeline(group, tilings, budget, rows_class, schedule)
    if pipeline:
        kernel.weight_stationary = kernel.persistent and (pipeline.holds_weights or schedule.launch == "pinned")
        loop = WarpSpecializedLoop(kernel)
        kernel.stages = [lowered.get(stage) or _lower_wgmma(nest, loop, stage, tilings[stage]) for stage in tilings]
        return loop
    if layouts := [tiling.layout for tiling in tilings.values() if tiling.layout]:
        kernel.threads = layouts[0].threads
        kernel.blocks_per_processor = min(layout.resident for layout in layouts)
    else:
        kernel.blocks_per_processor = min(tiling.resident for tiling in tilings.values())
    kernel.stages = list(lowered.values())
    return (TicketLoop if kernel.persistent else TaskLoop)(kernel)


def _empty_kernel(
    name: str, group: Group, tilings: dict[Stage, Tiling], schedule: Schedule, target: Target
) -> TileKernel:
    first = tilings[group.stages[0]]
    fields = {field: Variable(Tile(INDEX), field) for field in record_fields(group, first.batched_cells > 1)}
    persistent = group.has_waits and schedule.launch != "stepped"
    kernel = TileKernel(name, group, target.name, persistent, fields)
    kernel.batched_cells, kernel.batched_cell_rows = first.batched_cells, first.cell_rows
    kernel.cluster, kernel.uneven = first.blocks, uneven_axis(group)
    kernel.grain = math.gcd(*(tiling.column_tiles for tiling in tilings.values())) or 1
    deciding = {"stage", "part"} | {
        f"point_{place}"
        for stage in group.stages
        for place, axis in enumerate(stage.points)
        if any(axis in weight_axes(product) for product in stage.products)
    }
    kernel.weight_fields = tuple(field for field in fields if field in deciding)
    return kernel


def _lower(task: Task, tiling: Tiling, tiles: SharedTiles) -> Block[Tile]:
    """Any stage but a `wgmma` product, which needs the size of the kernel's pipeline first."""
    match task.stage, tiling.instruction:
        case LoopStage() as stage, _:
            return lower_loop(task, tiling, stage)
        case RowStage() as stage, _:
            return lower_rows(task, tiling, stage)
        case SweepStage() as stage, _:
            return lower_sweep(task, tiling, stage)
        case StagedChainStage() as stage, _:
            return StagedLowering(task, stage).lower()
        case OuterStage() as stage, instruction:
            return _OUTER_SUMS[instruction](task, tiling, stage.sum).lower()
        case _, "mma":
            return lower_mma(task, tiling)
        case _, "fma":
            return lower_fma(PlannedSite(task, tiling), tiles)
    return lower_elements(task, tiling)


def _lower_wgmma(nest: Nest, loop: WarpSpecializedLoop, stage: Stage, tiling: Tiling) -> TileStage:
    sources = list_sources(stage, tiling.width, loop.shape.compact)
    compute, gather, stream = (
        lower(Task(nest, loop.kernel, stage), tiling, sources, loop)
        for lower in (lower_multiply, lower_gather, lower_stream)
    )
    early = {each for wait in early_waits(stage, sources) for each in (wait, *wait.others)}
    numbers = tuple(number for number, wait in enumerate(stage.distinct_waits) if wait in early)
    return TileStage(stage, tiling, compute, gather, stream, numbers)
