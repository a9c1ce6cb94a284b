"""The derived tiles on the back ends, where weights are rounded and what is not finite could spread."""

import numpy as np
import pytest
from derived_helpers import errors, gradients, numbers, widened
from pair_models import MODELS, attend, batched, layers, mixed, scores, tokens

import fractalnb as ft
from fractalnb.runtime.explain.work import Work
from fractalnb.testing import assert_agrees

TOLERANCES = {"bfloat16": 2**-6, "float16": 2**-9, "float32": 2**-16}
LENGTHS = 135, 0, 3  # more than a tile


def as_written(program, *arguments):
    """In float64, and compiled, since the reference would take seconds for so many pairs."""
    return program.on("cpu", schedule=ft.Schedule(online_reductions=False))(*widened(arguments))


def assert_close(program, backend, arguments, **options):
    found = errors(program.on(backend, **options)(*arguments), as_written(program, *arguments))
    assert np.max(found) < TOLERANCES[arguments[0].dtype.name], found


# Dropout draws other numbers in float64.
@pytest.mark.parametrize("name", ["causal", *sorted(set(MODELS) - {"causal", "dropout"})])
@pytest.mark.sampled(1)
def test_values_and_gradients_on_tensor_cores(name, device):
    for program in batched(name), gradients(batched(name)):
        assert_close(program, device, tokens("bfloat16", 32, LENGTHS))


@pytest.mark.parametrize("name", ["causal", "window"])
@pytest.mark.sampled(1)
def test_float32_tiles_stay_on_the_chip(name, device):
    given = tokens("float32", 16, LENGTHS)
    for program in batched(name), gradients(batched(name)):
        assert program.on("emulator", target="sm_90").explain(*given).slow == []
        assert_close(program, device, given)


@pytest.mark.parametrize(("dtype", "target"), [("float16", "sm_80"), ("float32", "sm_90"), ("float16", "sm_75")])
@pytest.mark.sampled(0)
def test_other_instructions(dtype, target, device):
    for program in batched("window"), gradients(batched("window")):
        assert_close(program, device, tokens(dtype, 24, LENGTHS), target=target)


def test_the_padding_between_heads_of_an_odd_width_is_not_read(device):
    def program(qs, ks, vs):
        def token(q):
            weights = ft.softmax(ft.map(lambda k: ft.sum(q.astype("float32") * k, -1), ks))
            return ft.sum(ft.map(lambda weight, v: weight[:, None] * v, weights, vs)).astype(q.dtype)

        return ft.map(token, qs)

    rng = np.random.default_rng(0)
    given = [ft.from_dense(rng.normal(0, 0.5, (5, 2, width)).astype("float16"), 1) for width in (16, 16, 9)]
    assert_agrees(ft.program(program).on(device, target="sm_90"), *given)


@pytest.mark.sampled(1)
def test_dropout_draws_what_the_definition_does(backend):
    assert_agrees(batched("dropout"), *tokens("bfloat16", 16, (20, 3)), backend=backend)


@pytest.mark.gpu
def test_gradients_repeat_to_the_bit():
    program, given = gradients(batched("causal")).on("cuda"), tokens("bfloat16", 64, (3000, 700))
    first, second = (numbers(program(*given)) for _ in range(2))
    assert all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


def test_new_lengths_compile_nothing():
    program = batched("causal").on("emulator", target="sm_90")
    calls = (program._bind(*tokens("bfloat16", 32, each)) for each in ((9, 3), (4, 0, 140), (200, 10) * 40))
    plans = [Work(call, program._options).plan for call in calls]
    assert len({group.kernel for plan in plans for group in plan.groups}) == 1


@pytest.mark.parametrize("spoiled", [0, 1, 2], ids=["query", "key", "value"])
@pytest.mark.sampled(2)
def test_a_nan_reaches_no_earlier_token_and_no_other_list(spoiled, backend):
    given = tokens("bfloat16", 16, (80, 5))
    given[spoiled].values[70] = np.nan
    (found,) = numbers(batched("causal").on(backend)(*given))
    assert np.isfinite(found[:70]).all() and np.isfinite(found[80:]).all() and np.isnan(found[70]).all()


@pytest.mark.sampled(1)
def test_a_nan_in_a_gradient_stays_within_its_list(backend):
    given = tokens("bfloat16", 16, (20, 5))
    given[1].values[18] = given[2].values[18] = np.nan
    assert all(np.isfinite(each[20:]).all() for each in numbers(gradients(batched("causal")).on(backend)(*given)))


def test_keys_past_a_slice_are_never_used(backend):
    @ft.program
    def cached(qss, kss, vss, n):
        return ft.map(lambda qs, ks, vs: ft.map(lambda q: attend(q, ks[:n], vs[:n]), qs), qss, kss, vss)

    qss, kss, vss = tokens("bfloat16", 16, (20,))
    kss.values[9:] = vss.values[9:] = np.nan
    assert np.isfinite(numbers(cached.on(backend)(qss, kss, vss, 9))[0]).all()
    assert_agrees(cached, qss, kss, vss, 9, backend=backend)


def test_no_keys_give_zeros_and_no_finite_score_gives_nan(backend):
    def hidden(qs, ks, vs):
        def token(i, q):
            own = ft.map(lambda j, s: ft.where(j < i, s, -np.inf), *ft.enumerate(scores(q, ks)))
            return mixed(ft.softmax(own), vs)

        return ft.map(token, *ft.enumerate(qs))

    given = tokens("bfloat16", 16, (4,))
    (empty,) = numbers(batched("strictly_earlier").on(backend)(*given))
    (undefined,) = numbers(ft.program(lambda *lists: ft.map(hidden, *lists)).on(backend)(*given))
    assert not empty[0].any() and np.isnan(undefined[0]).all()
    np.testing.assert_allclose(undefined[1:], empty[1:], atol=0.02)


def test_scores_that_are_all_very_low_give_the_mean(backend):
    given = tokens("bfloat16", 16, (7,))
    (found,) = numbers(batched("all_scores_alike").on(backend)(*given))
    np.testing.assert_allclose(found, np.broadcast_to(numbers(given[2])[0].mean(0), found.shape), atol=0.02)


def test_a_window_whose_start_is_below_zero_is_empty(backend):
    given = tokens("bfloat16", 16, (12, 3))
    (found,) = numbers(batched("window_that_wraps").on(backend)(*given))
    assert not found[:5].any() and found[5:].any(axis=(1, 2)).all()
    assert_agrees(batched("window_that_wraps"), *given, backend=backend)


def test_a_distance_is_not_expanded_into_products(backend):
    """The squares of points near 1000 would cancel in float32."""
    nearest = ft.program(lambda qs, ks: ft.map(lambda q: ft.min(ft.map(lambda k: ft.sum((q - k) ** 2), ks)), qs))
    qs, ks = (np.random.default_rng(n).normal(1000, 0.1, (n, 16)).astype("float32") for n in (20, 200))
    (found,) = numbers(nearest.on(backend)(ft.from_dense(qs, 1), ft.from_dense(ks, 1)))
    np.testing.assert_allclose(found, ((qs[:, None].astype("float64") - ks) ** 2).sum(-1).min(1), rtol=1e-5)


@pytest.mark.sampled(0)
def test_layers_in_a_fold(backend):
    drawn = np.random.default_rng(1).normal(0, 0.2, (3, 2, 32, 32)).astype("float16")
    given = tokens("float16", 32, LENGTHS)[0], *(ft.from_dense(each, 1) for each in drawn)
    assert_close(gradients(layers), backend, given)


def test_the_check_knows_how_the_derived_backward_pass_rounds():
    """Where one key has nearly all the weight, a query's gradient is small beside the rounding of the result."""
    qss, kss, vss = tokens("bfloat16", 64, (2,))
    flow = tokens("bfloat16", 64, (2,), seed=1)[0]
    kss.values[1, 0], flow.values[1, 0] = qss.values[1, 0], np.roll(vss.values[1, 0], 1)
    report = ft.check(ft.vjp(batched("causal")), qss, kss, vss, flow, backend="cpu")
    assert report.ok and report.calibrated, report
