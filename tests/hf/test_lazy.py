"""Any selection from a lazy result is that of the plain one, and is made of just the elements that it needs."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from hyper_parallel.hf.lazy import Lazy, as_lazy, picked  # noqa: E402
from hyper_parallel.training.checkpoint import CheckpointError  # noqa: E402

PLAIN = torch.arange(144.0).reshape(12, 12) / 7

REARRANGING = {
    "fused experts": lambda x: torch.cat([torch.stack(x[:6].chunk(3)), torch.stack(x[6:].chunk(3))], 1),
    "split experts": lambda x: x.view(3, 4, 12).chunk(2, 1)[1].chunk(3)[2].squeeze(0),
    "uneven split": lambda x: torch.cat(x.split([5, 0, 7], -1)[::-1], -1),
    "unbound": lambda x: torch.stack(x.unbind(1), -1),
    "transposed": lambda x: x.view(2, 6, 12).permute(2, 0, 1).transpose(0, -1).contiguous(),
    "stepped": lambda x: x.t()[1::3, None, -1].clone(),
    "scalar": lambda x: x[3, 4:5].squeeze().t(),
    "rounded twice": lambda x: x.to(torch.bfloat16).t().to(torch.float64),
    "promoted": lambda x: torch.cat([x[:2].half(), x[2:].double()]),
}
OTHERS = {
    "permuted for rope": lambda x: x.view(2, 3, 2, 12).transpose(1, 2).reshape(12, 12),
    "regrouped": lambda x: x.reshape(8, 1, 18).transpose(0, 2),
    "flattened": lambda x: x.view(3, 4, 12, 1).flatten(1),
    "padded": lambda x: torch.cat([x, x.new_zeros(2, 12), torch.ones(1, 12)]),
    "listed": lambda x: x[:, [0, 3]],
    "masked": lambda x: as_lazy(x[PLAIN > 3]),
    "computed": lambda x: (x * x[0]).sort(0, descending=True)[1],
    "like": lambda x: torch.ones_like(x, device="cpu"),
    "empty": lambda x: x[:0].reshape(0, 3, 4),
}


def counting(read):
    def reader(indices, out):
        read.append(out.numel())
        as_lazy(PLAIN).read_into(out, indices)

    return Lazy(reader, PLAIN.shape, PLAIN.dtype)


@pytest.mark.parametrize("name", [*REARRANGING, *OTHERS])
def test_selections_match_the_plain_result(name):
    convert, read, random = {**REARRANGING, **OTHERS}[name], [], np.random.default_rng(0)
    lazy, expected = convert(counting(read)), convert(PLAIN)
    assert not read or name == "masked"
    expected = expected.read() if isinstance(expected, Lazy) else expected
    torch.testing.assert_close(lazy.read(), expected, rtol=0, atol=0)
    assert [x for block in lazy.read_blocks(40) for x in block.flatten().tolist()] == expected.flatten().tolist()
    for _ in range(8):
        indices = [np.flatnonzero(random.random(size) < 0.6) for size in expected.shape]
        read.clear()
        torch.testing.assert_close(lazy.read(indices), picked(expected, indices), rtol=0, atol=0)
        assert sum(read) == picked(expected, indices).numel() or name in OTHERS
        wanted, read[:] = list(read), []
        assert lazy.read(indices, "meta").is_meta and read == wanted  # a rank that only sends reads alike


def test_whole_heads_of_a_permuted_weight_are_read_alone():
    read = []
    head = OTHERS["permuted for rope"](counting(read)).read([np.arange(6, 12), np.arange(12)])
    assert torch.equal(head, OTHERS["permuted for rope"](PLAIN)[6:]) and sum(read) == 72


def test_composite_calls_under_inference_mode():
    with torch.inference_mode():
        assert torch.equal(as_lazy(PLAIN).chunk(2)[1].reshape(-1).read(), PLAIN[6:].flatten())


def test_comparing_and_assigning():
    lazy = as_lazy(PLAIN)
    assert torch.equal(lazy, PLAIN) and not torch.equal(lazy, lazy.t()) and not torch.equal(lazy, lazy[1:])
    assert torch.equal(torch.empty(12, 12).copy_(lazy), PLAIN)
    parameter = torch.nn.Parameter(lazy)
    parameter.data = parameter.data[2:].double()
    assert torch.equal(parameter.read(), PLAIN[2:].double())
    assert repr(parameter) == "Lazy(size=(10, 12), dtype=torch.float64)"


def test_a_write_reaches_the_parameter_but_not_earlier_results():
    def steps(x):
        parameter, row = torch.nn.Parameter(x, requires_grad=False), torch.ones(12)
        before = parameter * row
        parameter.data.copy_(row)
        row.zero_()
        parameter.data = parameter.data - before
        parameter.mul_(2)
        torch.manual_seed(0)
        return before, parameter, parameter.clone().normal_()

    torch.testing.assert_close([x.read() for x in steps(as_lazy(PLAIN))], steps(PLAIN.clone()), rtol=0, atol=0)


def test_what_cannot_be_done_raises():
    with pytest.raises(CheckpointError, match="still in its file"):
        as_lazy(PLAIN)[0].zero_()
    with pytest.raises(CheckpointError, match=r"\[\(12, 12\), \(12, 11\)\] cannot be joined"):
        torch.cat([as_lazy(PLAIN), PLAIN[:, 1:]])


def test_what_is_made_on_the_claimed_device_keeps_its_values_or_raises():
    plain = torch.arange(24.0).view(2, 4, 3)
    lazy = Lazy(as_lazy(plain).contents.reader, plain.shape, plain.dtype, "meta")  # as a weight that is being saved
    assert torch.equal(lazy[:, [0, 3]].read(), plain[:, [0, 3]])
    with pytest.raises(CheckpointError, match="made on the meta device"):
        lazy[:, torch.arange(2, device=lazy.device)]
    blank = torch.zeros_like(torch.nn.Parameter(lazy))
    blank[0] = 1
    assert blank.sum().item() == 12


def test_elements_of_a_small_weight_can_be_set():
    lazy = as_lazy(torch.zeros(3))
    lazy[-1] = -1.0
    assert lazy.read().tolist() == [0, 0, -1]
