"""A kernel of tile IR as a module of `numba.cuda` source."""

from __future__ import annotations

import re
import textwrap

from fractalnb.cuda.printer.statements import BlockPrinter
from fractalnb.cuda.printer.writer import TYPE_NAMES, Writer, printable
from fractalnb.ir.launch import Kernel, Parameter
from fractalnb.ir.tile import COMPUTE_THREADS, TileKernel, TileStage


def print_kernel(kernel: TileKernel) -> Kernel:
    printer = BlockPrinter(writer := Writer())
    name = writer.fresh(kernel.name)
    parameters = tuple(
        Parameter(printer.declare(variable), variable.type.dtype, variable.type.place == "global")
        for variable in kernel.parameters.values()
    )
    printer.print(kernel.body)
    return Kernel(
        name,
        _module(kernel, name, parameters, "\n".join(writer.lines)),
        parameters,
        kernel.threads + kernel.other_threads,
        kernel.target,
        kernel.dynamic_bytes,
        len(kernel.maps),
        kernel.blocks_per_processor,
        cluster=kernel.cluster,
        starts_early=kernel.starts_early,
    )


def describe_stage(each: TileStage) -> str:
    tiling, accumulators = each.tiling, len(each.stage.products)
    if tiling.description:
        return tiling.description
    if tiling.instruction != "element":
        columns = f"{accumulators} x {tiling.width}" if accumulators > 1 else str(tiling.width)
        cells = f", from up to {tiling.batched_cells} cells" * (tiling.batched_cells > 1)
        depth = tiling.depth * 2 // each.stage.products[0].dtype.itemsize if each.gather else tiling.depth
        pairs = ", in pairs that share their right operands" * (tiling.blocks > 1)
        return f"{tiling.instruction}, tiles of {tiling.rows} rows by {columns} columns, {depth} deep{cells}{pairs}"
    if tiling.lanes > 1:
        return f"{tiling.lanes} threads for each element"
    elements = tiling.width * tiling.rows // COMPUTE_THREADS
    return f"a thread for each {f'{elements} elements' if elements > 1 else 'element'}"


def _module(kernel: TileKernel, name: str, parameters: tuple[Parameter, ...], body: str) -> str:
    used = sorted(each for each in ("cuda", *TYPE_NAMES) if re.search(rf"\b{each}\b", body))
    imports = ["import math", ""] * ("math." in body) + [f"from numba import {', '.join(used)}", ""]
    imports.append(f"from fractalnb.cuda.intrinsics import {'ptx, tile' if 'ptx.' in body else 'tile'}")
    names = ", ".join(parameter.name for parameter in parameters)
    signature = textwrap.fill(f"def {name}({names}):", 120, subsequent_indent="        ", break_long_words=False)
    notes = [printable(f"    # {each.stage.name}: {describe_stage(each)}") for each in kernel.stages]
    return "\n".join([*imports, "", "", signature, *notes, body, ""])
