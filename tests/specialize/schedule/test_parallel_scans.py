"""A step that is affine in its state scans in parallel, however it is spelled, and still gives the loop's numbers."""

import numpy as np
import pytest
from specialize_helpers import work_on

import fractalnb as ft
from fractalnb.data.device_array import DeviceArray
from fractalnb.specialize.plan import loops
from fractalnb.testing import assert_agrees, differentiated

IN_CHUNKS = ft.Schedule(scan_chunk=40)
TURN = np.array([[0.6, -0.8], [0.8, 0.6]], np.float32)
MOVES = np.log(np.array([[0.7, 0.3], [0.4, 0.6]], np.float32))

# The step, its initial state, and the dtype of its two lists.
STEPS = {
    "decay": (lambda h, a, b: a * h + b, 0.5, "float32"),
    "smoothing": (lambda h, a, b: h - (h - b) / (2 + a * a), 0.0, "float32"),
    "reset": (lambda h, a, b: ft.where(a > 0.9, b, -h * a + b), 1.0, "float32"),
    "segmented sum": (lambda h, a, b: b + ft.where(a > 0.5, 0, h), 0.0, "float32"),
    "half state": (lambda h, a, b: (a * 0.5 * h.astype("float32") + b).astype("float16"), 0.0, "float16"),
    "stabilizer": (lambda m, a, b: ft.maximum(m - abs(a), b), -np.inf, "float32"),
    "queue": (lambda h, a, b: ft.relu(h + b), 0.0, "float32"),
    "shortest": (lambda h, a, b: ft.minimum(abs(a) + h, b), np.inf, "float32"),
    "log space": (lambda h, a, b: ft.logaddexp(h - abs(a), b), -np.inf, "float32"),
    "clamps": (lambda h, a, b: ft.minimum(ft.maximum(h, a - 1), b + 1), 0.0, "float32"),
    "filter": (lambda s, a, b: (1.2 * s[0] - 0.5 * s[1] + b, s[0]), (0.3, -0.2), "float32"),
    "rotation": (lambda s, a, b: TURN @ s * 0.9 + b, np.ones(2, np.float32), "float32"),
    "best path": (lambda s, a, b: ft.max(s[:, None] + MOVES, axis=0) + b, np.zeros(2, np.float32), "float32"),
    "all paths": (lambda s, a, b: ft.logsumexp(s[:, None] + MOVES, axis=0) + b, np.zeros(2, np.float32), "float32"),
    "two sums": (lambda s, a, b: (s[0] + a, 0.5 * s[1] + s[0]), (0.0, 0.0), "float32"),
    "hash": (lambda h, a, b: h * 31 + a - b, 7, "int32"),
    "parity": (lambda h, a, b: (h & a) ^ b, 1, "int64"),
    "last positive": (lambda h, a, b: ft.where(a > 0, b, h), -1, "int32"),
}


def scanning(step, init, pattern=ft.scan, **options):
    def row(*lists):
        return pattern(lambda state, x: step(state, *x), lists, init=init, **options)

    return ft.program(lambda first, second: ft.map(row, first, second))


def numbers(lengths, dtype="float32", shape=(), seed=0):
    drawn = np.random.default_rng(seed).uniform(-1.3, 1.3, (2, sum(lengths), *shape))
    return [ft.from_lengths((each * (3000 if "int" in dtype else 1)).astype(dtype), lengths) for each in drawn]


def blanks(lengths, dtype="float32", shape=()):
    return [ft.from_lengths(DeviceArray(0, (sum(lengths), *shape), dtype, None), lengths)] * 2


def planned(program, first, second, schedule=None):
    return work_on((program, {"first": first, "second": second}), schedule).plan


@pytest.fixture
def many_rows(monkeypatch):
    """The kernels for a full GPU, in which a thread takes a vector of its own, at sizes that the emulator can run."""
    monkeypatch.setattr(loops, "FILLING_THREADS", 0)


@pytest.mark.parametrize("name", STEPS)
def test_a_long_list_takes_few_steps(name):
    step, init, dtype = STEPS[name]
    assert planned(scanning(step, init), *blanks([1 << 20], dtype)).sequential_steps < 1000


@pytest.mark.parametrize("name", ["decay", "stabilizer", "log space", "rotation"])
def test_so_does_its_gradient(name):
    step, init, dtype = STEPS[name]
    assert planned(differentiated(scanning(step, init)), *blanks([1 << 20], dtype)).sequential_steps < 2000


def test_a_flat_state_of_small_blocks_scans_like_the_blocks(device):
    program = scanning(lambda h, a, b: (h.reshape(4, 2) @ TURN).reshape(8) * 0.9 + b, ft.ones(8))
    assert planned(program, *blanks([1 << 20], shape=(8,))).sequential_steps < 1000
    for each in program, differentiated(program):
        assert_agrees(each.on(device, schedule=IN_CHUNKS), *numbers([0, 50, 1], shape=(8,)))


def test_a_flat_state_may_go_through_an_inner_scan():
    def turned(h):
        return (h.reshape(4, 2) @ TURN).reshape(8)

    def row(xs):
        return ft.scan(lambda h, x: ft.fold(lambda g, u: turned(g) + u * x, xs, init=turned(h)), xs, init=ft.ones(8))

    assert_agrees(ft.program(lambda xss: ft.map(row, xss)).on("cpu"), numbers([3, 0, 2], shape=(8,))[0])


def test_a_flat_state_keeps_its_stopped_gradient():
    program = scanning(lambda h, a, b: ft.stop_gradient((h.reshape(4, 2) @ TURN).reshape(8)) * a + b, ft.ones(8))
    assert_agrees(differentiated(program).on("cpu"), *numbers([5, 2], shape=(8,)))


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda h, a, b: (a * h + b) / ft.sum(a * h), "passes through `divide`"),
        (lambda h, a, b: a * h[::-1] + b, "links the elements"),
    ],
)
def test_a_scan_that_stays_in_order_names_the_cause(step, reason):
    (place,) = scanning(step, ft.ones(8)).explain(*blanks([1 << 20], shape=(8,))).slow
    assert reason in place.reason


def test_the_switch_keeps_the_order():
    program = scanning(*STEPS["decay"][:2])
    assert planned(program, *blanks([1 << 20]), ft.Schedule(parallel_scans=False)).sequential_steps == 1 << 20


def test_enough_rows_are_read_once():
    program = scanning(STEPS["decay"][0], ft.zeros(1024))
    wide, long = (planned(program, *blanks(lengths, shape=(1024,))) for lengths in ([2000] * 16, [32000]))
    assert (wide.launches, wide.sequential_steps) == (1, 2000)
    assert long.sequential_steps < 1000


def test_short_lists_are_not_padded_to_a_long_one():
    program = scanning(*STEPS["decay"][:2])
    plan = planned(program, *blanks([1 << 22] + [3] * 1000))
    assert sum(launch.blocks for group in plan.groups for launch in group.launches) < 2000


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.sampled(9)
def test_the_numbers_are_the_loop_s(name, device):
    step, init, dtype = STEPS[name]
    program = scanning(step, init, reverse=len(name) % 2).on(device, schedule=IN_CHUNKS)
    assert_agrees(program, *numbers([0, 1, 39, 40, 41, 100], dtype))


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.sampled(6)
def test_long_lists_whose_lanes_take_several_steps(name, device):
    step, init, dtype = STEPS[name]
    program = scanning(step, init, reverse=len(name) % 2).on(device, schedule=ft.Schedule(scan_chunk=450))
    assert_agrees(program, *numbers([1030, 129, 451, 3], dtype))


def test_lanes_that_take_several_steps_shorten_a_long_list():
    def steps(length):
        return planned(scanning(*STEPS["decay"][:2]), *blanks([length] * 64)).sequential_steps

    assert (steps(224), steps(256)) == (42, 24)


@pytest.mark.parametrize("name", ["decay", "reset", "stabilizer", "log space", "filter", "rotation"])
@pytest.mark.sampled(3)
def test_the_gradients_are_the_loop_s(name, device):
    step, init, dtype = STEPS[name]
    assert_agrees(differentiated(scanning(step, init)).on(device, schedule=IN_CHUNKS), *numbers([0, 90, 1], dtype))


@pytest.mark.parametrize("pattern", [ft.scan, ft.fold])
def test_a_wide_state_in_vectors(pattern, device, many_rows):
    program = scanning(STEPS["decay"][0], ft.ones(12), pattern).on(device, schedule=ft.Schedule(scan_chunk=3))
    assert_agrees(program, *numbers([0, 1, 3, 10], shape=(12,)))


def test_initial_and_last_states(device):
    def row(h, first, second):
        return ft.map_accum(lambda h, x: (x[0] * h + x[1], ft.sum(h * x[1])), (first, second), init=h)

    program = ft.program(lambda hs, first, second: ft.map(row, hs, first, second))
    hs = ft.from_dense(np.linspace(-1, 1, 32, dtype="float32").reshape(4, 8), 1)
    for each in (program, differentiated(program)):
        assert_agrees(each.on(device, schedule=ft.Schedule(scan_chunk=4)), hs, *numbers([0, 1, 4, 11], shape=(8,)))


def test_a_gain_that_is_a_reduction(device):
    def step(state, a, b):
        return state[1] * ft.tanh(ft.logsumexp(a)) + ft.max(b), state[0]

    program = scanning(step, (1.0, 0.5)).on(device, schedule=IN_CHUNKS)
    assert_agrees(program, *numbers([70, 0, 3], shape=(2,)))


def test_a_length_that_follows_from_data(device):
    def program(xss):
        return ft.map(lambda xs: ft.scan(lambda h, x: x * h + 1, ft.filter(lambda x: x > -1, xs), init=0.0), xss)

    assert_agrees(ft.program(program).on(device, schedule=ft.Schedule(scan_chunk=4)), numbers([0, 21, 2])[0])


def by_the_loop(step, init, first, second):
    with np.errstate(all="ignore"):
        return np.array([init := step(init, a, b) for a, b in zip(first, second)], np.float32)


def hazards(extra):
    """Decays and inputs for which a product of decays overflows, or cancels, though no state does."""
    places = np.arange(100 + extra)
    late, ones = 1.0 * (places >= len(places) - 10), np.ones(len(places))
    yield "a state of zero", 0, 1000 * ones, late
    yield "a fixed point", 1, 2 * ones, -ones
    yield "a tiny state", 1e-35, np.r_[[1e10] * 6, [1e-10] * 6, ones[12:]], 0 * ones
    yield "zeros", 1, np.where(places % 7, -1.1, np.exp(-np.inf)), ones
    yield "a NaN", 1, 0.5 * ones, np.where(places == 70, np.nan, 1)
    yield "an infinity", 1, 1e-3 * ones, np.where(places == 5, np.inf, 1)


@pytest.mark.parametrize(("width", "extra", "chunk"), [(1, 0, 40), (8, 0, 40), (1, 200, 256)])
def test_regrouping_loses_nothing_that_the_loop_keeps(width, extra, chunk, device):
    names, inits, *lists = zip(*hazards(extra))
    inits, first, second = (np.array(each, np.float32) for each in (inits, *lists))

    @ft.program
    def program(hs, first, second):
        return ft.map(lambda h, *xs: ft.scan(lambda h, x: x[0] * h + x[1], xs, init=h), hs, first, second)

    arguments = (ft.from_dense(each[..., None].repeat(width, -1), each.ndim) for each in (inits, first, second))
    found = np.asarray(program.on(device, schedule=ft.Schedule(scan_chunk=chunk))(*arguments).to_padded())
    for name, got, *case in zip(names, found[..., -1], inits, first, second):
        np.testing.assert_allclose(got, by_the_loop(STEPS["decay"][0], *case), rtol=1e-4, err_msg=name)


@pytest.mark.parametrize("name", ["reset", "segmented sum"])
def test_a_reset_clears_a_nan(name, device):
    first, second = np.full(100, 0.25, np.float32), np.ones(100, np.float32)
    first[[45, 90]], second[[3, 50]] = 1, np.nan
    program = scanning(*STEPS[name][:2]).on(device, schedule=IN_CHUNKS)
    found = program(*(ft.from_lengths(each, [100]) for each in (first, second))).to_padded()[0]
    assert np.flatnonzero(np.isnan(found)).tolist() == [*range(3, 45), *range(50, 90)]


def test_filter_and_flatten_find_their_offsets_in_parallel():
    def program(first, second):
        return ft.flatten(ft.map(lambda xs: ft.filter(lambda x: x > 0, xs), first))

    assert planned(ft.program(program), *blanks([1 << 20])).sequential_steps < 1000
    assert planned(ft.program(program), *blanks([2] * 100_000)).sequential_steps < 1000
