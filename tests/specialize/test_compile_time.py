"""The passes' work grows in proportion to the program. It is counted, since times would depend on the machine."""

import functools
import gc

from specialize_helpers import work_on
from spelled_programs import stacked, tokens

import fractalnb as ft
from fractalnb.ir.expression import find
from fractalnb.specialize import specialization
from fractalnb.specialize.analysis import dependence
from fractalnb.specialize.schedule.forming import Forming


def dense(x, weights):
    return x + ft.tanh(ft.layer_norm(x) @ weights[0] + weights[1])


def loss(weights, xs):
    return ft.sum(ft.sum(ft.map(lambda x: functools.reduce(dense, weights, x), xs)))


def test_the_gradient_of_twice_the_layers_takes_about_twice_the_visits_to_equations(monkeypatch):
    visits = []

    def counted(function):
        return lambda *arguments: visits.append(None) or function(*arguments)

    monkeypatch.setattr(dependence, "_reads", counted(dependence._reads))
    monkeypatch.setattr(Forming, "stage_reads", counted(Forming.stage_reads))

    def count(depth):
        weights = list(zip(*stacked("float32", depth, (16, 16), (16,))))
        visits.clear()
        assert work_on((ft.grad(loss), {"weights": weights, "xs": tokens("float32", [3], 16)[0]})).groups
        return len(visits)

    assert count(12) <= 2.4 * count(6)


def attention(xs):
    def token(q):
        return ft.sum(ft.map(lambda p, x: p * x, ft.softmax(ft.map(lambda k: ft.sum(q * k), xs)), xs))

    return ft.map(token, xs)


def test_layers_that_miss_their_fast_form_make_the_compiler_start_again_only_once(monkeypatch):
    thresholds, lower, usual = [], specialization.lower, gc.get_threshold()
    monkeypatch.setattr(specialization, "lower", lambda *given: thresholds.append(gc.get_threshold()) or lower(*given))
    program = ft.program(lambda xs: attention(attention(attention(xs))))
    assert any(note.slow for note in work_on((program, {"xs": tokens("float64", [3], 16)[0]})).nest.notes)
    assert len(thresholds) == 2
    assert thresholds[0][2] > usual[2] and gc.get_threshold() == usual  # full collections were put off meanwhile


def test_no_layer_adds_up_all_those_before_it():
    weights = list(zip(*stacked("float32", 24, (16, 16), (16,))))
    nest = work_on((ft.program(loss), {"weights": weights, "xs": tokens("float32", [3], 16)[0]})).nest
    assert max(len(find("read", each.body)) for each in nest.definitions) <= 20
