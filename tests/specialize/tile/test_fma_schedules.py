"""Every way of computing a product on the ordinary units gives the reference's answer, on any program."""

import numpy as np
import pytest

import fractalnb as ft
from fractalnb.isa.targets import find_target
from fractalnb.jobs.compiling import plan_and_kernels
from fractalnb.sample_programs import gru, matmul, stacked_lstm

SCHEDULES = [
    ft.Schedule(coalesce=False),
    ft.Schedule(shared_tiles=False, rows=16),
    ft.Schedule(register_tiles=False, rows=16),
    ft.Schedule(vectors=False, double_buffer=False, rows=128, columns=128),
    ft.Schedule(vectors=False, rows=32),
    ft.Schedule(double_buffer=False, rows=64),
    ft.Schedule(instruction="fma", rows=128, columns=128),
    ft.Schedule(instruction="fma", rows=64, columns=256),
    ft.Schedule(instruction="fma"),
]


def agrees(program, schedule, arguments, tolerance=1e-5):
    found = program.on("emulator", schedule=schedule)(**arguments)
    expected = program.on("interp")(**arguments)
    np.testing.assert_allclose(np.asarray(found.values, "f8"), np.asarray(expected.values, "f8"), atol=tolerance)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
@pytest.mark.parametrize(
    ("m", "k", "n", "dtype"),
    [(1, 1, 1, "float32"), (35, 37, 21, "float32"), (17, 24, 132, "float64"), (9, 20, 8, "float16")],
)
def test_matmul(schedule, m, k, n, dtype):
    arguments = matmul.inputs(np.random.default_rng(0), m, k, n, dtype)
    agrees(matmul.matmul, schedule, arguments, 1e-2 if dtype == "float16" else 1e-5)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
@pytest.mark.sampled(4)
def test_several_sources_and_accumulators(schedule):
    agrees(stacked_lstm.stacked_lstm, schedule, stacked_lstm.inputs(np.random.default_rng(0), depth=1, hidden=20))


@pytest.mark.parametrize("schedule", SCHEDULES[::2], ids=repr)
@pytest.mark.sampled(2)
def test_several_accumulator_groups(schedule):
    agrees(gru.gru, schedule, gru.inputs(np.random.default_rng(0), hidden=12))


@pytest.mark.parametrize("schedule", SCHEDULES[2::2], ids=repr)
def test_a_computed_operand_is_padded_with_zeros(schedule):
    @ft.program
    def program(rows, b):
        return ft.map(lambda row: ft.exp(row) @ ft.cos(b), rows)

    agrees(program, schedule, matmul.inputs(np.random.default_rng(0), 5, 43, 7), 1e-4)


@pytest.mark.parametrize(
    ("program", "arguments"),
    [
        (matmul.matmul, matmul.inputs(np.random.default_rng(0), 260, 37, 132)),
        (stacked_lstm.stacked_lstm, stacked_lstm.inputs(np.random.default_rng(0), 2, 32, (2, 1) * 130)),
    ],
    ids=["product", "recurrence"],
)
def test_many_rows_take_blocks_of_four_warps(program, arguments):
    target = find_target("sm_90")
    _, kernels = plan_and_kernels(program._bind(**arguments), program._options, target, target.processors)
    assert {kernel.threads for kernel in kernels if "tile.fma" in kernel.source} == {128}
    agrees(program, ft.Schedule(), arguments)
