"""The work between a chain's products: masks that most tiles skip, and exponentials."""

import numpy as np
import pytest
from specialize_helpers import checked, drawn, sample, work_on

import fractalnb as ft
from fractalnb.ir.chain import Masking
from fractalnb.ir.skeleton import walk
from fractalnb.specialize.schedule.chains.stage import ChainStage
from fractalnb.testing import Random

HIDDEN = -np.inf
SCATTERED = np.array([3, 1, 2] * 8, np.int32)


def attention(change, block=24, dtype="float16", scale=1.0):
    """`change` takes the scores, and the places of their rows and of their columns."""

    def attend(i, q, ks, vs):
        def absorb(state, numbered):
            (peak, total, output), (j, (k, v)) = state, numbered
            places = i * block + ft.arange(block)[:, None], j * block + ft.arange(block)
            scores = change((q @ k.T).astype("float32") * scale, *places)
            new_peak = ft.maximum(peak, ft.max(scores, axis=-1, keepdims=True))
            weights, fade = ft.exp(scores - new_peak), ft.exp(peak - new_peak)
            total = fade * total + ft.sum(weights, axis=-1, keepdims=True)
            return new_peak, total, fade * output + weights.astype(v.dtype) @ v

        start = ft.full((block, 1), -1e4, "float32"), ft.zeros((block, 1), "float32"), ft.zeros(q.shape, "float32")
        _, total, output = ft.fold(absorb, ft.enumerate(ft.zip(ks, vs)), init=start)
        return (output / (total + 1e-3)).astype(q.dtype)

    def program(qs, ks, vs):
        return ft.map(lambda i, q: attend(i, q, ks, vs), ft.range(ft.length(qs)), qs)

    return drawn(program, {name: Random(dtype, (block, 16), 4, scale=0.5) for name in ("qs", "ks", "vs")})


def chains(work):
    return [each for group in work.plan.groups for each in group.kernel.stages if isinstance(each.stage, ChainStage)]


def votes_in_a_round(work):
    """Each is a branch that a warp takes only if it must."""
    (chain,) = chains(work)
    (loop,) = (each for each in walk(chain.compute) if each.operation == "loop")
    return [statement.attributes.get("name") for statement in walk(loop.regions[0])].count("any_in_warp")


# Each with whether a tile can be told to be clear from its corners.
MASKS = {
    "causal": (lambda rows, columns: columns <= rows, True),
    "strictly later": (lambda rows, columns: columns > rows, True),
    "window": (lambda rows, columns: (rows - columns >= -33) & (rows - columns < 47), True),
    "distance": (lambda rows, columns: ft.abs(rows - columns) <= 47, True),
    "far": (lambda rows, columns: ~(ft.abs(rows - columns) < 9), True),
    "sink or recent": (lambda rows, columns: (columns < 32) | (columns > rows - 8), True),
    "wrapping": (lambda rows, columns: columns + (2**31 - 41) > rows, True),
    "falling": (lambda rows, columns: ft.arange(69, -3, -3) + columns < rows + 30, True),
    "strided": (lambda rows, columns: (rows - columns) % 3 == 0, False),
    "uneven": (lambda rows, columns: columns + SCATTERED <= rows, False),
}


@pytest.mark.parametrize("target", ["sm_90", "sm_80"])
@pytest.mark.parametrize("name", MASKS)
def test_masks(name, target, device):
    visible, skips = MASKS[name]
    made = attention(lambda scores, *places: ft.where(visible(*places), scores, HIDDEN))
    assert votes_in_a_round(checked(made, device, target=target)) == 1 + skips


@pytest.mark.parametrize("fill", [HIDDEN, -50.0, 0.0])
@pytest.mark.parametrize("block", [24, 64])
def test_a_mask_over_other_work(fill, block, device):
    def change(scores, rows, columns):
        return ft.where(columns > rows + 7, fill, 4 * ft.tanh(scores) + 0.01 * (columns - rows).astype("float32"))

    assert votes_in_a_round(checked(attention(change, block, "bfloat16"), device)) == 2


@pytest.mark.parametrize(
    ("name", "settings"),
    [("flash_attention", {"causal": True, "width": 64, "block": 64, "length": 128}), ("transformer_block", {})],
)
def test_the_samples_mask_only_the_tiles_that_need_it(name, settings):
    work = work_on(sample(name, dtype="float16", **settings))
    (chain,) = (each for each in chains(work) if any(isinstance(step, Masking) for step in each.stage.chain.steps))
    amended = [each for each in walk(chain.compute) if each.operation == "amend"]
    innermost = [each for each in amended if not any(inner in amended for inner in walk(each.regions[0]))]
    assert any(inner.attributes.get("name") == "where" for each in innermost for inner in walk(each.regions[0]))


@pytest.mark.parametrize(
    ("change", "votes"),
    [
        (lambda scores: 30 * ft.tanh(scores), 0),
        (lambda scores: 8 * ft.sigmoid(scores) - ft.cos(scores), 0),
        (lambda scores: 3e8 * ft.tanh(scores + 20), 1),
        (lambda scores: ft.tanh(scores) * scores, 1),
    ],
)
def test_only_a_maximum_that_can_be_large_is_watched(change, votes, device):
    def program(qs, ks):
        def row(q):
            def absorb(state, k):
                scores = change((q @ k.T).astype("float32"))
                peak = ft.maximum(state[0], ft.max(scores, axis=-1, keepdims=True))
                return peak, ft.exp(state[0] - peak) * state[1] + ft.sum(ft.exp(scores - peak), axis=-1, keepdims=True)

            return ft.fold(absorb, ks, init=(ft.full((16, 1), HIDDEN, "float32"), ft.zeros((16, 1), "float32")))[1]

        return ft.map(row, qs)

    made = drawn(program, {name: Random("float16", (16, 16), 3, scale=0.25) for name in ("qs", "ks")})
    assert votes_in_a_round(checked(made, device)) == votes


def test_a_state_that_can_grow_is_watched(device):
    def program(qs, ks):
        def row(q):
            def absorb(state, k):
                scores = ft.tanh((q @ k.T).astype("float32"))
                shift = state[0] + ft.max(scores, axis=-1, keepdims=True)
                return shift, state[1] + ft.sum(ft.exp(scores - shift), axis=-1, keepdims=True)

            return ft.fold(absorb, ks, init=(ft.zeros((16, 1), "float32"),) * 2)[1]

        return ft.map(row, qs)

    made = drawn(program, {name: Random("float16", (16, 16), 3, scale=0.25) for name in ("qs", "ks")})
    assert votes_in_a_round(checked(made, device)) == 1
