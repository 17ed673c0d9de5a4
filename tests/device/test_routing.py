"""Routed lookups and updates on the device, where the indices are sorted without leaving it."""

import pytest
import torch
from torch.nn import functional

import hyper_parallel as hp
from hyper_parallel.tensor.routing import COUNTING
from tests.device.support import assert_same

ROWS, WIDTH, IDS = 90, 32, 120
CALLS = {
    "embedding": lambda x, ids, _: functional.embedding(ids, x, padding_idx=3, scale_grad_by_freq=True),
    "subscript": lambda x, ids, _: x[ids - ROWS],
    "gather": lambda x, ids, _: x.gather(0, ids[:, None].repeat(1, 4)),
    "fetched bags": lambda x, ids, _: functional.embedding_bag(ids.view(-1, 2), x, mode="max"),
    "pooled bags": lambda x, ids, _: functional.embedding_bag(ids, x, ids.new_tensor([0, 20, 20, 60, 80, 100])),
    "scatter_add": lambda x, ids, rows: x.scatter_add(0, ids[:, None].expand(-1, WIDTH), rows),
    "scatter_reduce": lambda x, ids, rows: x.scatter_reduce(0, ids[:, None].expand(-1, WIDTH), rows, "amax"),
}


@pytest.mark.parametrize("rows", [("dp", "tp"), hp.Blocked(("tp", "dp"), groups=3)], ids=["plain", "blocked"])
@pytest.mark.parametrize("name", CALLS)
def test_matches_one_device(name, rows, layout, device):
    values = torch.randn(ROWS, WIDTH), torch.randint(ROWS, (IDS,)), torch.randn(IDS, WIDTH)
    plain = [x.to(device).requires_grad_(x.is_floating_point()) for x in values]
    layouts = layout(rows, None), layout(("dp", "tp")), layout(("dp", "tp"), None)
    spread = list(map(hp.distribute_tensor, plain, layouts))
    with hp.trace() as trace:
        found, expected = CALLS[name](*spread), CALLS[name](*plain)
    assert COUNTING in [record.reason for record in trace.collectives]
    for result in (found, expected):
        result.square().sum().backward()
    assert_same([found, spread[0].grad], [expected, plain[0].grad])


@pytest.mark.parametrize("experts", ["tp", ("tp", "dp"), hp.Blocked("dp", groups=2)], ids=str)
def test_routed_experts_match_one_device(experts, layout, device):
    values = torch.randn(4, 5), torch.tensor([[0, 3], [3, 3], [2, 0], [3, 0]]), torch.rand(4, 2)  # and two idle ranks
    plain = [x.to(device) for x in (*values, torch.randn(4, 6, 5), torch.randn(4, 5, 3))]
    layouts = [layout(("dp", "tp"), None)] * 3 + [layout(experts, None, None)] * 2
    spread = list(map(hp.distribute_tensor, plain, layouts))
    results = [hp.experts(*each[:4], each[4].requires_grad_(), activation=torch.tanh) for each in (spread, plain)]
    for result in results:
        result.square().sum().backward()
    assert_same([results[0], spread[4].grad], [results[1], plain[4].grad])
