"""Autocast, PyTorch's ragged containers, and tensors that a kernel cannot read."""

import numpy as np
import pytest

import fractalnb as ft
from fractalnb.data.device_array import DeviceArray
from fractalnb.data.libraries import library_of

torch = pytest.importorskip("torch")


def test_autocast_leaves_all_but_products_alone(backend, torch_device):
    ones, rate = torch.ones(4000, device=torch_device), torch.tensor(0.999, device=torch_device)
    decay = ft.program(lambda xs, a: ft.fold(lambda h, x: a * h + x, xs, init=0.0)).on(backend)
    with torch.autocast(torch_device, torch.bfloat16):
        totals = [decay(ft.from_dense(ones, 1), a).item() for a in (rate, 0.999)]
        cosines = ft.program(ft.cos).on(backend)(torch.tensor([1000.0, 1001, 1002], device=torch_device))
    assert totals == pytest.approx([981.7] * 2, abs=0.1)
    assert cosines.tolist() == pytest.approx([0.562, -0.392, -0.986], abs=1e-3)


def test_autocast_narrows_products_as_pytorch_does(backend, torch_device):
    x, w = torch.randn(3, 16, device=torch_device), torch.randn(16, 16, device=torch_device, requires_grad=True)

    def function(x):
        with torch.autocast(torch_device, enabled=False):
            whole = x @ w
        return x @ w, x @ w + x, whole

    program = ft.program(function).on(backend)
    for dtype in torch.bfloat16, torch.float16, None, torch.bfloat16:
        with torch.autocast(torch_device, dtype, enabled=dtype is not None):
            ours, theirs = program(x), function(x)
        assert [each.dtype for each in ours] == [dtype or torch.float32, torch.float32, torch.float32]
        torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.05)
        assert torch.autograd.grad(ours[0].sum(), w)[0].dtype == torch.float32
    with torch.autocast(torch_device, torch.bfloat16):
        wide = x.double(), w.double()
        assert ft.program(ft.matmul).on(backend)(*wide).dtype == torch.float64


@pytest.mark.parametrize("start", [lambda: ft.zeros(16), lambda: ft.zeros(16, "float32")])
def test_a_state_that_receives_a_narrowed_product_stays_float32(start, backend, torch_device):
    def function(xs, w):
        products = ft.map(lambda x: x @ w, xs)
        return ft.fold(lambda h, y: 0.999 * h + y, products, start()), ft.fold(
            lambda h, x: (h + x) @ w, xs[:1], start()
        )

    xs, w = ft.from_dense(torch.ones(400, 16, device=torch_device), 1), torch.eye(16, device=torch_device)
    with torch.autocast(torch_device, torch.bfloat16):
        total, last = ft.program(function).on(backend)(xs, w)
    assert (total.dtype, last.dtype) == (torch.float32, torch.float32)
    assert total[0].item() == pytest.approx((1 - 0.999**400) * 1000, rel=1e-4)


@pytest.fixture
def double(backend):
    return ft.program(lambda xss: {"twice": ft.forall(lambda x: 2 * x, xss)}).on(backend)


def test_a_warm_call_notices_a_tensor_that_has_changed():
    x = torch.ones(4)
    is_ready = library_of(x).is_ready
    view = DeviceArray(x.data_ptr(), (4,), "float32", x)
    assert is_ready(x, view)
    assert not any(is_ready(each, view) for each in (x.clone(), x.view(torch.int32), x.detach().requires_grad_()))
    wrapped = []
    torch.func.grad(lambda y: wrapped.append(is_ready(y.detach(), view)) or y.sum())(x)
    assert wrapped == [False]


def test_a_dual_tensor_is_refused(double, torch_device):
    x = torch.ones(2, device=torch_device)
    program = ft.program(lambda x: 2 * x).on(double.backend)
    assert [program(x).tolist() for _ in range(2)] == [[2, 2]] * 2
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x)
        for call in lambda: program(dual), lambda: ft.from_dense(dual, 1):
            with pytest.raises(ft.DataError, match="tangent"):
                call()
        with pytest.raises(ft.Error, match="tangent"):
            ft.program(lambda x: x * dual).on(double.backend)(x)
        assert program(x).tolist() == [2, 2]


def test_a_cotangent_with_no_storage_is_zero(backend, torch_device):
    x, program = torch.ones(4, device=torch_device, requires_grad=True), ft.program(lambda x: x * x).on(backend)
    program(x).backward(torch.ones_like(x))
    x.grad = None
    torch.sgn(program(x)).sum().backward()
    assert x.grad.tolist() == [0] * 4


class Wrapper(torch.Tensor):
    """As a DTensor is: its numbers lie in another tensor."""

    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError(f"{function} was asked of a wrapper")


def test_a_tensor_with_no_memory_is_refused(backend, torch_device):
    program, x = ft.program(lambda x: x + 1).on(backend), torch.ones(4, device=torch_device)
    whole = torch.ones(16, device=torch_device)
    freed = whole[:4], whole[4:8], whole[::4]
    whole.untyped_storage().resize_(0)
    for tensor in Wrapper(x), *freed:
        assert program(x).tolist() == [2] * 4
        with pytest.raises(ft.DataError, match="argument x: a PyTorch tensor has no memory"):
            program(tensor)


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_a_packed_result_has_the_order_of_its_source(is_sorted, trains, double, torch_device):
    lengths = np.random.default_rng(0).integers(1, 4, 32).tolist()
    rows = [
        torch.randn(n, 2, device=torch_device, requires_grad=trains)
        for n in sorted(lengths)[::-1] * is_sorted or lengths
    ]
    packed = torch.nn.utils.rnn.pack_sequence(rows, enforce_sorted=is_sorted)
    for _ in range(2):
        result = double(double(ft.from_torch(packed))["twice"])["twice"].to_packed()
        torch.testing.assert_close(tuple(result), (4 * packed.data, *packed[1:]))


@pytest.mark.parametrize("lengths", [None, [1, 2]])
def test_a_jagged_result_can_be_added_to_its_source(lengths, double, torch_device):
    values, offsets = torch.randn(5, 2, device=torch_device), torch.tensor([0, 2, 5], device=torch_device)
    nested = torch.nested.nested_tensor_from_jagged(
        values, offsets, lengths and torch.tensor(lengths, device=torch_device)
    )
    for _ in range(2):
        total = nested + double(ft.from_torch(nested))["twice"].to_nested()
        torch.testing.assert_close(total.unbind(), [3 * row for row in nested.unbind()])


def test_a_tensor_can_be_resized_after_a_call_unless_arrow_shares_it(backend, torch_device):
    x = torch.ones(4, device=torch_device)
    xs = ft.from_dense(x, 1)
    same = ft.program(lambda xs, x: (xs, x, x[1:])).on(backend)(xs, x)
    x.zero_().untyped_storage().resize_(0)  # as FSDP does with a parameter
    assert (same[0].to_lists(), same[1].tolist(), same[2].tolist()) == ([1] * 4, [1] * 4, [1] * 3)
    with pytest.raises(ft.DataError, match="was freed"):
        xs.to_lists()
    shared = ft.from_dense(y := torch.ones(4), 1).to_arrow()
    with pytest.raises(RuntimeError, match="not resizable"):
        y.resize_(100)
    assert shared.to_pylist() == [1] * 4


def test_an_old_pytorch_is_refused_only_where_it_is_used(monkeypatch):
    from fractalnb.data import library_torch

    monkeypatch.setattr(library_torch, "_IS_SUPPORTED", False)
    monkeypatch.setattr(library_torch, "_on", library_torch.Torch)
    program = ft.program(lambda x: x @ x).on("interp")
    assert program(np.ones(2, np.float32)) == 2
    with pytest.raises(ft.DeviceError, match=r"too old for fractalnb\. Install 2\.4"):
        program(torch.ones(2))


def test_a_tensor_on_the_left_of_an_operator_needs_no_second_trace():
    w, traces = torch.ones(2), []
    program = ft.program(lambda x: traces.append(1) or w.exp().log() * x + (w - 0 * x)).on("interp")
    for step in 2, 3:
        w += 1
        assert program(torch.ones(2)).tolist() == pytest.approx([2 * step] * 2)
    assert traces == [1]
