"""Which scans get the chunked form, and that the derived program has the loop's values and gradients in float64."""

import functools

import linear_models as models
import numpy as np
import pytest
from derived_helpers import errors
from linear_models import MODELS, SPELLINGS, STEPS, batched, forms, head_data, model_data, one_head

import fractalnb as ft
from fractalnb.interp.reference import evaluate
from fractalnb.testing import assert_agrees, differentiated
from fractalnb.transform.pipeline import optimize

LONG = {"dtype": "bfloat16", "rows": 64, "columns": 64, "lengths": (640, 0, 100)}


def assert_derived_alike(program, *arguments, gradients=True):
    """The reference runs both programs, so this is about the algebra alone."""
    assert forms(program, *arguments)
    for each in (program, differentiated(program))[: 1 + gradients]:
        call = each._bind(*arguments)
        found, expected = (evaluate(f, call.values) for f in (optimize(call.function, ft.Schedule()), call.function))
        assert np.max(errors(found, expected)) < 1e-10


def plan_of(program, *arguments, **options):
    return program.on("emulator", **{"target": "sm_90"} | options).explain(*arguments)


@functools.cache
def planned(function, training):
    program = batched(function)
    return plan_of(differentiated(program) if training else program, *model_data(function, **LONG))


@pytest.mark.parametrize("name", STEPS)
def test_a_step_has_the_values_of_its_loop(name):
    assert_derived_alike(one_head(name), *head_data(name), gradients=False)


@pytest.mark.parametrize(("reverse", "before"), [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize("name", STEPS)
@pytest.mark.sampled(6)
def test_a_step_has_the_gradients_of_its_loop(name, reverse, before):
    assert_derived_alike(one_head(name, reverse, before), *head_data(name))


@pytest.mark.parametrize("name", SPELLINGS | MODELS)
def test_a_model_has_the_values_of_its_loop(name):
    function = (SPELLINGS | MODELS)[name]
    assert_derived_alike(batched(function), *model_data(function, lengths=(10, 0, 1)), gradients=False)


@pytest.mark.parametrize("name", SPELLINGS | MODELS)
@pytest.mark.sampled(4)
def test_a_model_has_the_gradients_of_its_loop(name):
    function = (SPELLINGS | MODELS)[name]
    assert_derived_alike(batched(function), *model_data(function))


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.sampled(4)
def test_spellings_get_the_same_kind_of_plan(name, training):
    """`by_index` sorts its indices for the gradient, and a checkpoint goes through the chunks once more."""

    plan, usual = planned(SPELLINGS[name], training), planned(models.plain, training)
    assert (plan.instructions, plan.slow) == (["wgmma"], []) and plan.scratch_bytes < 3 * usual.scratch_bytes
    if not (training and name in ("by_index", "checkpointed_layer")):
        assert plan.sequential_steps == 10 * (1 + training) and plan.launches <= usual.launches + (5 if training else 1)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("no decay", "S = S + outer(k, v), read as q @ S, goes in chunks of 64 tokens"),
        ("rows and columns", "S = d * diag(d) @ S @ diag(e) + outer(k, v)"),
        ("reset", "S = d * S + outer(k, v), with resets"),
        ("reflection, transposed", "S = d * S + outer(k, v + k @ S)"),
        ("two deltas", "chunks of 32 tokens"),
    ],
)
def test_the_form_is_named(name, form):
    (found,) = forms(one_head(name), *head_data(name))
    assert form in found


@pytest.mark.parametrize(
    ("dtype", "target", "instruction"),
    [("float16", "sm_90", "wgmma"), ("bfloat16", "sm_80", "mma"), ("float32", "sm_90", "fma")],
)
def test_the_data_and_the_target_choose_the_instruction(dtype, target, instruction):
    plan = plan_of(batched(models.plain), *model_data(models.plain, **LONG | {"dtype": dtype}), target=target)
    assert plan.instructions == [instruction] and plan.sequential_steps <= 20 and not plan.slow


def test_the_switch_keeps_the_loop():
    program, arguments = batched(models.plain), model_data(models.plain, **LONG)
    assert not forms(program, *arguments, schedule=ft.Schedule(chunked_scans=False))
    assert plan_of(program, *arguments, schedule=ft.Schedule(chunked_scans=False)).sequential_steps == 640


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.sampled(1)
def test_memory_and_steps_follow_the_length_and_no_list_is_padded_to_the_longest(training):
    program = differentiated(one_head("gated delta")) if training else one_head("gated delta")
    short, long, mixed = (
        plan_of(program, *head_data("gated delta", "bfloat16", 64, 64, lengths))
        for lengths in ((640,), (6400,), (6400, *[1] * 10))
    )
    assert long.sequential_steps == mixed.sequential_steps == 10 * short.sequential_steps == 100 * (1 + training)
    assert long.launches == short.launches and long.scratch_bytes <= 11 * short.scratch_bytes
    assert mixed.scratch_bytes < 1.5 * long.scratch_bytes < 6400 * 64 * 64 * 4 / 8  # an eighth of all the states


@pytest.mark.parametrize("name", ["two_decays", "one_state_keys_another"])
def test_each_of_two_matrices_goes_in_chunks(name):
    assert len(forms(batched(MODELS[name]), *model_data(MODELS[name]))) == 2


@pytest.mark.parametrize("name", ["mlstm", "normalized"])
def test_a_normalizer_is_a_scale_of_the_read_and_neither_is_stored(name):
    plan = plan_of(batched(MODELS[name]), *model_data(MODELS[name], **LONG | {"columns": 256, "lengths": (6400,)}))
    one_result = 6400 * 2 * 256 * 2
    assert plan.sequential_steps < 1000 and plan.scratch_bytes < one_result and not plan.slow


def test_a_few_steps_are_not_worth_a_chunk():
    def two_tokens(qs, ks, vs, gs):
        return models.plain(*(ft.unstack(ft.stack([xs[0], xs[1]])) for xs in (qs, ks, vs, gs)))

    assert not forms(batched(two_tokens), *model_data(two_tokens))


@pytest.mark.sampled(0)
def test_second_order_gradients():
    first = differentiated(one_head("gated delta"))
    assert_derived_alike(first, *head_data("gated delta", lengths=(66, 2)))


# Decays and keys that break the usual short cuts.


@pytest.mark.parametrize("shape", [(), (8, 1), (9,)], ids=["head", "rows", "columns"])
@pytest.mark.parametrize("decays", [(0, 1, 1, 1, 0.9), (-0.9, 0.8), (1.1, 1.0), (0.2,)], ids=str)
@pytest.mark.sampled(4)
def test_a_decay_may_be_zero_negative_or_above_one(decays, shape):
    starts, lists = head_data("no decay")
    lists["d"] = ft.from_lengths(np.random.default_rng(0).choice(np.array(decays, float), (70, *shape)), (67, 0, 3))
    assert_derived_alike(models.decayed(lambda d: d), starts, lists)


@pytest.mark.parametrize("shape", [(), (8, 1), (9,)], ids=["head", "rows", "columns"])
@pytest.mark.sampled(2)
def test_the_logarithm_of_a_decay_may_be_huge_or_infinite(shape):
    starts, lists = head_data("no decay")
    drawn = np.random.default_rng(0).choice([-np.inf, -1e9, *[-0.01] * 20], (70, *shape))
    assert_derived_alike(models.decayed(ft.exp), starts, lists | {"d": ft.from_lengths(drawn, (67, 0, 3))})


def test_the_first_decay_of_a_scan_without_init_is_never_used():
    lists = model_data(models.no_init, lengths=(5,))
    lists[3].values[0] = np.nan
    assert_derived_alike(batched(models.no_init), *lists, gradients=False)


def unit(x):
    return x / ft.sqrt(x @ x)


def written(s, x):
    return s + ft.outer(unit(x["k"]), x["v"])


# In each of these, nothing of a token counts if its `ok` and `other` are both false.
SKIPPING = {
    "a normalized key": lambda s, x: ft.where(x["ok"], written(0.9 * s, x), s),
    "a scale": lambda s, x: s + ft.where(x["ok"], x["b"] * ft.outer(x["k"], x["v"]), 0),
    "feedback": lambda s, x: ft.where(x["ok"], models.delta(ft.exp(x["g"]) * s, unit(x["k"]), x["v"], x["b"]), s),
    "a reset": lambda s, x: ft.where(x["ok"], models.delta(ft.exp(x["g"]) * s, unit(x["k"]), x["v"], x["b"]), 0),
    "two conditions": lambda s, x: ft.where(
        x["ok"], written(s, x), ft.where(x["other"], models.delta(s, unit(x["k"]), x["v"], x["b"]), s)
    ),
    "some rows": lambda s, x: ft.where((x["ok"] & (ft.arange(8) < 5))[:, None], written(x["b"] * s, x), s),
    "some columns": lambda s, x: ft.where(x["ok"] & (ft.arange(9) < 5), written(x["b"] * s, x), s),
}


@pytest.mark.parametrize("name", SKIPPING)
def test_a_token_that_is_skipped_may_hold_nan(name):
    def token(s, x):
        s = SKIPPING[name](s, x)
        return s, x["q"] @ s

    ok, other = np.arange(70) % 3 > 0, np.arange(70) % 6 == 0
    starts, lists = head_data("gated delta")
    for each in "kvgb":
        lists[each].values[~(ok | other)] = np.nan
    lists |= {"ok": ft.from_lengths(ok, (67, 0, 3)), "other": ft.from_lengths(other, (67, 0, 3))}
    program = ft.program(lambda starts, lists: ft.map(lambda s, xs: ft.map_accum(token, xs, init=s), starts, lists))
    assert_derived_alike(program, starts, lists)


@pytest.mark.parametrize("columns", [np.ones(9, bool), np.arange(9) < 5], ids=["a reset", "some columns"])
def test_a_read_that_is_masked_meets_no_nan_of_the_state(columns):
    def token(s, x):
        kept = ft.where(x["b"] > 0.5, s, 0)
        return kept + ft.outer(x["k"], x["v"]), x["q"] @ ft.where(columns, kept, 0)

    starts, lists = head_data("number", b=np.arange(70) % 10 != 6)
    lists["v"].values[(np.arange(70) == 5)[:, None] | ~columns] = np.nan
    program = ft.program(lambda starts, lists: ft.map(lambda s, xs: ft.map_accum(token, xs, init=s)[1], starts, lists))
    assert_derived_alike(program, starts, lists, gradients=False)


def test_a_gradient_that_is_stopped_at_a_broadcast_stays_stopped():
    program = models.decayed(
        lambda d: ft.exp(ft.broadcast_to(d, (8, 9))) * ft.stop_gradient(ft.broadcast_to(d, (8, 9)))
    )
    starts, lists = head_data("number")
    assert_derived_alike(program, starts, lists | {"d": lists["b"]})


def test_lengths_around_a_chunk_with_first_and_last_states():
    assert_derived_alike(one_head("gated delta"), *head_data("gated delta", lengths=(0, 1, 63, 64, 65)))


# What has no chunked form says why.


def refused(update, read=lambda q, s: q @ s):
    def program(qs, ks, vs):
        def step(s, x):
            s = update(s, *x[1:])
            return s, read(x[0], s)

        return ft.map_accum(step, (qs, ks, vs), init=ft.zeros((16, 16)))[1]

    return program


def with_momentum(qs, ks, vs):
    def step(state, x):
        m = 0.9 * state[1] + ft.outer(*x[1:])
        return (state[0] + m, m), x[0] @ state[0]

    return ft.map_accum(step, (qs, ks, vs), init=(ft.zeros((16, 16)),) * 2)[1]


def with_a_controller(qs, ks, vs):
    def step(state, x):
        s, h = state
        return (s + ft.outer(h, x[2]), ft.tanh(x[0] @ s)), h

    return ft.map_accum(step, (qs, ks, vs), init=(ft.zeros((16, 16)), ft.zeros(16)))[1]


MIXING = np.tri(16, dtype="float32")
REFUSALS = {
    "applies tanh to the state": refused(lambda s, k, v: ft.tanh(s + ft.outer(k, v))),
    "multiplies the state by itself": refused(lambda s, k, v: s * s + ft.outer(k, v)),
    "by a full matrix": refused(lambda s, k, v: MIXING @ s + ft.outer(k, v)),
    "takes the diagonal": refused(lambda s, k, v: (ft.eye(16) * ft.tanh(k * MIXING)) @ s + ft.outer(k, v)),
    "another axis than a read": refused(lambda s, k, v: s @ MIXING + ft.outer(k, v)),
    "takes the state apart": refused(lambda s, k, v: s[::-1] + ft.outer(k, v)),
    "read along two of its axes": refused(lambda s, k, v: s + ft.outer(k, v), lambda q, s: q @ s + s @ q),
    "hides some rows": refused(lambda s, k, v: s + ft.outer(k, v), lambda q, s: q @ ft.where(q[:, None] > 0, s, 0)),
    "every state is a result": lambda qs, ks, vs: ft.cumsum(ft.map(ft.outer, ks, vs)),
    "no sum of a few outer products": with_momentum,
    "feed each other": with_a_controller,
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_scan_that_stays_sequential_says_why(reason):
    xs = ft.from_dense(np.zeros((100, 16), "float32"), 1)
    (place,) = (each for each in plan_of(ft.program(REFUSALS[reason]), xs, xs, xs).slow if "chunks" in each.reason)
    assert reason in place.reason and place.file == __file__ and place.line


def flat_pairs(x):
    return ft.reshape(x[:, :, None] * x[:, None, :], (8, -1))


FEATURE_MAPS = {
    "second order": lambda x: ft.concat([ft.ones((8, 1), x.dtype), x, flat_pairs(x)], axis=-1),
    "only the pairs": flat_pairs,
    "a product, as a sum": lambda x: ft.sum(x[:, :, None] * MIXING, axis=1),
}


def normalized(features, dtype):
    """The slow places of linear attention with 8 heads, so that the normalizer too has the shape of a matrix."""

    def step(state, x):
        q, k = features(x), features(-x)
        s, z = state[0] + k[:, :, None] * x[:, None, :], state[1] + k
        return (s, z), ft.sum(q[:, :, None] * s, axis=1) / ft.sum(q * z, axis=-1, keepdims=True)

    size = features(np.ones((8, 16), dtype)).shape
    program = ft.program(lambda xs: ft.map_accum(step, xs, init=(ft.zeros((*size, 16)), ft.zeros(size)))[1])
    xs = ft.from_dense(np.zeros((100, 8, 16), dtype), 1)
    assert forms(program, xs)
    return plan_of(program, xs).slow


@pytest.mark.parametrize("name", FEATURE_MAPS)
def test_a_vector_for_each_head_has_no_chunks_to_miss(name):
    assert normalized(FEATURE_MAPS[name], "float32") == []


def test_the_user_is_not_told_to_convert_what_a_derived_form_has_widened():
    (place,) = normalized(FEATURE_MAPS["second order"], "float16")
    assert "too long for the registers" in place.reason


def test_a_state_whose_elements_decay_apart_has_no_product_to_miss():
    xs = ft.from_dense(np.zeros((100, 16), "float32"), 1)
    program = ft.program(refused(lambda s, k, v: ft.exp(k[:, None] * MIXING) * s + ft.outer(k, v)))
    assert not forms(program, xs, xs, xs) and not plan_of(program, xs, xs, xs).slow


@pytest.mark.parametrize("read", [lambda q, s: q @ s + s @ q, lambda q, s: q * ft.sum(s * ft.outer(q, q))])
def test_a_state_that_is_read_crosswise_is_stored_for_one_piece_at_a_time(read):
    def step(s, x):
        s = 0.9 * s + ft.outer(x, ft.tanh(x))
        return s, read(x, s)

    program = batched(lambda xs: ft.map_accum(step, xs, init=ft.zeros((32, 32))))
    xss = ft.from_lengths(np.random.default_rng(0).normal(size=(4096, 32)), [4096])
    assert plan_of(program, xss).scratch_bytes < 4096 * 32 * 32 * 8 / 8  # an eighth of all the states
    assert_agrees(program, ft.from_lengths(xss.values[:20], [17, 0, 3]), backend="emulator")
