"""Under PyTorch's autograd a call keeps what its backward pass needs, and does not run its forward pass again."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fractalnb as ft
from fractalnb.runtime import backends, cpu, driver
from fractalnb.runtime.runner import Runner
from fractalnb.transform import pipeline, training

torch = pytest.importorskip("torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint

LENGTHS = (3, 0, 2)


@pytest.fixture(params=["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    """Those that can pause."""
    return request.param


def cell(h, x, w, tanh):
    return tanh(x + h @ w)


def rnn(xss, w):
    """Its states, and a second result that has a backward pass of its own."""
    hss = ft.map(lambda xs: ft.scan(lambda h, x: cell(h, x, w, ft.tanh), xs, init=ft.zeros(4)), xss)
    return hss, ft.map(lambda hs: ft.exp(ft.sum(hs) @ w), hss)


RNN = ft.program(rnn)


def in_torch(x, w, lengths=LENGTHS):
    states, totals = [], []
    for xs in x.split(lengths):
        h = total = w.new_zeros(4)
        for each in xs:
            states.append(h := cell(h, each, w, torch.tanh))
            total = total + h
        totals.append(torch.exp(total @ w))
    return torch.stack(states), torch.stack(totals)


@pytest.fixture
def ours(backend):
    def call(x, w, lengths=LENGTHS):
        return tuple(each.values for each in RNN.on(backend)(ft.from_lengths(x, lengths), w))

    return call


@pytest.fixture
def inputs(torch_device):
    torch.manual_seed(0)
    return [(torch.randn(shape, device=torch_device).double() / 2).requires_grad_() for shape in ((5, 4), (4, 4))]


@pytest.fixture
def ran(monkeypatch):
    """For each run of a back end, what its function was derived for."""
    names, execute = [], backends.execute

    def watched(backend, call, options):
        names.append(call.function.name.partition("_")[2])
        return execute(backend, call, options)

    monkeypatch.setattr(backends, "execute", watched)
    monkeypatch.setattr(Runner, "recognize", lambda *_: None)  # on a GPU, a repeated call would go past `execute`
    return names


def loss(results):
    return sum(each.square().sum() for each in results)


def assert_alike(use, ours, inputs):
    """`use` takes a model, and gives a loss."""
    torch.testing.assert_close(*(torch.autograd.grad(use(model), inputs) for model in (ours, in_torch)))


def test_the_forward_pass_runs_once(backend, inputs, ran, monkeypatch):
    program = ft.program(rnn).on(backend)
    xss, launches, execute = ft.from_lengths(inputs[0], LENGTHS), [], backends.execute
    monkeypatch.setattr(backends, "execute", lambda *call: launches.append(execute(*call)) or launches[-1])
    total = loss(each.values for each in program(xss, inputs[1]))
    first, second = (torch.autograd.grad(total, inputs, retain_graph=True) for _ in range(2))
    assert ran == ["training", "training", "backward"]
    assert backend == "cpu" or launches[1].launches < launches[2].launches  # there one loop may hold both passes
    torch.testing.assert_close(first, second)
    torch.testing.assert_close(first, torch.autograd.grad(loss(in_torch(*inputs)), inputs))


def test_results_that_go_unused_are_learned(backend, inputs, ran):
    program = ft.program(rnn).on(backend)

    def ours(x, w):
        return [each.values for each in program(ft.from_lengths(x, LENGTHS), w)]

    for used in (0, 0, 1):
        assert_alike(lambda model, used=used: loss(model(*inputs)[used : used + 1]), ours, inputs)
    assert ran == ["training", "backward", "training", "training", "training", "backward"]


def test_calls_interleave(ours, inputs):
    x, w = inputs

    def use(model):
        first, other = model(x, w), model(2 * x[:4], w, (1, 3))
        torch.autograd.grad(loss(model(-x, w)), w)
        return loss(model(first[0], w.T)) + loss(other) + loss(first)

    assert_alike(use, ours, inputs)


def test_results_may_be_changed_in_place(backend, torch_device):
    x, w = (torch.rand(shape, device=torch_device, requires_grad=True) for shape in ((3, 8), (8, 8)))
    result = ft.program(lambda x, w: ft.exp(x @ w)).on(backend)(x, w)
    try:
        found = torch.autograd.grad(result.mul_(2).sum(), w)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
    else:
        torch.testing.assert_close(found, torch.autograd.grad(2 * torch.exp(x @ w).sum(), w))


def test_the_backward_pass_leaves_results_and_cotangents_as_they_are(ours, inputs):
    results = ours(*inputs)
    flows = [torch.randn_like(each) for each in results]
    before = [each.detach().clone() for each in (*results, *flows, *inputs)]
    torch.autograd.grad(results, inputs, flows)
    torch.testing.assert_close([*results, *flows, *inputs], before, rtol=0, atol=0)


def test_a_second_backward_pass_needs_the_graph(ours, inputs):
    total = sum(each.sum() for each in ours(*inputs))
    total.backward()
    with pytest.raises(RuntimeError, match="second time"):
        total.backward()


def test_second_derivatives(ours, inputs):
    def penalty(model):
        return loss(torch.autograd.grad(loss(model(*inputs)), inputs[0], create_graph=True))

    assert_alike(penalty, ours, inputs)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_kept_without_gradients(mode, ours, inputs, ran):
    with mode():
        assert not any(each.requires_grad for each in ours(*inputs))
    assert "training" not in ran


@pytest.mark.parametrize("ending", ["backward", "dropped"])
def test_what_was_kept_is_released(ending, ours, inputs):
    gc.disable()  # it must not take the collector of cycles
    try:
        results = ours(*inputs)
        kept = [weakref.ref(each.untyped_storage()) for each in results[0].grad_fn.saved_tensors[2:]]
        assert kept and all(each() is not None for each in kept)
        if ending == "backward":
            loss(results).backward()
        else:
            results = ()
        returned = [each.data_ptr() for each in results]
        assert [each() for each in kept if each() is not None and each().data_ptr() not in returned] == []
    finally:
        gc.enable()


def test_a_checkpoint_keeps_less(backend, torch_device):
    def layers(xs, w, *, wrap):
        return ft.map(wrap(lambda x: ft.tanh(ft.tanh(ft.tanh(x @ w) @ w) @ w)), xs)

    def kept_and_gradient(wrap):
        result = ft.program(layers).on(backend)(ft.from_dense(x, 1), w, wrap=wrap).values
        return sum(each.numel() for each in result.grad_fn.saved_tensors[2:]), torch.autograd.grad(result.sum(), w)

    x, w = torch.randn(40, 8, device=torch_device), torch.randn(8, 8, device=torch_device, requires_grad=True)
    (plain, expected), (few, found) = map(kept_and_gradient, (lambda f: f, ft.checkpoint))
    assert plain >= 2 * x.numel() and few == 0
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_pytorch_s_checkpoint_may_run_a_call_again_after_others_went_back(reentrant, backend, inputs):
    program = ft.program(rnn).on(backend)

    def states(x, w):
        return program(ft.from_lengths(x, LENGTHS), w)[0].values

    x, w = inputs
    loss([checkpoint(states, checkpoint(states, x, w, use_reentrant=reentrant), w, use_reentrant=reentrant)]).backward()
    expected = torch.autograd.grad(loss(in_torch(in_torch(x, w)[0], w)[:1]), inputs)
    torch.testing.assert_close((x.grad, w.grad), expected)


def test_what_is_kept_may_wait_on_the_host(ours, inputs):
    def use(model):
        with torch.autograd.graph.save_on_cpu():
            return loss(model(*inputs))

    assert_alike(use, ours, inputs)


def test_the_passes_fit_though_all_was_compiled_anew_between_them(ours, inputs, monkeypatch):
    def use(model):
        total = loss(model(*inputs))
        training.both_passes_of.cache_clear()
        pipeline.optimize.cache_clear()
        for module in (cpu, driver):
            monkeypatch.setattr(module, "_executables", type(module._executables)(8))
        return total

    assert_alike(use, ours, inputs)


def test_threads_train_side_by_side(ours, inputs):
    def gradient(model, scale):
        return torch.autograd.grad(loss(model(scale * inputs[0], inputs[1])), inputs)

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(gradient, [ours] * 3, (1, 2, 3)))
    torch.testing.assert_close(found, [gradient(in_torch, scale) for scale in (1, 2, 3)])


def test_lengths_that_follow_from_data_and_faults_take_the_long_way(backend, torch_device):
    x = torch.tensor([1.0, -2.0, 3.0], device=torch_device, requires_grad=True)
    kept = ft.program(lambda xs: ft.filter(lambda x: x > 0, ft.map(ft.sin, xs))).on(backend)(ft.from_dense(x, 1))
    torch.testing.assert_close(torch.autograd.grad(kept.values.sum(), x)[0], x.cos() * (x > 0))
    picked = ft.program(lambda xs, at: ft.exp(xs[ft.argmax(at) + 2])).on(backend)
    with pytest.raises(ft.DataError, match="index 4 .*out of range"):
        picked(ft.from_dense(x, 1), x.detach())
    torch.testing.assert_close(torch.autograd.grad(picked(ft.from_dense(x, 1), -x.detach().abs()), x)[0][2], x[2].exp())


def gaps(xs, w):
    """A filtered list has room for all the elements, and the rest of it is never written."""
    return ft.sum(ft.map(lambda x: ft.tanh(ft.tanh(x @ w) @ w), ft.filter(lambda x: x[0] > 0, xs)))


@ft.checkpoint
def checked_again(xs, w):
    return ft.sum(ft.map(lambda x: ft.tanh(x @ w) * ft.tanh(w)[ft.argmax(x) + 1], xs))


@pytest.mark.parametrize("function", [gaps, checked_again])
def test_unusual_calls_have_the_reference_s_gradient(function, backend, torch_device):
    x = torch.tensor([[2.0, 1, 0, 0], [-1, 1, 0, 0], [1, 0, 3, 0]], device=torch_device, requires_grad=True)
    w = torch.randn(4, 4, device=torch_device, requires_grad=True)
    results = (ft.program(function).on(each)(ft.from_dense(x, 1), w) for each in (backend, "interp"))
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), (x, w)) for each in results))


@pytest.mark.gpu
def test_a_repeated_training_step_takes_the_short_way(monkeypatch):
    table = np.linspace(0.5, 1, 4)
    program, calls = ft.program(lambda xss, w, scale: rnn(xss, w * table * scale)[0]).on("cuda"), []
    monkeypatch.setattr(backends, "execute", lambda *given, run=backends.execute: calls.append(0) or run(*given))
    for seed in range(3):
        torch.manual_seed(seed)
        x, w, flow = (torch.randn(n, 4, device="cuda").double().requires_grad_() for n in (5, 4, 5))
        found, expected = (
            program(ft.from_lengths(x, LENGTHS), w, 0.5).values,
            in_torch(x, w * w.new_tensor(table) * 0.5)[0],
        )
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(each, (x, w), flow) for each in (found, expected)))
    assert len(calls) == 2
