"""The chunked form under PyTorch's autograd and autocast, with weights that the program reads from its module."""

import copy

import pytest

import fractalnb as ft
from fractalnb.ir.skeleton import walk
from fractalnb.runtime import backends
from fractalnb.transform import pipeline

torch = pytest.importorskip("torch")
LENGTHS, WIDTH = (66, 0, 3), 16


class Layer(torch.nn.Module):
    def __init__(self, backend):
        super().__init__()
        torch.manual_seed(0)
        self.w = torch.nn.Parameter(torch.randn(WIDTH, 3 * WIDTH) / WIDTH)
        self.rate = torch.nn.Parameter(torch.tensor(2.0))
        self.backend = backend

    def step(self, s, x, library=ft):
        projected = x @ self.w
        q, k, v = (projected[n * WIDTH : (n + 1) * WIDTH] for n in range(3))
        s = library.sigmoid(self.rate) * s
        s = s + library.outer(k, v - k @ s)
        return s, q @ s

    def mix(self, xss):
        return ft.map(lambda xs: ft.map_accum(self.step, xs, init=ft.zeros((WIDTH, WIDTH)))[1], xss)

    def forward(self, x):
        return ft.program(self.mix).on(self.backend)(ft.from_lengths(x, LENGTHS)).values

    def in_pytorch(self, x):
        ys = []
        for xs in x.split(LENGTHS):
            s = x.new_zeros(WIDTH, WIDTH)
            for each in xs:
                s, y = self.step(s, each, torch)
                ys.append(y)
        return torch.stack(ys)


@pytest.mark.parametrize("mixed", [True, False])
@pytest.mark.sampled(1)
def test_a_training_step_goes_through_the_chunks_once_each_way(mixed, backend, torch_device, monkeypatch):
    layer, x = Layer(backend).to(torch_device), torch.randn(sum(LENGTHS), WIDTH, device=torch_device)
    exact, functions, execute = copy.deepcopy(layer).double(), [], backends.execute
    monkeypatch.setattr(backends, "execute", lambda *given: functions.append(given[1].function) or execute(*given))
    with torch.autocast(torch_device, torch.bfloat16, enabled=mixed):
        y = layer(x)
    expected = exact.in_pytorch(x.double())
    for each in y, expected:
        each.double().square().sum().backward()
    for ours, theirs in (y, expected), (layer.w.grad, exact.w.grad), (layer.rate.grad, exact.rate.grad):
        assert (ours - theirs).norm() < (0.03 if mixed else 1e-5) * theirs.norm()
    (function,) = set(functions)  # one function, which pauses between its passes
    derived = pipeline.optimize(function, ft.Schedule())
    scans = [each.attributes["derived"] for each in walk(derived.body) if each.operation == "scan"]
    assert scans == ["staged" if mixed else "plain"] * 2
