"""The kernel that a streamed chain has to itself."""

from __future__ import annotations

from fractalnb.ir.expression import INDEX
from fractalnb.ir.nest import Nest
from fractalnb.ir.skeleton import Variable, walk
from fractalnb.ir.tile import WARP_GROUP, Tile, TileKernel, TileStage, Tiling
from fractalnb.specialize.analysis.operands import is_half
from fractalnb.specialize.schedule.chains.stage import StreamedChainStage
from fractalnb.specialize.tile.chains.streamed.float32 import FmaLowering, Tf32Lowering
from fractalnb.specialize.tile.chains.streamed.mma import PanelLowering
from fractalnb.specialize.tile.chains.streamed.site import StreamedSite
from fractalnb.specialize.tile.chains.streamed.wgmma import PipelineLowering, lower_fills
from fractalnb.specialize.tile.evaluation import Task
from fractalnb.specialize.tile.task_loops.chains import ChainLoop, PipelinedChainLoop
from fractalnb.specialize.tile.task_loops.plain import TaskLoop


def lower_streamed(nest: Nest, kernel: TileKernel, stage: StreamedChainStage, tiling: Tiling) -> TaskLoop:
    """The kernel's table gets only the fields that the chain reads."""
    kernel.threads, kernel.blocks_per_processor = WARP_GROUP * stage.shape.groups, stage.shape.resident
    site = StreamedSite(Task(nest, kernel, stage), stage)
    if stage.shape.instruction != "wgmma":
        on_tensor_cores = PanelLowering if is_half(stage.chain.products[0].factors[0].right) else Tf32Lowering
        lowering = FmaLowering if stage.shape.instruction == "fma" else on_tensor_cores
        loop, lowered = ChainLoop(kernel), TileStage(stage, tiling, lowering(site).lower())
    else:
        loop = PipelinedChainLoop(kernel, stage.shape)
        lowered = TileStage(stage, tiling, PipelineLowering(site, loop).lower())
        lowered.stream = lower_fills(StreamedSite(Task(nest, kernel, stage), stage), loop)
    kernel.stages.append(lowered)
    used = {operand for block in lowered.blocks.values() for statement in walk(block) for operand in statement.operands}
    kernel.fields = {name: variable for name, variable in kernel.fields.items() if variable in used}
    kernel.fields.setdefault("row_count", Variable(Tile(INDEX), "row_count"))
    return loop
