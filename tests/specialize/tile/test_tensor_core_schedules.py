"""Every tile, task loop and launch mode of the tensor cores gives the reference's answer."""

import re

import pytest
from specialize_helpers import checked, main_group, sample, work_on

import fractalnb as ft

SCHEDULES = [
    ft.Schedule(),
    ft.Schedule(rows=128, columns=256),
    ft.Schedule(rows=128, columns=256, launch="pinned", slots=2),
    ft.Schedule(rows=128, columns=256, launch="stepped"),
    ft.Schedule(rows=64, columns=256, launch="persistent"),
    ft.Schedule(rows=128, columns=128, band=1),
    ft.Schedule(rows=32, columns=128, overlap=False, rings=False),
    ft.Schedule(rows=16, columns=64, launch="persistent", slots=3),
]
MANY = (3, 0, 1, 2) * 45


@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
@pytest.mark.sampled(4)
def test_a_stack_of_ragged_layers(schedule, device):
    lengths = MANY if (schedule.rows or 0) > 32 else (3, 0, 1, 2) * 5
    checked(sample("stacked_lstm", depth=3, hidden=72, lengths=lengths, dtype="float16"), device, schedule)


@pytest.mark.parametrize("schedule", SCHEDULES[:1] + SCHEDULES[4:5], ids=repr)
@pytest.mark.parametrize("name", ["gru", "bidirectional_lstm", "grid_rnn", "layer_norm_lstm", "dilated_lstm"])
@pytest.mark.sampled(4)
def test_other_cells(name, schedule, device):
    checked(sample(name, depth=2, hidden=64, lengths=(2, 3, 1), dtype="bfloat16"), device, schedule)


@pytest.mark.parametrize("schedule", SCHEDULES[:2] + SCHEDULES[4::2], ids=repr)
@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (131, 70, 259), (200, 192, 288)])
def test_a_product_off_the_tile(m, k, n, schedule, device):
    checked(sample("matmul", m=m, k=k, n=n, dtype="float16"), device, schedule)


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
def test_more_tasks_than_blocks(schedule):
    lengths = [(7 * row) % 23 for row in range(300)]
    work = checked(sample("stacked_lstm", depth=10, hidden=256, lengths=lengths, dtype="float16"), "cuda", schedule)
    assert main_group(work).launches[-1].stop_task > 1000


@pytest.mark.parametrize(("overlap", "loads_first"), [(True, False), (False, True)])
def test_a_consumer_group_frees_its_last_slot_before_its_epilogue_loads(overlap, loads_first):
    made = sample("stacked_lstm", depth=2, hidden=256, lengths=[2] * 256, dtype="float16")
    work = work_on(made, ft.Schedule(overlap=overlap))
    source = work.source(main_group(work)).source
    assert (source.index("tile.load(bs,") < source.index("wgmma_drain")) == loads_first


def test_the_last_steps_of_a_ragged_batch_take_a_short_way(device):
    lengths = [3] * 5 + [2] * 60 + [1] * 10
    made = sample("stacked_lstm", depth=2, hidden=64, lengths=lengths, dtype="float16")
    work = checked(made, device, ft.Schedule(rows=128, columns=128))
    source = work.source(main_group(work)).source
    assert source.rindex("tile.load(c,") < source.rindex("ptx.wgmma(")  # behind the last products, and not after them
    assert len(re.findall(r"if \w+:\n +ptx.copy_async", source)) == 2  # a slab with no live row is not copied


MMA = [ft.Schedule(), ft.Schedule(rows=128, columns=128), ft.Schedule(rows=32, columns=256, slots=2)]


def instructions(work):
    return {each.tiling.instruction for each in main_group(work).kernel.stages} - {"element"}


@pytest.mark.parametrize("schedule", MMA, ids=repr)
@pytest.mark.parametrize(("m", "k", "n"), [(1, 16, 16), (131, 70, 259), (40, 200, 136)])
def test_a_product_by_mma(m, k, n, schedule, device):
    work = checked(sample("matmul", m=m, k=k, n=n, dtype="float16"), device, schedule, "sm_80")
    assert instructions(work) == {"mma"}


@pytest.mark.parametrize(("target", "dtype"), [("sm_80", "float16"), ("sm_86", "bfloat16"), ("sm_80", "float32")])
@pytest.mark.parametrize("k", [8, 330])
def test_a_wide_tile_multiplies_its_last_slice_after_the_loop(k, target, dtype, device):
    made, schedule = sample("matmul", m=131, k=k, n=259, dtype=dtype), ft.Schedule(rows=128, columns=256)
    (stage,) = main_group(checked(made, device, schedule, target, "tf32")).kernel.stages
    assert (stage.tiling.width, stage.tiling.multiplies_late) == (256, True)


@pytest.mark.parametrize(("m", "side", "width"), [(256, 2048, 256), (256, 1024, 128), (200, 2048, 64)])
def test_only_a_large_product_gets_a_wide_tile(m, side, width):
    (stage,) = main_group(work_on(sample("matmul", m=m, k=side, n=side, dtype="float16"), None, "sm_80")).kernel.stages
    assert stage.tiling.width == width


@pytest.mark.parametrize("schedule", MMA[:2], ids=repr)
@pytest.mark.parametrize(
    "name", ["stacked_lstm", "gru", "bidirectional_lstm", "grid_rnn", "layer_norm_lstm", "torch_lstm"]
)
@pytest.mark.sampled(3)
def test_cells_by_mma(name, schedule, device):
    work = checked(sample(name, depth=2, hidden=72, lengths=(2, 3, 0), dtype="bfloat16"), device, schedule, "sm_86")
    assert instructions(work) == {"mma"}


@pytest.mark.parametrize(("target", "instruction"), [("sm_90", "wgmma"), ("sm_80", "mma"), ("sm_75", "fma")])
@pytest.mark.parametrize(
    ("name", "settings"),
    [("matmul", {"m": 131, "k": 70, "n": 259}), ("gru", {"depth": 2, "hidden": 36, "lengths": (2, 0, 3)})],
)
def test_tf32_is_used_only_if_it_is_asked_for(name, settings, target, instruction, device):
    made = sample(name, **settings)
    assert instructions(checked(made, device, None, target, "tf32")) == {instruction}
    assert instructions(work_on(made, None, target)) == {"fma"}
