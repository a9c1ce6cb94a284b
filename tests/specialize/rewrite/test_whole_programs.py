"""Sorting, groups, chosen matrices and loops that stop take work and memory in proportion to what they must do."""

import itertools

import numpy as np
import pytest
from specialize_helpers import checked, sample, work_on

import fractalnb as ft
from fractalnb.cuda.printer.kernel import print_kernel
from fractalnb.data.device_array import DeviceArray
from fractalnb.ir.nest import Definition
from fractalnb.ir.skeleton import walk
from fractalnb.runtime import backends
from fractalnb.runtime.queues import PlainQueue
from fractalnb.testing import assert_agrees, differentiated


def blank(*shape, dtype="float32"):
    return DeviceArray(0, shape, dtype, None)


def listed(*shape, dtype="float32"):
    return ft.from_dense(blank(*shape, dtype=dtype), 1)


def launches(program, *arguments, backend):
    program = program.on(backend)
    return backends.execute(backend, program._bind(*arguments), program._options).launches


def test_a_sort_takes_as_many_passes_whatever_its_length():
    short, long = (ft.program(ft.argsort).explain(listed(count)) for count in (1 << 20, 1 << 22))
    assert short.launches == long.launches < 30 and long.scratch_bytes < 32 << 22 and not long.slow
    assert long.sequential_steps < 2000


def test_the_gradient_of_a_gather_takes_few_launches():
    gathered = ft.program(lambda ids, xs: ft.gather(xs, ids))
    explained = ft.vjp(gathered, argnums=1).explain(
        listed(1 << 22, dtype="int32"), listed(200_000, 8), listed(1 << 22, 8)
    )
    assert explained.launches < 20 and explained.sequential_steps < 1000 and not explained.slow


def test_keys_of_few_bits_take_few_passes():
    group = ft.program(lambda keys, count: ft.map(ft.length, ft.group_by(keys, keys, count)))
    few, many = (group.explain(listed(1 << 20, dtype="int32"), count).launches for count in (10, 1 << 20))
    assert few < many / 2


def test_messages_take_memory_for_the_edges_and_not_for_every_pair():
    program, given = sample("graph_network", hidden=64, dtype="float16")
    nodes, edges = 100_000, 1_000_000
    given |= {"nodes": listed(nodes, 64, dtype="float16")} | dict.fromkeys(
        ("sources", "targets"), listed(edges, dtype="int32")
    )
    explained = program.explain(**given)
    assert explained.scratch_bytes < 500 * edges and explained.instructions == ["wgmma"] and not explained.slow
    backward = differentiated(program).explain(**given)
    assert backward.scratch_bytes < 2500 * edges and not backward.slow


def by_groups(xs, keys, ws):
    return ft.map(lambda ys, w: ft.sum(ft.map(lambda y: ft.tanh(y @ w), ys)), ft.group_by(keys, xs, ft.length(ws)), ws)


CHOSEN = {
    "an index": lambda xs, keys, ws: ft.map(lambda x, j: x @ ws[j], xs, keys),
    "on the left": lambda xs, keys, ws: ft.map(lambda x, j: ws[j] @ x, xs, keys),
    "or zeros": lambda xs, keys, ws: ft.map(lambda x, j: ft.cos(x @ ws.get(j - 1, 0)), xs, keys),
    "after a filter": lambda xs, keys, ws: ft.map(
        lambda x: x[0] @ ws[x[1]], ft.filter(lambda x: x[1] != 1, (xs, keys))
    ),
    "groups": by_groups,
    "before a scan": lambda xs, keys, ws: ft.scan(lambda h, x: ft.sin(h) / 2 + x[0] @ ws[x[1]], (xs, keys), xs[0]),
}


@pytest.mark.parametrize("name", CHOSEN)
def test_rows_that_choose_their_matrices_are_one_grouped_product(name, device):
    rng = np.random.default_rng(0)
    given = {
        "xs": ft.from_dense(rng.normal(size=(200, 64)).astype("float16"), 1),
        "keys": ft.from_dense(rng.choice(4, 200, p=[0.8, 0.1, 0, 0.1]).astype("int32"), 1),
        "ws": ft.from_dense(rng.normal(0, 0.1, (4, 64, 64)).astype("float16"), 1),
    }
    work = checked((ft.program(CHOSEN[name]), given), device)
    (product,) = (stage for group in work.groups for stage in group.stages if stage.products)
    assert work.plan.instructions == ("wgmma",) and [axis.name for axis in product.points] == ["block"]


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda xs, keys, ws: ft.map(lambda x, j: x @ ws[j], xs, keys), (64, 64)),
        (lambda xs, keys, ws: ft.map(lambda w: xs[0] @ w, ws[keys[0] % 2 :]), (64,)),
        (lambda xs, keys, ws: ft.map(lambda j: xs[0] @ ws[j], ft.unstack(ft.top_k(xs[1], 2)[1])), (64,)),
    ],
    ids=["rows that fill tiles", "a walk along a list", "two rows"],
)
def test_rows_are_not_sorted_where_that_gains_nothing(function, shape):
    given = {"xs": listed(200, *shape), "keys": listed(200, dtype="int32"), "ws": listed(64, 64, 64)}
    assert "group_products" not in work_on((ft.program(function), given)).passes


def test_the_gradient_of_a_mixture_of_experts_is_on_tensor_cores_too():
    program, given = sample("mixture_of_experts", dtype="bfloat16")
    given |= {"xs": listed(8192, 256, dtype="bfloat16"), "router": blank(256, 8, dtype="bfloat16")}
    given |= {"ups": blank(8, 256, 512, dtype="bfloat16"), "downs": blank(8, 512, 256, dtype="bfloat16")}
    explained = differentiated(program).explain(**given)
    assert explained.instructions == ["wgmma"] and not explained.slow and explained.scratch_bytes < 200 << 20


@pytest.mark.parametrize("backend", ["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_launches_follow_the_steps_that_ran_and_not_the_limit(backend):
    def settle(xs, w, limit):
        return ft.map(lambda x: ft.while_loop(lambda h: h[0] > 1, lambda h: h @ w, x, limit), xs)

    xs, w = ft.from_dense(np.full((2, 8), 9, np.float32), 1), np.eye(8, dtype=np.float32) / 2
    small, large = (launches(ft.program(settle), xs, w, limit, backend=backend) for limit in (100, 10**9))
    assert small == large < 60


@pytest.mark.parametrize("beams", [(), (3,)])
def test_the_gradient_of_a_weight_in_a_loop_that_stops_is_one_product(beams, backend):
    def settle(xs, w):
        return ft.map(lambda x: ft.while_loop(lambda h: h.ravel()[0] > 1, lambda h: h @ w, x, 6), xs)

    rng, program = np.random.default_rng(0), differentiated(ft.program(settle))
    xs = ft.from_dense(np.stack([x * rng.uniform(1, 1.2, (*beams, 16)) for x in (5, 0.5, 2.5)]).astype("float16"), 1)
    w = (np.eye(16) / 2 + rng.normal(0, 0.002, (16, 16))).astype("float16")
    assert not program.explain(xs, w).slow
    assert_agrees(program, xs, w, backend=backend)


def test_a_step_of_generation_stores_one_token_and_copies_no_cache():
    work = work_on(sample("gpt2", lengths=(300, 100), limit=32, hidden=64, dtype="bfloat16"))
    stepping = [group for group in work.groups if any(loop.signal for loop in group.loops)]
    stored = [work.plan.elements[each] for group in stepping for each in group.definitions if each.kind != "alarm"]
    assert any(len(group.loops) == 2 for group in stepping) and not any(group.has_waits for group in stepping)
    assert max(stored) < 300 * 64


def test_in_a_step_of_generation_each_head_has_a_block_that_shares_the_cache_among_its_threads():
    work = work_on(sample("gpt2", lengths=(300,) * 32, limit=8, hidden=512, heads=8, depth=1, dtype="bfloat16"))
    stepping = (group for group in work.plan.groups if any(loop.signal for loop in group.kernel.group.loops))
    (mixing,) = (group for group in stepping if any("mixed" in each.name for each in group.kernel.group.definitions))
    assert [launch.blocks for launch in mixing.launches] == [32 * 8]
    names = {each.name for each in mixing.kernel.group.definitions}
    assert {"reduce_tensor", "exp"} < names and mixing.kernel.blocks_per_processor > 1


@ft.program
def attending(qs, ks, vs):
    def step(state):
        q, ks, vs = state
        ks, vs = ft.join(ks, [q]), ft.join(vs, [2 * q])
        scores = ft.map(lambda k: ft.sum(q * k, axis=-1, keepdims=True) / 8, ks)
        mixed = ft.sum(ft.map(lambda weight, v: weight * v, ft.softmax(scores), vs))
        return (mixed, ks, vs), mixed, mixed[0, 0] > 0

    return ft.map(lambda *state: ft.unfold(step, state, 2)[1], qs, ks, vs)


@pytest.mark.parametrize("lengths", [(1030, 0), (3, 0, 9, 1) * 13], ids=["past shared memory", "a warp for a head"])
def test_the_attention_of_a_step_takes_one_kernel(lengths, device):
    rng = np.random.default_rng(0)
    qs = ft.from_dense(rng.standard_normal((len(lengths), 5, 56), "float32"), 1)
    ks, vs = (ft.from_lengths(rng.standard_normal((sum(lengths), 5, 56), "float32"), lengths) for _ in range(2))
    groups = work_on((attending, {"qs": qs, "ks": ks, "vs": vs})).groups
    assert sum(any(each.body.reduces for each in group.definitions) for group in groups) == 1
    assert_agrees(attending, qs, ks, vs, backend=device)


def test_a_product_of_few_rows_and_columns_is_shared_among_more_blocks_than_its_columns_give():
    product = ft.program(lambda xs, w: ft.map(lambda x: x @ w, xs))
    given = {"xs": listed(32, 3072, dtype="bfloat16"), "w": blank(3072, 768, dtype="bfloat16")}
    (group,) = work_on((product, given)).plan.groups
    assert [launch.blocks for launch in group.launches] == [2 * 768 // 32]


def test_later_steps_encode_only_the_launches_whose_addresses_change(monkeypatch):
    encoded, encode = [], PlainQueue.encode
    monkeypatch.setattr(PlainQueue, "encode", lambda *given: encoded.append(given) or encode(*given))
    program, given = sample("gpt2", lengths=(2,), limit=4, hidden=8)
    made = launches(program, *(given[name] for name in ("prompts", "model", "limit")), -1, 0, backend="emulator")
    assert 0 < len(encoded) < 0.6 * made


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_the_kernels_of_a_step_start_early_and_wait_before_they_touch_what_others_write(target):
    for group in work_on(sample("gpt2", hidden=64, dtype="bfloat16"), target=target).plan.groups:
        kernel, printed = group.kernel, print_kernel(group.kernel)
        early = target == "sm_90" and any(loop.signal for loop in kernel.group.loops)
        assert printed.starts_early == ("await_earlier" in printed.source) == early
        written = {value for source, value in kernel.parameters.items() if isinstance(source, Definition)}
        for block in (block for stage in kernel.stages for block in stage.blocks.values() if early):
            before = itertools.takewhile(lambda each: each.attributes.get("name") != "await_earlier", walk(block))
            assert all(written.isdisjoint(each.operands) for each in before)


def test_a_state_that_changes_by_single_elements_is_not_copied_and_nor_is_its_cotangent():
    def spread(xs, places, table):
        return ft.fold(lambda table, x: table.at[x[1]].add(ft.sin(table[x[1] // 2]) * x[0]), (xs, places), table)

    arguments = listed(40, 4), listed(40, dtype="int32"), listed(1 << 20, 4)
    for program in ft.program(spread), differentiated(ft.program(spread)):
        work = work_on((program, dict(zip(("xs", "places", "table"), arguments))))
        stepping = [stage for group in work.plan.groups if group.steps >= 40 for stage in group.kernel.group.stages]
        assert stepping and not any(stage.rows for stage in stepping)


def test_explain_says_why_a_state_is_copied():
    def scaled(xs, table):
        return ft.fold(lambda table, x: table.at[0].set(ft.sum(table) * x), xs, table)

    (slow,) = ft.program(scaled).explain(listed(5), listed(1000)).slow
    assert "copies a whole state" in slow.reason and "more of it than single elements" in slow.reason


@pytest.mark.parametrize(
    "each",
    [ft.cumsum, lambda xs: ft.sort(xs, key=lambda x: x[0]), lambda xs: xs],
    ids=["scan", "sort", "result"],
)
@pytest.mark.sampled(2)
def test_groups_that_are_taken_one_by_one_have_room_only_for_the_longest(each, backend):
    program = ft.program(lambda keys, xs: ft.map(each, ft.group_by(keys, xs, 130)))
    rng = np.random.default_rng(0)
    keys = ft.from_dense(np.int32([0] * 20 + rng.integers(130, size=110).tolist()), 1)
    xs = ft.from_dense(rng.standard_normal((130, 64), "float32"), 1)
    work = work_on((program, {"keys": keys, "xs": xs}))
    work.settle()
    assert max(work.plan.elements.values()) < 130 * 130 * 64 / 4
    assert_agrees(program, keys, xs, backend=backend)


def test_the_gradient_of_a_loop_whose_limit_is_never_above_zero(device):
    def unchanged(x, xs):
        def step(h, _):
            return ft.while_loop(lambda s: s[0] > 0, lambda s: s, h, (x[0] > 0) - 1)

        return ft.scan(step, xs, init=x)

    xs = ft.from_lists([1, 2], 1)
    assert_agrees(differentiated(ft.program(unchanged)), np.ones(70, "float32"), xs, backend=device)
