"""Keywords that many functions share, and out= above all."""

import pytest
import torch
from torch.testing import assert_close

import hyper_parallel as hp
from hyper_parallel.base import tree

L = hp.Layout((2, 2), ("dp", "tp"))
DATA = torch.arange(15.0).view(5, 3).sin()


def spread(x):
    return hp.distribute_tensor(x, L(*["tp", "dp"][: x.ndim]))


def whole(values):
    return tree.map_leaves(hp.DTensor.full_tensor, values, lambda value: isinstance(value, hp.DTensor))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.exp(input=x, out=None),
        lambda x: torch.add(other=x, input=x),
        lambda x: x.sum(axis=0, keepdims=True),
        lambda x: torch.nn.functional.l1_loss(x, DATA.flip(0), weight=x.abs()),
        lambda x: torch.nn.functional.l1_loss(x, DATA.flip(0)),
        lambda x: torch.cat([x, x], axis=1),
        lambda x: torch.where(x > 0, input=x, other=-x),
    ],
)
def test_other_spellings_find_the_rule(call):
    assert_close(call(spread(DATA)).full_tensor(), call(DATA))


@pytest.mark.filterwarnings("ignore")
def test_functions_that_mean_something_else_by_these_keywords_keep_them():
    x, out = spread(DATA), torch.zeros(5, 5)
    assert_close(torch.ops.aten.neg.out(x, out=torch.zeros(5, 3)), -DATA)
    lengths = {"lengths": torch.tensor([2, 3]), "axis": 0}
    assert_close(whole(torch.segment_reduce(x, "sum", **lengths)), torch.segment_reduce(DATA, "sum", **lengths))
    torch.chain_matmul(x, DATA.T, out=out)
    assert_close(out, DATA @ DATA.T)


def test_a_factory_can_make_a_leaf():
    x = torch.ones_like(hp.distribute_tensor(DATA, L("dp", None)), requires_grad=True)
    (x * DATA).sum().backward()
    assert_close(x.grad.full_tensor(), DATA)


@pytest.mark.parametrize("place", [spread, torch.clone], ids=["distributed", "plain"])
@pytest.mark.parametrize(
    ("call", "outs"),
    [
        (lambda x, out: torch.exp(x, out=out[0]), [torch.zeros(5, 3)]),
        (lambda x, out: torch.exp(x, out=out[0]), [torch.zeros(0).double()]),
        (lambda x, out: torch.sum(x.half().abs() * 3e4, 0, out=out[0]), [torch.zeros(3)]),
        (lambda x, out: torch.max(x, 0, out=out), [torch.zeros(3), torch.zeros(0).long()]),
    ],
    ids=["fitting", "empty and wider", "summed in its type", "two results"],
)
def test_out(call, outs, place):
    found, wanted = tuple(map(place, outs)), tuple(map(torch.clone, outs))
    returned = call(spread(DATA), found)
    call(DATA, wanted)
    assert list(map(id, tree.leaves(returned, torch.is_tensor))) == list(map(id, found))
    assert_close(whole(found), wanted)


def test_an_out_of_another_shape_is_resized_with_a_warning():
    with pytest.warns(UserWarning, match="resized"):
        assert_close(torch.neg(spread(DATA), out=spread(DATA[0])).full_tensor(), -DATA)


def test_plain_inputs_and_factories_write_to_a_distributed_out():
    out = spread(DATA)
    with pytest.warns(hp.FallbackWarning):
        assert torch.eye(5, 3, out=out) is out
    assert_close(out.full_tensor(), torch.eye(5, 3))


@pytest.mark.parametrize(
    "call",
    [lambda x: torch.exp(x, out=x.long()), lambda x: torch.exp(x.requires_grad_(), out=torch.zeros(5, 3))],
    ids=["narrowing", "gradient"],
)
def test_out_is_refused_as_on_one_device(call):
    for x in (DATA.clone(), spread(DATA)):
        with pytest.raises(RuntimeError):
            call(x)
