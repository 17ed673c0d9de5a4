"""The stand-in behaves as a device does. Where there is a GPU, these tests hold it to the same."""

import threading

import pytest
import torch

from tests.device import stand_in
from tests.device.support import HAS_GPU


@pytest.fixture
def x(device):
    return torch.arange(6.0).view(2, 3).to(device)


def test_values_are_real_and_stay_on_the_device(x, device):
    product = x @ x.T + 1
    assert product.device.type == device
    assert product.tolist() == [[6, 15], [15, 51]]
    assert (x * 1j).conj().cpu().imag.tolist() == [[0, -1, -2], [-3, -4, -5]]


def test_views_share_memory_and_copies_do_not(x):
    row, on_host = x[1], x.cpu()
    row.zero_()
    assert torch._C._is_alias_of(row, x)
    assert (x.sum().item(), on_host.sum().item()) == (3, 15)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x, torch.ones(1, 3)]),
        lambda x: x.index_select(0, torch.tensor([1])),
        lambda x: torch.ones(2, 3)[x.long()[0, :2]],
        lambda x: torch.zeros(()).add_(x.sum()),
    ],
)
def test_host_and_device_tensors_do_not_mix(x, call):
    with pytest.raises(RuntimeError, match="same device"):
        call(x)


def test_scalars_indices_and_copies_may_come_from_the_host(x):
    x[0] = torch.ones(3)
    assert (x * torch.tensor(2.0))[torch.tensor([1, 0]), 0].tolist() == [6, 2]


def test_autocast_lowers_products_and_widens_sums(x, device):
    half = x.bfloat16()
    with torch.autocast(device, torch.bfloat16):
        assert {each.dtype for each in (x @ x.T, half.relu(), half[0].dot(half[1]))} == {torch.bfloat16}
        assert {each.dtype for each in (half.sum(), half.softmax(0), half[0].dot(x[1]))} == {torch.float32}


def test_numpy_cannot_see_the_memory(x):
    with pytest.raises(TypeError, match="to numpy"):
        x.numpy()


def test_backward_runs_on_another_thread(x):
    threads, y = [], x.requires_grad_() * 2
    y.register_hook(lambda _: threads.append(threading.get_ident()))
    y.sum().backward()
    assert x.grad.tolist() == [[2] * 3] * 2
    assert len(threads) == 1 and threads != [threading.get_ident()]


@pytest.mark.skipif(HAS_GPU, reason="only the stand-in counts copies")
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda x: (x @ x.T).softmax(0)[x.long()[0, :2]], {}),
        (lambda x: x.sum().item(), {"read": 1}),
        (lambda x: x[x > 1], {"read": 1}),
        (lambda x: x[torch.tensor([1])], {"upload": 1}),
        (lambda x: x.cpu().to(x.device), {"read": 1, "upload": 1}),
        (lambda x: torch.ones(3).to(x.device, non_blocking=True), {"upload": 1}),
        (lambda x: torch.ones(3).pin_memory().to(x.device), {"upload": 1}),
        (lambda x: torch.ones(3).pin_memory().to(x.device, non_blocking=True), {}),
        (lambda x: torch.tensor(True, device=x.device), {"upload": 1}),
    ],
)
def test_copies_that_block_the_host_are_counted(x, call, expected):
    with stand_in.blocking_copies() as copies:
        call(x)
    assert copies == expected
