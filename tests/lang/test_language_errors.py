"""A wrong program or argument gets an error that names the cause and the place."""

import math
import re

import numpy as np
import pytest
from language_helpers import flat, normal, rows

import fractalnb as ft

TABLE = normal(3, 2)


def update_in_place(xss, x, i):
    x[0] = 1


def add_to_an_array(xss, x, i):
    total = np.zeros((2, 3), np.float32)
    total += x


def leak(xss, x, i):
    seen = []
    ft.map(lambda xs: seen.append(xs) or xs, xss)
    return ft.sum(seen[0])


def nest_deeply(xss, x, i):
    for _ in range(7):
        xss = ft.repeat(xss, 1)


WRONG = [
    (lambda xss, x, i: x if i > 0 else -x, "cannot branch.*ft.where"),
    (lambda xss, x, i: max(i, 0), "ft.maximum"),
    (lambda xss, x, i: x if xss else -x, "cannot branch"),
    (lambda xss, x, i: len(xss), "ft.length"),
    (lambda xss, x, i: list(xss), "ft.map"),
    (lambda xss, x, i: range(i), "ft.range"),
    (lambda xss, x, i: math.exp(x[0, 0]), "concrete number"),
    (lambda xss, x, i: [1, 2][i], "concrete number"),
    (lambda xss, x, i: TABLE[i], r"ft.asarray\(array\)\[i\]"),
    (lambda xss, x, i: np.stack([x, x]), "np.stack cannot"),
    (lambda xss, x, i: ft.from_dense(x, 1), "ft.unstack"),
    (lambda xss, x, i: np.arctan(x), "np.arctan cannot"),
    (lambda xss, x, i: xss.to_lists(), "no buffer"),
    (lambda xss, x, i: xss.lengths, "ft.length"),
    (update_in_place, "in place"),
    (add_to_an_array, "in place"),
    (leak, "leaked"),
    (lambda xss, x, i: None, "returns nothing"),
    (lambda xss, x, i: (x, "done"), r"returns 'done' as its result\[1\]"),
    (lambda xss, x, i: xss + 1, "takes tensors, but got a list of list of float32.*ft.map"),
    (lambda xss, x, i: ft.tanh(xss), "ft.forall"),
    (lambda xss, x, i: x + "1", "got '1'"),
    (lambda xss, x, i: ft.tanh(x * 1j), "ft.tanh takes real numbers"),
    (lambda xss, x, i: x + x.T, r"broadcast float32\[2, 3\] and float32\[3, 2\]"),
    (lambda xss, x, i: x @ x, "inner sizes 3 and 2"),
    (lambda xss, x, i: x @ 2, "a number has no axis"),
    (lambda xss, x, i: x << i, "<< takes integers"),
    (lambda xss, x, i: x & 1, "booleans or integers"),
    (lambda xss, x, i: x.astype("uint8") + 300, "300 does not fit uint8"),
    (lambda xss, x, i: x.astype("M8"), "datetime64 is not supported"),
    (lambda xss, x, i: x.astype("float33"), "'float33' is not supported"),
    (lambda xss, x, i: x.reshape(4, -1), r"reshaped to \(4, -1\)"),
    (lambda xss, x, i: x[2], "index 2 is out of range for axis 0"),
    (lambda xss, x, i: x[0, 0, 0], "too many indices"),
    (lambda xss, x, i: x[:i], "slice must be constant"),
    (lambda xss, x, i: x[x > 0], "ft.where"),
    (lambda xss, x, i: x[0.5], "must be an integer"),
    (lambda xss, x, i: ft.sum(x, axis=2), "axis 2 is out of range"),
    (lambda xss, x, i: ft.sum(x, axis=(0, -2)), "one axis twice"),
    (lambda xss, x, i: ft.max(x[:0]), "empty axis"),
    (lambda xss, x, i: ft.split(x, 2, axis=1), "2 equal parts"),
    (lambda xss, x, i: ft.concat([x, x.T]), "cannot join"),
    (lambda xss, x, i: ft.permute(x, (0,)), "not an order"),
    (lambda xss, x, i: ft.zeros((i, 2)), "known at compile time"),
    (lambda xss, x, i: ft.zeros(-1), "at least 0"),
    (lambda xss, x, i: ft.arange(i), "ft.range"),
    (lambda xss, x, i: ft.where(i > 0, (x, x), (x,)), "one structure"),
    (lambda xss, x, i: ft.map(ft.tanh, x), "ft.unstack"),
    (lambda xss, x, i: ft.map(xss, ft.sum), "takes a function first"),
    (lambda xss, x, i: ft.map(ft.sum), "needs a list"),
    (lambda xss, x, i: ft.map(lambda a, b: a, ft.zip(xss, xss)), r"with 1 argument, .* takes \(a, b\)"),
    (lambda xss, x, i: ft.map(lambda xs: None, xss), "returns nothing"),
    (lambda xss, x, i: ft.map(ft.tanh, [x, x.T]), "one leaf shape"),
    (lambda xss, x, i: ft.forall(lambda a, b: a, xss, xss[0]), "depths 1, 2"),
    (lambda xss, x, i: ft.filter(lambda xs: x > 0, xss), r"one boolean .* bool\[2, 3\]"),
    (lambda xss, x, i: ft.scan(lambda s, y: s + x, xss[0], init=0.0), r"starts as float32, .* float32\[2, 3\]"),
    (lambda xss, x, i: ft.scan(lambda s, y: s * 0.5, xss[0], init=ft.length(xss)), "starts as int32"),
    (lambda xss, x, i: ft.scan(lambda s, y: y, xss, init=0), "changes depth"),
    (lambda xss, x, i: ft.fold(lambda s, y: {"b": y}, xss[0], init={"a": 0}), "changes structure"),
    (lambda xss, x, i: ft.scan(lambda s, y: s, xss, reverse=i > 0), "True or False"),
    (lambda xss, x, i: ft.map_accum(lambda s, y: s, xss, 0), r"\(state, y\)"),
    (lambda xss, x, i: ft.sum(xss), "ft.flatten"),
    (lambda xss, x, i: ft.softmax(ft.unstack(x), axis=-1), "no axis or keepdims"),
    (lambda xss, x, i: xss[0.5], "one integer"),
    (lambda xss, x, i: xss[0, 1], r"xss\[i\]\[j\]"),
    (lambda xss, x, i: xss[::i], "step of a slice"),
    (lambda xss, x, i: xss[::0], "cannot be 0"),
    (lambda xss, x, i: ft.gather(xss, xss), "one integer"),
    (lambda xss, x, i: ft.join(xss, xss[0]), "one depth"),
    (lambda xss, x, i: ft.flatten(xss[0]), "list of lists"),
    (lambda xss, x, i: ft.chunk(xss, 0), "at least 1"),
    (lambda xss, x, i: ft.window(xss, i), "known at compile time"),
    (lambda xss, x, i: ft.window(xss, 2, padding=-1), "at least 0"),
    (lambda xss, x, i: ft.shift(xss[0], 1, x), "no element"),
    (lambda xss, x, i: ft.stack(xss[0]), "length known at compile time"),
    (lambda xss, x, i: ft.fold(lambda s, y: ft.length(y), xss, init=0.5), "init of ft.fold is no value of int32"),
    (lambda xss, x, i: ft.scan(lambda s, y: (y > 0, s[0]), xss[0], init=(0, 5)), r"init\[1\] .* no value of bool"),
    (lambda xss, x, i: ft.max(x[0, 0], 0), "use ft.maximum"),
    (lambda xss, x, i: ft.min(x, x), "use ft.minimum"),
    (lambda xss, x, i: ft.map(ft.sum, zip([x], [x])), r"in list\(...\)"),
    (lambda xss, x, i: ft.map(ft.sum, [[i, i], [i]]), "ft.from_lists"),
    (lambda xss, x, i: ft.arange(250, 260, dtype="uint8"), "259 does not fit uint8"),
    (lambda xss, x, i: ft.range(2**31, 2**31 + 2), "counts in int32"),
    (nest_deeply, "limit of 8 list levels"),
    (lambda xss, x, i: x[(None,) * 7], "limit of 8 axes"),
    (lambda xss, x, i: ft.zeros(2**24 + 1), r"limit of 2\^24"),
    (lambda xss, x, i: ft.eye(2**30), r"limit of 2\^24"),
    (lambda xss, x, i: ft.range(2**31), r"limit of 2\^31 - 1"),
]


@pytest.mark.parametrize(("function", "message"), WRONG, ids=[message for _, message in WRONG])
def test_wrong_programs(function, message):
    with pytest.raises(ft.ProgramError, match=rf"(?s)^test_language_errors.py:\d+: .*{message}") as caught:
        ft.program(function).on("interp")(rows(), normal(2, 3), 1)
    if function.__name__ == "<lambda>":
        assert str(caught.value).startswith(f"test_language_errors.py:{function.__code__.co_firstlineno}: ")
    assert ft.program(lambda x: x + 1).on("interp")(1) == 2


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (None, "batch is None"),
        ({"a": [1, None]}, r"batch\['a'\]\[1\] is None"),
        ((1, "two"), r"batch\[1\] is a str"),
        (2**70, "does not fit int64"),
        (np.zeros(2, "M8"), "batch: dtype datetime64 is not supported"),
        (np.array(["a"]), "batch: dtype <U1"),
        (np.array([1, None]), r"batch\[1\] is None"),
        (np.ma.masked_array([1, 2], [False, True]), r"batch\[1\] is masked"),
        (np.zeros((1,) * 9), "batch: leaf rank 9"),
        (np.broadcast_to(np.float32(0), (2**25, 2**25)), r"batch: .*limit of 2\^24"),
    ],
)
def test_wrong_arguments(argument, message):
    with pytest.raises(ft.DataError, match=message):
        ft.program(lambda batch: batch).on("interp")(argument)


def test_a_value_cannot_outlive_its_program():
    kept = []
    ft.program(lambda xs: kept.append(ft.sum(xs)) or xs).on("interp")(flat([1]))
    other = ft.program(lambda x: x + kept[0]).on("interp")
    for use in (lambda: kept[0] + 1, lambda: ft.exp(kept[0]), lambda: other(1.0), lambda: other(kept[0])):
        with pytest.raises(ft.ProgramError, match="leaked"):
            use()


@pytest.mark.parametrize(("method", "advice"), [("exp", "Write ft.exp(x)"), ("std", "docs/tensors.md")])
def test_a_method_that_tensors_lack_points_to_the_function(method, advice):
    with pytest.raises(AttributeError, match=re.escape(advice)):
        ft.program(lambda x: getattr(x, method)())(np.ones(3))
