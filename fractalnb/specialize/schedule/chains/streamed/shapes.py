"""The cost model of streamed chains: how a block holds one within its registers and shared memory, if it can."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from fractalnb.data.dtypes import FLOAT32
from fractalnb.ir.chain import Chain, ChainShape, Instruction, OperandPipeline, PipelineKey, Product, Reduction
from fractalnb.ir.expression import Axis
from fractalnb.ir.schedule import Schedule
from fractalnb.ir.tile import BOX, SLICE, WARP_GROUP
from fractalnb.isa.targets import Target
from fractalnb.specialize.analysis.instructions import tensor_instruction
from fractalnb.specialize.analysis.numbers import power_above
from fractalnb.specialize.analysis.operands import is_half, is_zero
from fractalnb.specialize.schedule.chains.streamed.operands import Placed, place_operands
from fractalnb.specialize.schedule.chains.streamed.order import leading_products, trailing_products
from fractalnb.specialize.schedule.chains.translation import Unchainable
from fractalnb.specialize.schedule.costs.panels import Panel

PIECE = 128  # of a column that is cut
TASK_LOOP_BYTES = 1024 + 512  # the alignment of the slots, and their barriers
_WIDEST = 256
_FEWEST_FMA_ROWS = 32  # of a tile of 64, whose other rows take just as long
_MOST_SLOTS = 4
MOST_PIPELINES = 12
# The registers that a thread can give to tiles, by the number of blocks on a processor.
_TILE_REGISTERS = {3: 84, 2: 120, 1: 192}
_OVERLAPPED_REGISTERS = 176
# Every task reads all the weights of a chain with no list to go through. Beyond this, separate products do better.
_MOST_WEIGHT_BYTES = 512 << 10

_Operands = dict[PipelineKey, Placed]


def padded(size: int, unit: int = SLICE) -> int:
    return -(-size // unit) * unit


def choose_shape(chain: Chain, over_pairs: bool, schedule: Schedule, target: Target) -> ChainShape:
    loop = chain.axis_map.loop
    over_list = loop is not None and loop.kind != "leaf"
    instruction = _instruction(chain, over_pairs, schedule, target)
    placed = place_operands(chain)
    sides = ((each.inner, product.column) for product in chain.products for each in product.factors)
    weights = sum(2 * (depth.size or 0) * (column.size or 0) for depth, column in sides)
    if not over_list and weights > _MOST_WEIGHT_BYTES:
        raise Unchainable("its weights are too large for every block to read them all")
    for shape in _candidates(chain, placed, instruction, schedule, over_list):
        if fitted := (_fit if instruction == "wgmma" else _fit_panels)(chain, placed, shape, schedule, target):
            return fitted
    raise Unchainable("its tiles do not fit the registers and shared memory of a block")


def _instruction(chain: Chain, over_pairs: bool, schedule: Schedule, target: Target) -> Instruction:
    """A chain multiplies float32 more slowly than a product of its own does, which pays only if it spares all pairs."""
    factors = [each for product in chain.products for each in product.factors]
    if all(is_half(each.right) for each in factors) and (instruction := tensor_instruction(schedule, target)):
        return instruction
    if not over_pairs:
        raise Unchainable("products stay on the chip only if all their operands are float16 or bfloat16")
    if any({each.left.dtype, each.right.dtype} != {FLOAT32} for each in factors):
        raise Unchainable("products stay on the chip only if all their operands are float32, or all of a half type")
    if target.tf32:
        return "mma"
    if not _is_taller(chain, _FEWEST_FMA_ROWS - 1):
        raise Unchainable(f"float32 products stay on the chip only with at least {_FEWEST_FMA_ROWS} rows")
    return "fma"


def _is_taller(chain: Chain, rows: int) -> bool:
    return bool(chain.axis_map.rows) or math.prod(axis.size or 0 for axis in chain.axis_map.lines) > rows


def _held_columns(chain: Chain, placed: _Operands) -> list[Axis]:
    """Those that some value in registers has."""
    found = [step.column for step in (*chain.states, *chain.steps)]
    found += [step.along for step in chain.steps if isinstance(step, Reduction)]
    found += [each.depth for product in chain.products for each in product.factors if each.left not in placed]
    return [axis for axis in dict.fromkeys(found) if axis]


def _candidates(
    chain: Chain, placed: _Operands, instruction: Instruction, schedule: Schedule, over_list: bool
) -> Iterator[ChainShape]:
    """Best first. Warp groups that share out a column each compute all the rest, so that is a last resort."""
    axis_map, columns = chain.axis_map, _held_columns(chain, placed)
    cut = axis_map.loop if axis_map.cut else None
    summed = {each.depth for product in chain.products for each in product.factors}
    summed |= {step.along for step in chain.steps if isinstance(step, Reduction)}
    free = [axis for axis in columns if axis not in summed and axis is not cut]
    split = max(free, key=lambda axis: axis.size or 0) if free and over_list else None
    tall = _is_taller(chain, BOX)
    downs = (2, 1) if tall and instruction == "wgmma" and (schedule.rows or 2 * BOX) > BOX else (1,)
    pieces = (PIECE, BOX) if cut and (schedule.columns or PIECE) >= PIECE else (BOX,)
    for parts in (1, 2, 4, 8) if split else (1,):
        for down in downs:
            for piece in pieces:
                widths = {axis: piece if axis is cut else padded(axis.size or 0) for axis in columns}
                shape = ChainShape(instruction, down, 1, widths)
                if split and parts > 1:
                    widths[split] = padded(-(-(split.size or 0) // parts), BOX)
                    across = 2 // down
                    tiles = -(-(split.size or 0) // (widths[split] * across))
                    shape = replace(shape, across=across, split=split, column_tiles=tiles)
                if max(widths.values()) <= _WIDEST:
                    yield shape


def _registers(chain: Chain, placed: _Operands, shape: ChainShape, overlapped: bool) -> int:
    """An estimate of the most that a thread holds in tiles at once."""

    def accumulator(column: Axis | None) -> int:
        return shape.widths[column] // 2 if column else 2

    def lefts(product: Product) -> int:
        return sum(accumulator(each.depth) // 2 for each in product.factors if each.left not in placed)

    alone = (product for product in chain.products if not product.inside)
    most = max((accumulator(product.column) + lefts(product) for product in alone), default=0)
    for own in chain.passes:
        products = [step for step in own.steps if isinstance(step, Product)]
        count = sum(accumulator(state.column) for state in own.states if state.column)
        count += sum(accumulator(product.column) for product in products if is_zero(product.body))
        count += sum(map(lefts, products if overlapped else leading_products(own, chain)))
        most = max(most, count)
    return most


def _pipelines(placed: _Operands, shape: ChainShape) -> dict[PipelineKey, OperandPipeline]:
    """Each with one slot."""

    def extent(axis: Axis) -> int:
        return padded(shape.span(axis))

    return {
        key: OperandPipeline(
            each.buffer.name,
            extent(each.down) if isinstance(key, tuple) else shape.rows,
            -(-extent(each.contiguous) // BOX),
        )
        for key, each in placed.items()
    }


def _is_looped(key: PipelineKey) -> bool:
    """Whether its pipeline is filled in every round."""
    return isinstance(key, tuple) and key[0].inside


def _owners(chain: Chain, placed: _Operands, shape: ChainShape) -> dict[PipelineKey, PipelineKey]:
    """For a right operand whose tile an earlier product of the round takes too, perhaps transposed, that one's key."""
    owners: dict[PipelineKey, PipelineKey] = {}
    firsts: dict[object, PipelineKey] = {}
    for key in filter(_is_looped, placed) if len(chain.passes) == 1 and not (shape.split or chain.axis_map.cut) else ():
        each = placed[key]
        tile = each.map(each.down.size or 0), each.contiguous.size, each.first_row, each.first_element
        if (first := firsts.setdefault((tile, each.present, each.limit), key)) != key:
            owners[key] = first
    return owners


def _fit(chain: Chain, placed: _Operands, shape: ChainShape, schedule: Schedule, target: Target) -> ChainShape | None:
    owners = _owners(chain, placed, shape)
    pipelines = {key: own for key, own in _pipelines(placed, shape).items() if key not in owners}
    if len(pipelines) > MOST_PIPELINES:
        return None
    overlaps = any(leading_products(own, chain) and trailing_products(own, chain) for own in chain.passes)
    overlaps = overlaps and schedule.overlap and _registers(chain, placed, shape, True) <= _OVERLAPPED_REGISTERS
    for resident, registers in _TILE_REGISTERS.items():
        if (resident > 1 and shape.groups > 1) or _registers(chain, placed, shape, overlaps) > registers:
            continue
        budget = target.shared_for_each(resident) - TASK_LOOP_BYTES
        slots = _share_out(pipelines, budget, schedule.slots or _MOST_SLOTS)
        doubled = slots and all(slots[key] > 1 for key in filter(_is_looped, pipelines))
        if slots and (doubled or resident == 1):
            chosen = {key: replace(pipeline, slots=slots[key]) for key, pipeline in pipelines.items()}
            chosen |= {key: replace(chosen[owner], shares=chosen[owner]) for key, owner in owners.items()}
            together = schedule.overlap and not chain.axis_map.cut and len(chain.products) > 2
            return replace(
                shape, overlapped=bool(overlaps and doubled), together=together, resident=resident, pipelines=chosen
            )
    return None


def _fit_panels(
    chain: Chain, placed: _Operands, shape: ChainShape, schedule: Schedule, target: Target
) -> ChainShape | None:
    shape = replace(shape, pipelines=_pipelines(placed, shape))
    size, registers = panel_places(shape, placed)[1] + TASK_LOOP_BYTES, _registers(chain, placed, shape, False)
    if registers > _TILE_REGISTERS[1] or size > target.shared_bytes:
        return None
    most = 1 if shape.groups > 1 else 3 if registers <= _TILE_REGISTERS[3] else 2
    return replace(shape, resident=min(most, target.shared_per_processor // size))


def panel_of(shape: ChainShape, key: PipelineKey, operand: Placed) -> Panel:
    pipeline, itemsize = shape.pipelines[key], operand.buffer.dtype.itemsize
    row_bytes = itemsize * BOX * power_above(pipeline.chunks)
    panel = Panel(pipeline.rows, row_bytes, WARP_GROUP * shape.groups, operand.summed)
    # For tf32, neighbouring groups of four threads read 32 bytes each of neighbouring rows.
    return replace(panel, padding=32) if itemsize == 4 and operand.summed and shape.instruction == "mma" else panel


def panel_places(shape: ChainShape, placed: _Operands) -> tuple[dict[PipelineKey, int], int]:
    """Where each panel lies, and their total size. All the right ones take turns in the first panel."""
    sizes = {key: panel_of(shape, key, placed[key]).size for key in shape.pipelines}
    places = dict.fromkeys(sizes, 0)
    end = max(size for key, size in sizes.items() if isinstance(key, tuple))
    for key in (key for key in sizes if not isinstance(key, tuple)):
        places[key], end = end, end + sizes[key]
    return places, end


def _share_out(pipelines: dict[PipelineKey, OperandPipeline], budget: int, most: int) -> dict[PipelineKey, int] | None:
    """Slots for each. A second one lets a fill overlap the products, and counts for most inside the loop."""
    slots = dict.fromkeys(pipelines, 1)
    budget -= sum(pipeline.slot_bytes for pipeline in pipelines.values())
    for count in range(2, most + 1):
        for key, pipeline in sorted(pipelines.items(), key=lambda item: not _is_looped(item[0])):
            if (_is_looped(key) or count == 2) and slots[key] == count - 1 and pipeline.slot_bytes <= budget:
                slots[key], budget = count, budget - pipeline.slot_bytes
    return slots if budget >= 0 else None
