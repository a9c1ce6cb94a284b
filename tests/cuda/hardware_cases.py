"""Kernels that cover the `ptx` instructions."""

import numpy as np
from instruction_harness import BFLOAT16, Case
from value_cases import DTYPES, awkward

from fractalnb.isa.descriptors import k_major, n_major


def shuffles():
    lanes = np.arange(64)
    inputs = {f"x_{dtype}": np.resize(awkward(dtype)[:15], 64) for dtype in DTYPES}
    lines, expected = ["thread = cuda.threadIdx.x"], {}
    for number, dtype in enumerate(DTYPES):
        distance = (1, 2, 16, 31, 5)[number % 5]
        value = f"ptx.shuffle_xor(tile.load(x_{dtype}, thread, True, 1), {distance})"
        lines.append(f"tile.store(out_{dtype}, thread, {value}, True, 1)")
        expected[f"out_{dtype}"] = inputs[f"x_{dtype}"][lanes ^ distance]
    return Case("\n".join(lines), inputs, expected, threads=64, target="sm_75")


def gathering_shuffles():
    body = """
        thread = cuda.threadIdx.x
        found = ptx.shuffle(tile.load(x, thread, True, 1), thread * 3 + tile.across(2, 1, 7))
        tile.store(out, thread * 2 + tile.across(2, 2, 2), found, True, 1)
    """
    x, threads = np.arange(64, dtype=np.int64) * (2**33 + 1), np.arange(64)[:, None]
    found = x[threads // 32 * 32 + (threads * 3 + [0, 7]) % 32]
    return Case(body, {"x": x}, {"out": found}, threads=64, target="sm_75")


def named_barriers():
    body = """
        values = cuda.shared.array(128, int32)
        thread = cuda.threadIdx.x
        values[thread] = thread * 3
        if thread < 64:
            ptx.barrier(1, 64)
        else:
            ptx.barrier(2, 64)
        tile.store(out, thread, values[thread ^ 63], True, 1)
    """
    return Case(body, {}, {"out": (np.arange(128, dtype=np.int32) ^ 63) * 3}, threads=128, target="sm_75")


def ticket_chain():
    """Blocks draw tickets, and each waits for the one before it to publish a running sum."""
    body = """
        drawn = cuda.shared.array(1, int32)
        thread = cuda.threadIdx.x
        if thread == 0:
            drawn[0] = ptx.draw_ticket(counters, 0)
            ptx.wait_count(counters, drawn[0], tile.where(drawn[0] > 0, 1, 0))
            ptx.wait_count(counters, 1000000000, 0)
        cuda.syncthreads()
        ticket = drawn[0]
        before = tile.load(sums, (ticket - 1) * 64 + 63 - thread, ticket > 0, 1)
        tile.store(sums, ticket * 64 + thread, before + thread * ticket, True, 1)
        cuda.syncthreads()
        if thread == 0:
            ptx.add_release(counters, ticket + 1)
        ptx.record_maximum(largest, 0, thread - 100 - ticket, thread < 50)
        ptx.record_maximum(largest, 1, tile.across(3, 1, 7) * ticket, tile.across(3, 1, 1) < 2)
        ptx.record_maximum(largest, 2, 9, False)
        if thread == 0 and ticket == 11:
            ptx.record_maximum(largest, 3, 10 * ptx.poll_count(counters, 0, 13) + ptx.poll_count(counters, 1, 0), True)
    """
    blocks, threads = 12, np.arange(64)
    sums = [0 * threads]
    for ticket in range(1, blocks):
        sums.append(sums[-1][::-1] + threads * ticket)
    inputs = {"counters": np.zeros(blocks + 1, np.int32), "largest": np.full(4, -1000, np.int32)}
    expected = {"sums": sums, "counters": [blocks] + [1] * blocks, "largest": [-51, 7 * (blocks - 1), -1000, 121]}
    expected = {name: np.array(x, np.int32) for name, x in expected.items()}
    return Case(body, inputs, expected, threads=64, blocks=blocks, target="sm_75")


def copies(target):
    """Copies of 0 to 16 bytes, awaited by group and through a barrier."""
    body = """
        shared = cuda.shared.array(0, uint8)
        start = ptx.shared_address(shared)
        base = (start + 15) & ~15
        landed = base + 1536
        thread = cuda.threadIdx.x
        if thread == 0:
            ptx.mbarrier_init(landed, 32)
        cuda.syncthreads()
        pair = tile.down(2, 1, 32) + thread
        ptx.copy_async(base + pair * 16, tile.address(x, pair * 16), pair % 17)
        ptx.copy_commit()
        ptx.copy_async(base + 1024 + thread * 16, tile.address(x, 1024 + thread * 16), 16)
        ptx.copy_commit()
        ptx.copy_arrive(landed)
        ptx.copy_wait(1)
        own = pair * 16 + tile.across(16, 16, 16)
        tile.store(out, own, tile.load(shared, own + (base - start), True, 16), True, 16)
        ptx.mbarrier_wait(landed, 0)
        other = 1024 + (31 - thread) * 16 + tile.across(16, 16, 16)
        tile.store(out, other, tile.load(shared, other + (base - start), True, 16), True, 16)
        ptx.copy_wait(0)
    """
    x = np.random.default_rng(6).integers(1, 255, (96, 16)).astype(np.uint8)
    sizes = np.where(np.arange(96) < 64, np.arange(96) % 17, 16)
    out = np.where(np.arange(16) < sizes[:, None], x, np.uint8(0))
    return Case(body, {"x": x}, {"out": out}, target=target, shared_bytes=1600)


def boxes():
    """The raw shared memory after TMA, for boxes inside the tensor, across each edge, and outside it."""
    x = np.random.default_rng(7).integers(1, 60000, (3, 20, 104)).astype(np.uint16)
    corners = [(0, 0, 0), (64, 8, 2), (-8, -3, 1), (128, 0, 0), (0, 0, 3), (8, 19, 1)]
    padded = np.pad(x[:, :, :100], ((0, 1), (8, 16), (8, 96)))
    row, column = np.ogrid[:16, :64]
    out = np.zeros((len(corners), 16, 64), np.uint16)
    for box, (i, j, k) in zip(out, corners):
        box[row, column ^ (row % 8 * 8)] = padded[k, 8 + j + row, 8 + i + column]
    body = f"""
        shared = cuda.shared.array(0, uint16)
        start = ptx.shared_address(shared)
        base = (start + 1023) & ~1023
        landed = base + 2048
        thread = cuda.threadIdx.x
        if thread == 0:
            ptx.mbarrier_init(landed, 1)
            ptx.proxy_fence()
        cuda.syncthreads()
        ptx.await_earlier()
        ptx.admit_next()
        for box in range({len(corners)}):
            if thread == 0:
                i = tile.load(corners, 3 * box, True, 1)
                j = tile.load(corners, 3 * box + 1, True, 1)
                k = tile.load(corners, 3 * box + 2, True, 1)
                ptx.mbarrier_expect(landed, 2048)
                ptx.tma_load(base, ptx.tensor_map(1), landed, i, j, k)
            ptx.mbarrier_wait(landed, box & 1)
            index = thread * 8 + tile.across(8, 8, 8)
            tile.store(out, index + box * 1024, tile.load(shared, index + ((base - start) >> 1), True, 8), True, 8)
            ptx.shared_proxy_fence()
            cuda.syncthreads()
    """
    maps = [("x", (64, 1, 1), (208, 4160), (64, 8, 1)), ("x", (100, 20, 3), (208, 4160), (64, 16, 1))]
    inputs, labels = {"x": x, "corners": np.array(corners, np.int32)}, {"out": [f"box at {c}" for c in corners]}
    return Case(body, inputs, {"out": out}, 128, target="sm_90", shared_bytes=3200, maps=maps, labels=labels)


def pairs():
    """Each block of a pair loads half of a box for both, and then overwrites it once both have read it."""
    x = np.random.default_rng(8).integers(1, 60000, (6, 16, 64)).astype(np.uint16)
    row, column = np.ogrid[:16, :64]
    out = np.zeros((2, 2, 3, 16, 64), np.uint16)
    out[..., row, column ^ (row % 8 * 8)] = x.reshape(2, 1, 3, 16, 64)
    body = """
        shared = cuda.shared.array(0, uint16)
        start = ptx.shared_address(shared)
        base = (start + 1023) & ~1023
        full, empty = base + 2048, base + 2056
        thread, pair, rank = cuda.threadIdx.x, cuda.blockIdx.x >> 1, cuda.blockIdx.x & 1
        if thread == 0:
            ptx.mbarrier_init(full, 1)
            ptx.mbarrier_init(empty, 256)
        ptx.pair_barrier()
        for box in range(3):
            if thread == 0:
                ptx.mbarrier_expect(full, 2048)
                ptx.tma_load_both(base + 1024 * rank, ptx.tensor_map(0), full, 0, 8 * rank, 3 * pair + box)
            ptx.mbarrier_wait(full, box & 1)
            index = thread * 8 + tile.across(8, 8, 8)
            found = tile.load(shared, index + ((base - start) >> 1), True, 8)
            tile.store(out, index + (3 * cuda.blockIdx.x + box) * 1024, found, True, 8)
            ptx.shared_proxy_fence()
            ptx.mbarrier_arrive(empty)
            ptx.mbarrier_arrive_other(empty)
            ptx.mbarrier_wait(empty, box & 1)
    """
    maps = [("x", (64, 16, 6), (128, 2048), (64, 8, 1))]
    return Case(body, {"x": x}, {"out": out}, 128, 4, cluster=2, target="sm_90", shared_bytes=3200, maps=maps)


def wgmma(dtype, columns, transposed, narrow=64):
    """A pipelined product of 120 x 200 by 200 x (columns - 8): one group copies, and two multiply.

    The sizes are off the tile, so both the copies' zero fill and TMA's count. Whole numbers keep the sums exact.
    """
    height, depth, width, steps = 120, 200, columns - 8, 4
    stage = 16384 + 128 * columns
    rng = np.random.default_rng(8)
    a, b = rng.integers(-4, 5, (height, depth)), rng.integers(-4, 5, (depth, width))
    bias = rng.integers(-9, 9, columns).astype(np.float32)
    layout = n_major(narrow, 64) if transposed else k_major(64)
    products = [
        f'total = ptx.wgmma(total, left + {k_major(64).place(j)}, right + {layout.place(j)}, "{dtype}", {transposed})'
        for j in range(4)
    ]
    if transposed:
        tensor = "b", (width, depth, 1), (2 * width, 2 * width * depth), (narrow, 64, 1)
        corner, boxes, publish = f"{narrow} * box, 64 * step", columns // narrow, "ptx.copy_arrive(full + 8 * slot)"
    else:
        tensor = "b", (depth, width, 1), (2 * depth, 2 * width * depth), (64, columns, 1)
        corner, boxes = "64 * step, 0", 1
        publish = "ptx.copy_commit(); ptx.copy_wait(0); ptx.shared_proxy_fence(); ptx.mbarrier_arrive(full + 8 * slot)"
    body = f"""
        shared = cuda.shared.array(0, uint8)
        base = (ptx.shared_address(shared) + 1023) & ~1023
        full = base + {2 * stage}
        empty = full + 16
        thread = cuda.threadIdx.x
        if thread == 0:
            for slot in range(2):
                ptx.mbarrier_init(full + 8 * slot, 129)
                ptx.mbarrier_init(empty + 8 * slot, 256)
            ptx.proxy_fence()
        cuda.syncthreads()
        if thread < 128:
            ptx.release_registers(40)
            rows = tile.down(8, 1, 16) + (thread >> 3)
            chunk = thread & 7
            for step in range(steps):
                slot = step & 1
                ptx.mbarrier_wait(empty + 8 * slot, ((step >> 1) & 1) ^ 1)
                tiles = base + slot * {stage}
                if thread == 0:
                    ptx.mbarrier_expect(full + 8 * slot, {128 * columns})
                    for box in range({boxes}):
                        ptx.tma_load(tiles + 16384 + {128 * narrow} * box, ptx.tensor_map(0), full + 8 * slot, {corner}, 0)
                k = step * 64 + chunk * 8
                sizes = tile.where((rows < {height}) & (k < {depth}), 16, 0)
                swizzled = tiles + rows * 128 + (((rows & 7) ^ chunk) << 4)
                ptx.copy_async(swizzled, tile.address(a, rows * {depth} + k), sizes)
                {publish}
            ptx.copy_commit()
            ptx.copy_wait(0)
        else:
            ptx.claim_registers(232)
            total = tile.full(2, {columns // 4}, 1.0)
            for step in range(steps):
                slot = step & 1
                ptx.mbarrier_wait(full + 8 * slot, (step >> 1) & 1)
                {"ptx.shared_proxy_fence()" if transposed else ""}
                tiles = base + slot * {stage}
                left = ((tiles + ((thread >> 7) - 1) * 8192) >> 4) | {k_major(64).bits}
                right = ((tiles + 16384) >> 4) | {layout.signed_bits}
                total = ptx.wgmma_fence(total)
                {"; ".join(products)}
                ptx.wgmma_commit()
                ptx.wgmma_wait(1)
                if step > 0:
                    ptx.mbarrier_arrive(empty + 8 * (slot ^ 1))
            down = tile.down(2, 1, 8) + ((thread >> 5) - 4) * 16 + ((thread & 31) >> 2)
            across = tile.across({columns // 4}, 2, 8) + (thread & 3) * 2
            offsets = tile.load(bias, across, True, 2)
            total = ptx.wgmma_drain(total)
            tile.store(out, down * {columns} + across, total + offsets, True, 2)
    """  # noqa: E501
    half = BFLOAT16 if dtype == "bfloat16" else np.float16
    inputs = {"a": a.astype(half), "b": (b if transposed else b.T).astype(half), "bias": bias, "steps": np.int32(steps)}
    out = (np.pad(a @ b, ((0, 8), (0, 8))) + bias + 1).astype(np.float32)
    return Case(body, inputs, {"out": out}, 384, target="sm_90", shared_bytes=2 * stage + 1056, maps=[tensor])


HARDWARE_CASES = [
    (shuffles,),
    (gathering_shuffles,),
    (named_barriers,),
    (ticket_chain,),
    (copies, "sm_80"),
    (copies, "sm_90"),
    (boxes,),
    (pairs,),
    *(
        (wgmma, dtype, columns, transposed)
        for dtype in ("float16", "bfloat16")
        for columns in (64, 128, 192, 256)
        for transposed in (0, 1)
    ),
    (wgmma, "float16", 128, 1, 32),
    (wgmma, "float16", 64, 1, 16),
]
