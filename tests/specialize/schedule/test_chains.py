"""Products that feed products, or a reduction over a list, stay on the chip."""

import numpy as np
import pytest
from specialize_helpers import checked, drawn, launches, sample, work_on

import fractalnb as ft
from fractalnb.sample_programs.flash_attention import attend
from fractalnb.testing import Random


@pytest.fixture(params=["sm_90", "sm_80"])
def target(request):
    return request.param


def gated_network(rows, width, dtype):
    def program(xs, w, v, u, b):
        return ft.map(lambda x: (ft.silu(x @ w) * (x @ v)) @ u + b + x, xs)

    def weights(*shape):
        return Random(dtype, shape, scale=shape[0] ** -0.5)

    inner = 2 * width + 8
    described = {"w": weights(width, inner), "v": weights(width, inner), "u": weights(inner, width)}
    return program, {"xs": Random(dtype, (width,), rows), **described, "b": weights(width)}


def attention_over_tokens(lengths, width, dtype):
    """No blocks: the elements of a ragged list are the columns."""

    def program(qss, kss, vss):
        def sequence(qs, ks, vs):
            def token(q):
                weights = ft.softmax(ft.map(lambda k: ft.sum(q * k) * width**-0.5, ks))
                return ft.sum(ft.map(lambda weight, v: weight * v, weights, vs))

            return ft.map(token, qs)

        return ft.map(sequence, qss, kss, vss)

    return program, {name: Random(dtype, (width,), lengths) for name in ("qss", "kss", "vss")}


def decaying_sum(lengths, width, dtype):
    """No softmax, and a state that fades."""

    def program(qss, kss, vss):
        def block(q, ks, vs):
            def absorb(total, pair):
                return 0.5 * total + ft.relu(q @ pair[0].T / width) @ pair[1]

            return ft.fold(absorb, ft.zip(ks, vs), init=ft.zeros(q.shape))

        return ft.map(lambda qs, ks, vs: ft.map(lambda q: block(q, ks, vs), qs), qss, kss, vss)

    return program, {name: Random(dtype, (24, width), lengths) for name in ("qss", "kss", "vss")}


@pytest.mark.parametrize(("m", "k", "n", "p"), [(130, 64, 256, 64), (5, 24, 200, 40), (70, 33, 17, 9)])
def test_two_products(m, k, n, p, device, target):
    work = checked(sample("two_matmuls", m=m, k=k, n=n, p=p, dtype="float16"), device, target=target)
    assert launches(work) == (4 if k % 8 else 1)  # rows of an odd size are first copied into aligned ones
    assert len(work.groups[-1].stages[0].chain.products) == 2


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("length", "width", "block", "dtype"),
    [(256, 64, 128, "float16"), (120, 24, 40, "bfloat16"), (128, 128, 64, "float16")],
)
def test_a_reduction_over_blocks(length, width, block, dtype, causal, device, target):
    made = sample("flash_attention", heads=1, length=length, width=width, block=block, causal=causal, dtype=dtype)
    assert launches(checked(made, device, target=target)) == 1


@pytest.mark.parametrize(("precision", "instruction"), [("full", "fma"), ("tf32", "mma")])
@pytest.mark.parametrize(("length", "width", "block", "causal"), [(120, 24, 40, True), (128, 128, 64, False)])
def test_a_reduction_over_blocks_of_float32(length, width, block, causal, precision, instruction, device, target):
    made = sample("flash_attention", heads=1, length=length, width=width, block=block, causal=causal)
    work = checked(made, device, target=target, precision=precision)
    assert len(work.groups[-1].stages[0].chain.products) == 2 and list(work.plan.instructions) == [instruction]


def test_float32_products_with_no_pairs_to_spare_stay_apart():
    assert launches(work_on(sample("two_matmuls", m=130, k=64, n=256, p=64))) == 2


@ft.program
def sparse_by_hand(queries, keys, values, seen):
    def head(qs, ks, vs):
        return ft.map(lambda q, js: attend(0, q, ft.gather(ks, js), ft.gather(vs, js), False), qs, seen)

    return ft.map(lambda qss, kss, vss: ft.map(head, qss, kss, vss), queries, keys, values)


@pytest.mark.parametrize("width", [32, 512])
def test_gathered_blocks_are_read_in_place(width, device, target):
    _, given = sample("bigbird", length=96, width=width, random=1, dtype="float16")
    work = checked((sparse_by_hand, given), device, target=target)
    assert "form_streamed_chains" in work.passes
    assert (
        sum(count for buffer, count in work.plan.elements.items() if buffer in work.nest.definitions) < 3 * 96 * width
    )


@pytest.mark.parametrize(
    "made",
    [
        gated_network(70, 32, "float16"),
        gated_network(3, 64, "bfloat16"),
        attention_over_tokens([70, 0, 1, 9], 32, "float16"),
        decaying_sum([2, 0, 3], 32, "float16"),
    ],
    ids=["gated", "gated-few", "tokens", "decaying"],
)
def test_other_chains(made, device, target):
    work = checked(drawn(*made), device, target=target)
    assert (launches(work), [each.kind for each in work.nest.definitions if work.plan.elements[each]]) == (
        1,
        ["result"],
    )


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_memory_of_attention_is_linear_in_length(dtype, target):
    def elements(length):
        made = sample("flash_attention", heads=1, length=length, width=64, block=64, dtype=dtype)
        return sum(work_on(made, target=target).plan.elements.values())

    assert elements(4096) <= 8 * elements(512)


def test_nothing_of_a_masked_block_leaks(device, target):
    program, arguments = sample(
        "flash_attention", heads=1, length=192, width=32, block=64, causal=True, dtype="float16"
    )
    arguments["keys"].values[2, 5] = np.nan
    found = program.on(device, target=target)(**arguments).values.reshape(192, 32)
    assert np.isfinite(found[:133]).all()
    assert np.isnan(found[133:]).all()
