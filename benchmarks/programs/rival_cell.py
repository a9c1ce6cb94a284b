"""A stack of cells in which two candidates compete for a leaky memory, with a learned leak for each unit."""

import fractalnb as ft

BENCHMARK = {
    "row": "rival_cell",
    "beside": "lstm_512",
    "operations": 16 * 32 * 64 * 256 * 512**2,
    "settings": {"depth": 32, "hidden": 512, "lengths": [64] * 256, "dtype": "float16"},
    "checked_rows": 1,  # some results nearly cancel, so the check runs each row eight times to measure their rounding
}


def layer(xs, weights):
    w, u, b, leak = weights

    def cell(state, x):
        h, memory = state
        smooth, sharp, choice, keep = ft.split(x @ w + h @ u + b, 4, axis=-1)
        share = ft.sigmoid(choice)
        memory = leak * ft.sigmoid(keep) * memory + share * ft.tanh(smooth) + (1 - share) * ft.relu(sharp)
        return ft.tanh(memory) + 0.5 * x, memory

    zero = ft.zeros(u.shape[0])
    return ft.scan(cell, xs, init=(zero, zero))[0]


@ft.program
def rival_cell(xss, ws, us, bs, leaks):
    return ft.map(lambda xs: ft.fold(layer, ft.zip(ws, us, bs, leaks), init=xs), xss)


def inputs(rng, depth=3, hidden=64, lengths=(8, 5, 10), dtype="float32"):
    def layers(values):
        return ft.from_dense(values.astype(dtype), depth=1)

    ws, us = rng.standard_normal((2, depth, hidden, 4 * hidden), "float32") * 0.5 * hidden**-0.5
    return {
        "xss": ft.from_lengths(rng.standard_normal((sum(lengths), hidden), "float32").astype(dtype), lengths),
        "ws": layers(ws),
        "us": layers(us),
        "bs": layers(rng.uniform(-0.5, 0.5, (depth, 4 * hidden))),
        "leaks": layers(rng.uniform(0.5, 1, (depth, hidden))),
    }
