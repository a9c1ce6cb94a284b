"""`emulate` runs kernels as people write them."""

import math

import numpy as np
import pytest
from numba import cuda, float32, int32

from fractalnb.emulator import emulate

SCALE = 3
TABLE = np.array([2, 3, 5, 7])


def clean(kernel, grid, block, *args, **options):
    report = emulate(kernel, grid, block, *args, **options)
    assert report.hazards == []
    return report.counters


def naive(a, b, c):
    column, row = cuda.grid(2)
    if row >= c.shape[0] or column >= c.shape[1]:
        return
    total = float32(0)
    for k in range(a.shape[1]):
        total += a[row, k] * b[k, column]
    c[row, column] = total


def tiled(size):
    def kernel(a, b, c):
        a_tile = cuda.shared.array(shape=(size, size), dtype=float32)
        b_tile = cuda.shared.array((size, size), np.float32)
        x, y = cuda.threadIdx.x, cuda.threadIdx.y
        column, row = cuda.grid(2)
        total = float32(0)
        for start in range(0, a.shape[1], size):
            a_tile[y, x] = a[row, start + x] if row < a.shape[0] and start + x < a.shape[1] else 0
            b_tile[y, x] = b[start + y, column] if start + y < b.shape[0] and column < b.shape[1] else 0
            cuda.syncthreads()
            for k in range(size):
                total += a_tile[y, k] * b_tile[k, x]
            cuda.syncthreads()
        if row < c.shape[0] and column < c.shape[1]:
            c[row, column] = total

    return kernel


def multiply(kernel, size, rows, inner, columns):
    rng = np.random.default_rng(0)
    a, b = rng.random((rows, inner), "float32"), rng.random((inner, columns), "float32")
    c = np.zeros((rows, columns), "float32")
    counters = clean(kernel, (-(-columns // size), -(-rows // size)), (size, size), a, b, c)
    np.testing.assert_allclose(c, a @ b, rtol=1e-5)
    return counters


@pytest.mark.parametrize("kernel", [naive, tiled(8), cuda.jit(tiled(8))], ids=["naive", "tiled", "jitted"])
def test_awkward_shapes(kernel):
    multiply(kernel, 8, 19, 13, 9)


@pytest.mark.parametrize("size", [8, 16, 32])
def test_tiles_cut_global_loads(size):
    plain, shared = multiply(naive, size, 32, 32, 32), multiply(tiled(size), size, 32, 32, 32)
    assert plain.global_loads == plain.flops == shared.flops == shared.shared_loads == 2 * 32**3
    assert shared.global_loads == shared.shared_stores == 2 * 32**3 // size
    assert shared.global_load_sectors == shared.global_loads // 8
    assert shared.global_stores == plain.global_stores == 32**2
    assert (plain.barriers, shared.barriers) == (0, 2 * (32 // size) ** 3)
    assert shared.bank_conflicts == 0


@pytest.mark.parametrize(("pad", "conflicts"), [(0, 31 * 32), (1, 0)])
def test_transposing_conflicts_without_padding(pad, conflicts):
    width = 32 + pad

    def kernel(source, target):
        tile = cuda.shared.array((32, width), source.dtype)
        x, y = cuda.grid(2)
        tile[y, x] = source[y, x]
        cuda.syncthreads()
        target[y, x] = tile[x, y]

    source = np.arange(1024, dtype="float32").reshape(32, 32)
    target = np.zeros_like(source)
    counters = clean(kernel, 1, (32, 32), source, target)
    assert (target == source.T).all()
    assert (counters.bank_conflicts, counters.global_store_sectors) == (conflicts, 128)
    assert clean(kernel, 1, (32, 32), source, target.T).global_store_sectors == 1024


@cuda.jit(device=True)
def collatz(n, limit=1000):
    steps = 0
    while True:
        if n == 1 or steps == limit:
            return steps, n
        steps += 1
        if n % 2:
            n = 3 * n + 1
            continue
        n //= 2


def test_device_functions_and_divergent_loops():
    def kernel(out):
        twice = lambda value: 2 * value

        def shifted(value, by):
            return twice(value) + by + SCALE + start

        start = cuda.grid(1)
        for i in range(start, len(out), cuda.gridsize(1)):
            steps, last = collatz(i + 1, limit=50) if i % 5 else (-1, -1)
            for prime in TABLE:
                if i % prime == 0:
                    break
            else:
                prime = 0
            out[i, 0], out[i, 1], out[i, 2] = steps, shifted(last, by=i), prime

    out = np.zeros((150, 3), "int64")
    clean(kernel, 2, 24, out)
    for i in range(150):
        steps, last = collatz.py_func(i + 1, 50) if i % 5 else (-1, -1)
        assert out[i].tolist() == [steps, 2 * last + i + 3 + i % 48, next((p for p in TABLE if i % p == 0), 0)]


def test_operands_are_read_before_a_later_call_writes_them():
    def bump(array):
        array[0] += 1
        return 10

    def kernel(array):
        array[1] = array[0] + bump(array) + array[0]
        array[2] = array[0] > 5 and bump(array) > 0
        array[3] = 0 < bump(array) < 11

    array = np.zeros(4, "int32")
    clean(kernel, 1, 1, array)
    assert array.tolist() == [2, 11, 0, 1]


def test_local_arrays_views_and_three_axes():
    def kernel(rows, lengths, out):
        x, y, z = cuda.grid(3)
        kept = cuda.local.array(8, int32)
        row = rows[x, y, z][: lengths[x, y, z]]
        for count, value in enumerate(row[::-1]):
            at = count
            while at > 0 and kept[at - 1] > value:
                kept[at] = kept[at - 1]
                at -= 1
            kept[at] = value
        out[x, y, z, :] = -1
        for at in range(len(row)):
            out[x, y, z, at - 8] = kept[at]

    rng = np.random.default_rng(0)
    rows, lengths = rng.integers(0, 99, (4, 6, 2, 8)), rng.integers(0, 9, (4, 6, 2))
    out = np.zeros_like(rows)
    clean(kernel, (2, 2, 1), (2, 3, 2), rows, lengths, out)
    for at in np.ndindex(lengths.shape):
        assert out[at].tolist() == sorted(rows[at][: lengths[at]]) + [-1] * (8 - lengths[at])


def test_histogram_in_shared_memory():
    def kernel(values, counts, largest, order):
        bins = cuda.shared.array(16, int32)
        thread = cuda.threadIdx.x
        if thread < 16:
            bins[thread] = 0
        cuda.syncthreads()
        i = cuda.grid(1)
        cuda.atomic.add(bins, values[i], 1)
        cuda.atomic.max(largest, (0, 0), values[i])
        order[cuda.atomic.add(counts, 16, 1)] = i
        cuda.syncthreads()
        if thread < 16:
            cuda.atomic.add(counts, thread, bins[thread])

    values = np.random.default_rng(0).integers(0, 16, 320)
    counts, largest, order = np.zeros(17, "int32"), np.zeros((1, 1)), np.zeros(320, "int32")
    assert clean(kernel, 5, 64, values, counts, largest, order).atomics == 3 * 320 + 5 * 16
    assert counts.tolist() == [*np.bincount(values), 320]
    assert largest == 15 and sorted(order) == list(range(320))


def test_warp_operations():
    def kernel(x, out):
        i = cuda.grid(1)
        total = prefix = x[i]
        offset = 16
        while offset:
            total += cuda.shfl_down_sync(0xFFFFFFFF, total, offset)
            below = cuda.shfl_up_sync(-1, prefix, 16 // offset)
            if cuda.laneid >= 16 // offset:
                prefix += below
            offset >>= 1
        out[0, i] = cuda.shfl_sync(-1, total, 0)
        out[1, i] = prefix
        out[2, i] = cuda.popc(cuda.ballot_sync(-1, x[i] % 3 == 0))
        out[3, i] = cuda.syncthreads_count(x[i] > 9)
        if cuda.laneid < 16:
            out[4, i] = cuda.shfl_xor_sync(0xFFFF, x[i], 1)

    x, out = np.arange(64), np.zeros((5, 64), "int64")
    clean(kernel, 1, 64, x, out)
    warps = x.reshape(2, 32)
    assert (out[0] == warps.sum(1).repeat(32)).all() and (out[1] == warps.cumsum(1).ravel()).all()
    assert (out[2] == 11).all() and (out[3] == 54).all() and (out[4] == (x ^ 1) * (x % 32 < 16)).all()


def test_syncwarp_orders_a_warp_in_dynamic_shared_memory():
    def kernel(x, out):
        memory = cuda.shared.array(0, float32)
        lane = cuda.laneid
        own = memory[cuda.threadIdx.x - lane :]
        own[lane] = x[cuda.threadIdx.x]
        for distance in (16, 8, 4, 2, 1):
            cuda.syncwarp()
            if lane < distance:
                own[lane] += own[lane + distance]
        if lane == 0:
            out[cuda.threadIdx.x // 32] = own[0]

    x, out = np.arange(96, dtype="float32"), np.zeros(3)
    clean(kernel, 1, 96, x, out, shared_bytes=384)
    assert (out == x.reshape(3, 32).sum(1)).all()


def test_a_lock_with_fences():
    def kernel(lock, total):
        while cuda.atomic.compare_and_swap(lock, 0, 1) != 0:
            pass
        cuda.threadfence()
        total[0] += 1
        cuda.threadfence()
        cuda.atomic.exch(lock, 0, 0)

    total = np.zeros(1)
    clean(kernel, 6, 5, np.zeros(1, "int32"), total)
    assert total == 30


def test_a_wait_that_counts_lets_other_blocks_run():
    def kernel(arrived):
        cuda.atomic.add(arrived, 0, 1)
        tries = 0
        while cuda.atomic.add(arrived, 0, 0) < cuda.gridDim.x:
            tries += 1

    arrived = np.zeros(1, "int32")
    clean(kernel, 6, 1, arrived)
    assert arrived == 6


def test_math():
    def kernel(x, out):
        i = cuda.grid(1)
        out[0, i] = math.exp(-x[i]) * math.sin(math.pi * x[i]) + math.erf(x[i]) ** 2
        out[1, i] = (
            max(0.25, np.minimum(x[i], 0.5), float("-inf"))
            + abs(-x[i])
            + int(x[i] * 10)
            + round(x[i])
            + math.floor(x[i] * 3)
        )
        out[2, i] = math.atan2(x[i], 2) + math.isnan(math.log(-x[i])) + abs(complex(3, 4) * x[i])

    x, out = np.linspace(0.1, 0.9, 9), np.zeros((3, 9))
    clean(kernel, 1, 9, x, out)
    np.testing.assert_allclose(out[0], np.exp(-x) * np.sin(np.pi * x) + np.array([math.erf(v) for v in x]) ** 2)
    np.testing.assert_allclose(out[1], x.clip(0.25, 0.5) + x + np.trunc(x * 10) + x.round() + np.floor(x * 3))
    np.testing.assert_allclose(out[2], np.arctan2(x, 2) + 1 + 5 * x)


def test_names_imported_one_by_one():
    from math import sqrt

    import numba
    from numba.cuda import blockDim, shared, syncthreads, threadIdx

    def kernel(out, pair):
        index = threadIdx
        roots = shared.array(4, numba.types.float64)
        roots[index.x] = sqrt(index.x) * pair[0]
        syncthreads()
        out[index.x] = roots[blockDim.x - 1 - index.x] + pair[1][0]

    out = np.zeros(4)
    clean(kernel, 1, 4, out, (2, np.ones(1)))
    np.testing.assert_allclose(out, 2 * np.sqrt([3, 2, 1, 0]) + 1)


def test_strided_and_empty_arguments():
    def kernel(source, target, nothing):
        i = cuda.grid(1)
        target[i] = source[i] + nothing.size

    both = np.arange(8.0)
    clean(kernel, 2, 2, both[::2], both[::-2], np.zeros((0, 3)))
    assert both.tolist() == [0, 6, 2, 4, 4, 2, 6, 0]


def test_every_spelling_of_a_power_is_ieee():
    def kernel(x, out):
        i = cuda.grid(1)
        out[0, i] = x[i] ** 0.5
        out[1, i] = math.pow(x[i], 0.5)
        out[2, i] = cuda.libdevice.pow(x[i], 0.5)

    out = np.zeros((3, 3))
    clean(kernel, 1, 3, np.array([-np.inf, -0.0, 9]), out)
    assert out.tolist() == [[np.inf, 0, 3]] * 3
    assert not np.signbit(out).any()
