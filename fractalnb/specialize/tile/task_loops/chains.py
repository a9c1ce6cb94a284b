"""The task loop of a streamed chain. Its blocks take the tasks in turn, and none waits for another.

On Hopper one thread goes through the same tasks ahead of the rest, and has TMA fill a pipeline for each operand.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from fractalnb.ir.chain import ChainShape, OperandPipeline
from fractalnb.ir.skeleton import Block, walk
from fractalnb.ir.tile import WARP, WARP_GROUP, Tile, TileKernel
from fractalnb.specialize.tile.control import BLOCK, BLOCKS, Control, narrow, shuffled, variable
from fractalnb.specialize.tile.pipeline import Barriers, Pipeline, SharedMemory
from fractalnb.specialize.tile.task_loops.plain import TaskLoop

# Two warp groups share a block's 65,536 registers with a third, of which one thread works.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232


class ChainLoop(TaskLoop):
    def body(self) -> None:
        self._tasks(self.kernel.stages[0].compute)

    def _tasks(self, block: Block[Tile]) -> None:
        used = {operand for statement in walk(block) for operand in statement.operands}
        with self.code.each("task", BLOCK, self.parameter("stop_task"), BLOCKS) as task:
            for name, field in self.kernel.fields.items():
                if field in used:
                    self.code.assign(field, self.stored_field(name, task))
            self.code.builder.include(block.statements)


class PipelinedChainLoop(ChainLoop):
    def __init__(self, kernel: TileKernel, shape: ChainShape) -> None:
        super().__init__(kernel)
        self._groups, self._memory, every = shape.groups, SharedMemory(kernel), shape.pipelines.values()
        self.group, self._turn = variable("group"), variable("turn")
        self.pipelines: dict[OperandPipeline, Pipeline] = {}
        for each in every:
            consumers, prefix = kernel.threads * (1 + sum(other.shares is each for other in every)), f"{each.name}_"
            if each.shares:
                self.pipelines[each] = self.pipelines[each.shares].another_cursor(prefix)
            else:
                self.pipelines[each] = Pipeline(self._memory, each.slots, each.slot_bytes, 1, consumers, WARP, prefix)
        kernel.other_threads = WARP_GROUP if self._groups > 1 else WARP

    def body(self) -> None:
        agreed = shuffled(narrow(self.thread >> 7), 0)
        self.code.assign(self.group, agreed, "which tells the assembler that a warp agrees on it")
        self._memory.set_up(self.code)
        self.code.cases(
            (self.group.equals(self._groups), "the producer fetches the operands", self._produce),
            (None, "the consumers keep all the rest in their registers", self._consume),
        )

    def _produce(self) -> None:
        if self._groups > 1:
            self.code.call("release_registers", _PRODUCER_REGISTERS)
        with self.code.when(self.thread.equals(self.kernel.threads)):
            self._tasks(self.kernel.stages[0].blocks["stream"])

    def _consume(self) -> None:
        if self._groups > 1:
            self.code.call("claim_registers", _CONSUMER_REGISTERS)
            self.code.assign(self._turn, self.group ^ 1, "the first group need not wait for its first turn")
        super().body()

    @functools.cached_property
    def _baton(self) -> Barriers:
        return self._memory.barriers("baton", 2, WARP_GROUP // WARP, "it is a group's turn to multiply")

    @contextlib.contextmanager
    def turn(self, code: Control) -> Iterator[None]:
        """For products that start together."""
        if self._groups > 1:
            self._baton.wait(code, self.group, self._turn, "one group multiplies while the other works")
            code.assign(self._turn, self._turn ^ 1)
        yield
        if self._groups > 1:
            with code.when((self.thread & WARP - 1).equals(0)):
                self._baton.arrive(code, self.group ^ 1)
