"""Kernels that cover the `tile` functions and the operators of fragments."""

import math
import re

import numpy as np
from instruction_harness import BFLOAT16, Case

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
DTYPES = ["bool", *INTEGERS, "float32", "float64"]


def numba_name(dtype):
    return "boolean" if dtype == "bool" else dtype


def awkward(dtype):
    """Sixteen values, among them all the special ones."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.arange(16) % 3 == 0
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        special = [0.0, -0.0, np.nan, np.inf, -np.inf, limits.max, limits.smallest_subnormal]
        return np.array([*special, 1, -1, 0.1, -0.75, 2, -7, 3, 300.7, -3e9], dtype)
    limits = np.iinfo(dtype)
    values = [0, 1, -1, 2, -2, 3, -3, 7, -7, limits.bits - 1, limits.bits, 100, limits.min, limits.min + 1]
    return np.array([x % (1 << 64) for x in (*values, limits.max, limits.max - 1)], np.uint64).astype(dtype)


def all_pairs(dtype):
    return np.repeat(awkward(dtype), 16), np.tile(awkward(dtype), 16)


def power(x, y):
    if x.dtype.kind == "f":
        return np.power(x, y)

    def one(base, exponent):
        if exponent < 0:
            return base ** (exponent % 2) % (1 << 64) if abs(base) == 1 else 0
        return pow(base, exponent, 1 << 64)

    return np.array(list(map(one, x.tolist(), y.tolist())), np.uint64).astype(x.dtype)


def convert(x, dtype):
    dtype = np.dtype(dtype)
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    limits = np.iinfo(dtype)
    return np.array([0 if math.isnan(v) else int(min(max(v, limits.min), limits.max)) for v in x.tolist()], dtype)


def table(x, y, outputs, **options):
    """A kernel that writes a row for each expression in `a` and `b` (fragments), or in `s` and `t` (scalars).

    `outputs` maps each buffer to its rows: expressions, and their values.
    """
    lines = [
        "thread = cuda.threadIdx.x",
        "i = tile.down(2, 1, 2) + tile.across(2, 2, 2) + (thread & 63) * 4",
        "a = tile.load(x, i, True, 2)",
        "b = tile.load(y, i, True, 1)",
        "s = tile.load(x, thread, True, 1)",
        "t = tile.load(y, thread, True, 1)",
    ]
    for name, rows in outputs.items():
        for row, text in enumerate(rows):
            index, mask = ("thread", "True") if re.search(r"\bs\b", text) else ("i", "thread < 64")
            lines.append(f"tile.store({name}, {index} + {256 * row}, {text}, {mask}, 1)")
    expected = {name: np.stack(list(rows.values())) for name, rows in outputs.items()}
    labels = {name: list(rows) for name, rows in outputs.items()}
    return Case("\n".join(lines), {"x": x, "y": y}, expected, threads=256, labels=labels, **options)


def arithmetic(dtype, target="sm_75"):
    a, b = all_pairs(dtype)
    kind = a.dtype.kind
    texts = []
    if kind != "b":
        texts += ["a + b", "a - b", "a * b", "a // b", "a % b", "-a", "5 - a", "a // 4", "a % 4", "a // 7", "100 % a"]
    if kind != "f":
        texts += ["a & b", "a | b", "a ^ b", "~a"]
    if kind in "iu":
        texts += ["a << b", "a >> b", "a << 3", "a >> 1", "a * 3 + 1"]
    values = {text: eval(text, {"a": a, "b": b}) for text in texts}
    if kind in "iu":
        values["tile.count_bits(a)"] = np.array([(int(x) % 256**a.itemsize).bit_count() for x in a], a.dtype)
    functions = {"maximum": np.maximum, "minimum": np.minimum}
    if kind != "b":
        functions |= {"floor_divide": np.floor_divide, "remainder": np.remainder}
        values |= {"tile.abs(a)": np.abs(a), "tile.maximum(2, s)": np.maximum(2, a)}
        values["tile.where(a > b, 1, b)"] = np.where(a > b, 1, b)
    if kind != "b":
        functions |= {"divide": np.divide} if kind == "f" else {"power": power}
    if kind in "iu":
        functions |= {"left_shift": np.left_shift, "right_shift": np.right_shift}
    if a.dtype == np.uint32:
        functions["multiply_high"] = lambda x, y: np.array([int(p) * int(q) >> 32 for p, q in zip(x, y)], np.uint32)
    for name, function in functions.items():
        values[f"tile.{name}(a, b)"] = values[f"tile.{name}(s, t)"] = function(a, b)
    values["tile.where(a == b, b, a)"] = a
    comparisons = [f"a {symbol} b" for symbol in ("==", "!=", "<", "<=", ">", ">=")] + ["a != a"]
    truths = {text: eval(text, {"a": a, "b": b}) for text in comparisons}
    return table(a, b, {"values": values, "truths": truths}, target=target)


def casts(dtype):
    a, b = all_pairs(dtype)
    if a.dtype.kind == "f":
        edges = [sign * 2.0**bits + nudge for bits in (7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1)
                 for nudge in (-1, -0.5, 0, 1)]  # fmt: skip
        a = np.concatenate([np.array(edges, dtype), b[len(edges) :]])
    outputs = {}
    for new in DTYPES:
        texts = f"tile.cast(a, {numba_name(new)})", f"tile.cast(s, {numba_name(new)})"
        outputs[f"as_{new}"] = dict.fromkeys(texts, convert(a, new))
    if a.dtype.kind == "f":
        outputs["bits"] = dict.fromkeys(("tile.bits_of(a)", "tile.bits_of(s)"), a.view(f"i{a.itemsize}"))
    return table(a, b, outputs)


def mathematics(dtype):
    smooth = np.random.default_rng(0).normal(0, 4, 240).astype(dtype)
    unary = np.concatenate([awkward(dtype), smooth])
    wide = unary.astype(np.float64)
    names = "exp", "expm1", "log", "log1p", "sin", "cos", "tanh"
    close = {f"tile.{name}(a)": getattr(np, name)(wide).astype(dtype) for name in names}
    close |= {f"tile.{f.__name__}(a)": np.array([f(v) for v in wide], dtype) for f in (math.erf, math.erfc)}
    close["tile.exp(s)"] = close["tile.exp(a)"]
    exact = {"tile.sqrt(a)": np.sqrt(unary), "tile.floor(a)": np.floor(unary), "tile.rint(a)": np.rint(unary)}
    limits = np.finfo(dtype)
    tolerances = {"close": (8 * float(limits.eps), 4 * float(limits.smallest_subnormal))}
    return table(unary, unary, {"close": close, "exact": exact}, tolerances=tolerances)


def powers(dtype):
    a, b = all_pairs(dtype)
    close = {"tile.power(a, b)": np.power(a, b), "tile.power(a, 2)": a * a, "tile.arctan2(a, b)": np.arctan2(a, b)}
    limits = np.finfo(dtype)
    return table(a, b, {"close": close}, tolerances={"close": (8 * float(limits.eps), float(limits.tiny))})


def quick():
    special = [0.0, -0.0, np.nan, np.inf, -np.inf, 100, -100, 1e-4]
    a = np.concatenate([special, np.random.default_rng(1).normal(0, 4, 248)]).astype(np.float32)
    close = {"tile.quick_exp(a)": np.exp(a), "tile.quick_reciprocal(a)": 1 / a, "tile.quick_exp(s)": np.exp(a)}
    fraction = "tile.minimum(tile.abs(a) * float32(0.125), 1.0)"
    close[f"tile.log1p_of_fraction({fraction})"] = np.log1p(np.minimum(np.abs(a) / 8, 1))
    outputs = {"close": close, "rough": {"tile.quick_tanh(a)": np.tanh(a)}}
    return table(a, a, outputs, target="sm_75", tolerances={"close": (4e-6, 1e-37), "rough": (2.0**-10, 0)})


def round_exactly(x, bits, least_exponent, largest):
    """Floats rounded once, to the nearest with `bits` of precision and to even on a tie."""
    x = x.astype(np.float64)
    unit = np.ldexp(1.0, np.maximum(np.frexp(x)[1], least_exponent) - bits)
    rounded = np.rint(x / unit) * unit
    return np.where(np.abs(rounded) > largest, np.copysign(np.inf, x), rounded).astype(np.float32)


def rounding(dtype, target):
    ties = [1 + k * 2.0**-bits + nudge for bits in (8, 11) for k in (1, 3) for nudge in (0, 2.0**-20, -(2.0**-20))]
    edges = [65504, 65519.9, 65520, 2.0**-24, 2.0**-25, 3 * 2.0**-25, 3.39e38, 3.4e38, 1e-39, 1e-41]
    a = np.concatenate([awkward(dtype), ties, edges]).astype(dtype)
    a = np.concatenate([a, np.random.default_rng(2).normal(0, 30, 256 - len(a)).astype(dtype)])
    short, brain = round_exactly(a, 11, -13, 65504), round_exactly(a, 8, -125, 2.0**128 - 2.0**120)
    outputs = {
        "rounded": {
            f'tile.round_to({operand}, "{name}")': expected
            for operand in "as"  # the columns of a fragment are rounded in pairs
            for name, expected in (("float16", short), ("bfloat16", brain))
        },
        "short": {"a": short.astype(np.float16)},
        "brain": {"a": brain.astype(BFLOAT16)},
    }
    return table(a, a, outputs, target=target)


def bits():
    words = np.random.default_rng(0).integers(-(2**31), 2**31, 32, dtype=np.int32)
    body = """
        thread = cuda.threadIdx.x
        places = thread * 32 + tile.down(2, 1, 16) + tile.across(16, 16, 16)
        tile.store(out, places, tile.bits(tile.load(words, thread, True, 1), 2, 16), True, 1)
    """
    return Case(body, {"words": words}, {"out": words[:, None] >> np.arange(32) & 1 == 1})


def shapes():
    body = """
        thread = cuda.threadIdx.x
        rows = tile.down(3, 2, 10)
        columns = tile.across(8, 4, 100)
        place = tile.down(3, 1, 8) + tile.across(8, 8, 8) + thread * 24
        tile.store(positions, place, rows * 1000 + columns, True, 4)
        tile.store(spread, place, tile.full(3, 8, rows) - tile.full(3, 8, 7), True, 1)
        tile.store(parts, tile.part(place, 4, 4), tile.part(rows + columns, 2, 4), True, 4)
        tile.store(parts, tile.part(place, 0, 4), -1, True, 2)
        tile.store(extremes, place, tile.reduce(rows, 0, "maximum") + tile.reduce(rows + columns, 1, "add"), True, 1)
        tile.store(last_rows, place, tile.row(rows + columns, 2) + tile.row(rows, 1), True, 1)
        tile.store(turned, tile.transpose(place), tile.down(8, 4, 100) - tile.transpose(rows), True, 1)
        carried = tile.full(3, 8, 0.5)
        index = place
        for step in range(count):
            if (thread + step) % 3 == 0:
                carried *= 2
                index = tile.down(3, 1, 8) + 7 - tile.across(8, 8, 8) + thread * 24
            else:
                carried += tile.cast(columns, float32)
                index = place
        tile.store(looped, index, carried, True, 1)
        tile.store(literals, thread, tile.where(thread < 5, 0.1, tile.maximum(1, 2.5)), True, 1)
        tenth = 0.1
        tile.store(named, thread, tile.minimum(tenth, float32(thread)), True, 1)
        tile.store(distances, place, tile.address(literals, columns - rows * 50) - tile.address(literals, 0), True, 1)
    """
    rows, columns = np.array([[0], [1], [10]]), np.array([[0, 1, 2, 3, 100, 101, 102, 103]])
    looped = np.full((32, 3, 8), 0.5, np.float32)
    for thread in range(32):
        for step in range(5):
            looped[thread] = looped[thread] * 2 if (thread + step) % 3 == 0 else looped[thread] + columns
        if (thread + 4) % 3 == 0:
            looped[thread] = looped[thread, :, ::-1]
    each = {
        "positions": rows * 1000 + columns,
        "spread": rows - 7,
        "parts": np.hstack([np.full((3, 4), -1), (rows + columns)[:, 2:6]]),
        "extremes": 10 + (rows + columns).sum(axis=1, keepdims=True),
        "last_rows": columns + 11,
        "turned": columns - rows,
        "distances": (columns - rows * 50) * 8,
    }
    expected = {name: np.broadcast_to(x, (32, 3, 8)).astype(np.int32) for name, x in each.items()}
    literals = np.where(np.arange(32) < 5, np.float32(0.1), 2.5).astype(np.float64)
    expected["named"] = np.minimum(0.1, np.arange(32))  # a literal with a name is a float64 variable
    return Case(body, {"count": np.int32(5)}, expected | {"looped": looped, "literals": literals})


def movement(dtype, target="sm_80"):
    """At every width: a masked load, a trip through shared memory to the opposite thread, and a masked store."""
    dtype = BFLOAT16 if dtype == "bfloat16" else np.dtype(dtype)
    x = np.random.default_rng(3).integers(-100, 100, (32, 2, 16))
    x = x > 0 if dtype.kind == "b" else x.astype(dtype)
    held = "float32" if dtype.name in ("float16", "bfloat16") else numba_name(dtype.name)
    widths = [width for width in (1, 2, 4, 8, 16) if width * dtype.itemsize <= 16]
    lines = [
        f"staged = cuda.shared.array((32, 32), {held}, alignment=16)",
        "thread = cuda.threadIdx.x",
        "rows = tile.down(2, 1, 1)",
        "columns = tile.across(16, 16, 16)",
        "mine = thread * 32 + rows * 16 + columns",
        "theirs = (31 - thread) * 32 + rows * 16 + columns",
    ]
    thread, row, column = np.ogrid[:32, :2, :16]
    out = np.ones((len(widths), *x.shape), dtype)
    expected = out.copy()
    for number, width in enumerate(widths):
        inner = min(width, 4) if held == "float32" else width
        lines += [
            f"wanted = (columns // {width} + rows + thread) % 3 != 0",
            f"tile.store(staged, mine, tile.load(x, mine, wanted, {width}), True, {inner})",
            "cuda.syncthreads()",
            f"v = tile.load(staged, theirs, thread != 7, {inner})",
            f"tile.store(out, tile.cast(mine, int64) + {1024 * number}, v, (rows + thread) % 5 != 0, {width})",
            "cuda.syncthreads()",
        ]
        loaded = np.where((column // width + row + thread) % 3 != 0, x, np.zeros_like(x))
        moved = np.where(thread != 7, loaded[::-1], np.zeros_like(x))
        expected[number] = np.where((row + thread) % 5 != 0, moved, out[number])
    lines += [
        "order = tile.load(picks, thread * 2 + rows, True, 1)",
        "tile.store(gathered, mine, tile.fetch(x, order * 16 + columns, order >= 0, 2), True, 2)",
    ]
    picks = np.random.default_rng(4).integers(-20, 64, 64).astype(np.int32)
    gathered = np.where(picks[:, None] >= 0, x.reshape(64, 16)[picks], np.zeros((), dtype))
    inputs, labels = {"x": x, "picks": picks, "out": out}, {"out": [f"width {width}" for width in widths]}
    return Case("\n".join(lines), inputs, {"out": expected, "gathered": gathered}, target=target, labels=labels)


def fma(dtype, rows, columns, depth):
    """8 x 4 threads, each with `rows` x `columns` of a product of whole numbers, which is exact."""
    height, width, padded = 8 * rows, 4 * columns, depth + 4
    rng = np.random.default_rng(5)
    a, b, start = (rng.integers(-9, 9, s).astype(dtype) for s in ((height, padded), (depth, width), (height, width)))
    body = f"""
        a_tile = cuda.shared.array(({height}, {padded}), {dtype}, alignment=16)
        b_tile = cuda.shared.array(({depth}, {width}), {dtype}, alignment=16)
        thread = cuda.threadIdx.x
        for i in range(thread, {a.size}, 32):
            tile.store(a_tile, i, tile.load(a, i, True, 1), True, 1)
        for i in range(thread, {b.size}, 32):
            b_tile[i // {width}, i % {width}] = tile.load(b, i, True, 1)
        cuda.syncthreads()
        rows = tile.down({rows}, 1, 8) + (thread >> 2)
        columns = tile.across({columns}, 4, 16) + (thread & 3) * 4
        total = tile.load(start, rows * {width} + columns, True, 2)
        for repeat in range(count):
            total = tile.fma(total, a_tile, b_tile, rows, columns, {depth}, 4)
            cuda.syncthreads()
        tile.store(out, rows * {width} + columns, total, True, 2)
    """
    inputs = {"a": a, "b": b, "start": start, "count": np.int32(2)}
    return Case(body, inputs, {"out": start + 2 * a[:, :depth] @ b}, target="sm_75")


def joined_halves(dtype):
    """A loaded vector stays packed, until it meets computed values in a branch or a loop."""
    body = """
        index = cuda.threadIdx.x * 8 + tile.across(8, 8, 8)
        either = summed = loaded = tile.load(x, index, True, 8)
        if cuda.threadIdx.x & 1:
            either = loaded * 2
        for _ in range(cuda.threadIdx.x % 3):
            summed = summed + loaded
        tile.store(copies, index, loaded, True, 8)
        tile.store(shifted, index + 1, loaded, True, 1)
        tile.store(wide, index, either + summed, True, 4)
    """
    x, threads = np.arange(-128, 128).astype(BFLOAT16 if dtype == "bfloat16" else dtype), np.arange(256) // 8
    wide = x.astype(np.float32) * (2 + threads % 2 + threads % 3).astype(np.float32)
    shifted = np.concatenate([x[:1], x])
    return Case(body, {"x": x, "shifted": np.resize(x, 257)}, {"copies": x, "shifted": shifted, "wide": wide})


FLOATS = ["float32", "float64"]
VALUE_CASES = [
    (bits,),
    *((arithmetic, dtype) for dtype in DTYPES),
    (arithmetic, "float32", "sm_80"),
    *((casts, dtype) for dtype in DTYPES),
    *((function, dtype) for function in (mathematics, powers) for dtype in FLOATS),
    (quick,),
    *((rounding, dtype, target) for dtype in FLOATS for target in ("sm_75", "sm_80")),
    (shapes,),
    *((movement, dtype) for dtype in ("bool", "int8", "uint16", "int32", "int64", "float16", "bfloat16", *FLOATS)),
    *((movement, dtype, "sm_75") for dtype in ("float16", "bfloat16")),
    *((joined_halves, dtype) for dtype in ("float16", "bfloat16")),
    (fma, "float32", 8, 8, 32),
    (fma, "float32", 1, 4, 64),
    (fma, "float32", 4, 8, 12),
    (fma, "float64", 4, 4, 8),
]
