"""What was fused and scheduled, in plain lines."""

from __future__ import annotations

from collections.abc import Sequence

from fractalnb.cuda.printer.kernel import describe_stage
from fractalnb.ir.expression import Axis
from fractalnb.ir.nest import Nest
from fractalnb.ir.plan import GroupPlan, Plan
from fractalnb.ir.stage import Stage
from fractalnb.runtime.describe.notes import notes_on


def summarize(nest: Nest, plan: Plan) -> list[str]:
    return describe_kernels(plan) + ["slow: " * note.slow + str(note) for note in notes_on(nest, plan, brief=True)]


def size(count: float) -> str:
    """A number of bytes."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.4g} {unit}"
    return f"{count:.0f} B"


def describe_memory(scratch_bytes: int, nest: Nest) -> str:
    unknown = " A length follows from data and has no bound, so a run may need more." * bool(nest.rooms)
    return f"Peak memory beyond arguments and results: {size(scratch_bytes)}.{unknown}"


def describe_kernels(plan: Plan) -> list[str]:
    lines = []
    for group in [each for each in plan.groups if each.launches] or plan.groups:
        lines.append(f"{group.kernel.name}: {describe_launch(group)}")
        for each in group.kernel.stages:
            place = each.stage.definitions[0].location
            lines.append(f"  {each.stage.name}{f' ({place})' if place else ''}: {describe_stage(each)}")
            lines += [f"    {line}" for line in _packing(each.stage)]
    return lines


def _names(axes: Sequence[Axis]) -> str:
    return ", ".join(axis.name for axis in axes)


def describe_launch(group: GroupPlan) -> str:
    loops = zip(group.kernel.group.loops, group.counts, strict=True)
    each = (f", for each of {'up to ' * bool(x.signal)}{n:,} steps of the host's loop over {x.name}" for x, n in loops)
    return _once(group) + "".join(each)


def _once(group: GroupPlan) -> str:
    tasks = sum(launch.stop_task - launch.first_task for launch in group.launches)
    counted = f"{tasks:,} task{'s' * (tasks != 1)}"
    counted += " for clusters of two blocks" * (group.kernel.cluster > 1)
    if not group.kernel.group.has_waits:
        return f"one grid of {counted}"
    launches = "one persistent launch" if group.kernel.persistent else f"{len(group.launches)} stepped launches"
    return f"a wavefront of {group.steps} steps, {counted} in {launches}"


def _packing(stage: Stage) -> list[str]:
    lines = []
    if stage.products:
        count = sum(len(product.detail) for product in stage.products)
        accumulators = f"{len(stage.products)} accumulator{'s' * (len(stage.products) > 1)}"
        fused = f"{count} product{'s' * (count > 1)} into {accumulators}"
        lines.append(
            f"{fused}, finished in registers" + (f"; rows packed over {_names(stage.rows)}" if stage.rows else "")
        )
    steps = [axis for axis in stage.points if axis.kind == "sequential"]
    if steps and stage.waits:
        lines.append(f"sequential over {_names(steps)}")
    if stage.loops:
        lines.append(f"each task loops over {_names(stage.loops)}")
    rolling = [definition.name for definition in stage.definitions if definition.rolling_axis]
    if rolling:
        lines.append(f"only two steps kept of {', '.join(rolling)}")
    if overwriters := [
        f"{each.name} over {each.overwrites.detail.name}" for each in stage.definitions if each.overwrites
    ]:
        lines.append(f"stored in place: {', '.join(overwriters)}")
    return lines
