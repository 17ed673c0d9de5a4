"""Ops on a rank outside their mesh, which infers what they return and computes nothing."""

import importlib
import random
import warnings
from pathlib import Path

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.base import tree
from hyper_parallel.dispatch.describe import is_tensor
from hyper_parallel.launch.world import using_transport
from hyper_parallel.tensor import is_dtensor
from hyper_parallel.tools.layout_cases import cases_for, laid_out
from hyper_parallel.transport.dry import DryTransport
from tests.support.frameworks import FRAMEWORKS, F, Tensors, floats, ms, to_numpy, torch
from tests.support.processes import ROOT, Ranks
from tests.support.sweeps import EXHAUSTIVE


def as_outsider():
    return using_transport(DryTransport(hp.Layout((9,), ("all",)).mesh, 8))


def all_samples(framework):
    for path in sorted(Path(ROOT, "tests/ops").rglob("test_*.py")):
        if "\nSAMPLES = " in path.read_text():
            module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
            yield from (sample for sample in module.SAMPLES if framework in sample.calls)


def forms(call, args, case, place):
    tensors = [place(x, layout) if layout else x for x, layout in zip(tree.leaves(args, is_tensor), case)]
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        results = call(*tree.replace_leaves(args, tensors, is_tensor))
    return [x.spec if is_dtensor(x) else np.asarray(x).tolist() for x in tree.leaves([results, tensors], is_tensor)]


def placeholder(x, layout):
    return hp.DTensor.from_local(x, layout, shape=x.shape)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_it_infers_what_the_members_get_or_raises(framework):
    make, rng, samples, refused = Tensors(framework), random.Random(0), list(all_samples(framework)), []
    chosen = samples if EXHAUSTIVE else rng.sample(samples, 12)
    for sample in chosen:

        def fresh(sample=sample):
            return tree.map_leaves(make, sample.args, lambda value: isinstance(value, np.ndarray))

        cases = rng.choice(cases_for(tree.leaves(fresh(), is_tensor), 0)[:4])
        call, case = sample.calls[framework], rng.choice(cases)
        expected = forms(call, fresh(), case, laid_out)
        try:
            with as_outsider():
                found = forms(call, fresh(), case, placeholder)
        except hp.LayoutError as error:
            assert "no member" in str(error), (sample.op, sample.note, case)
            refused.append(sample.op)
        else:
            assert found == expected, (sample.op, sample.note, case)
    assert len(refused) < len(chosen) / 3


RANKS = Ranks(4, "mpiexec")
ALL = hp.Layout((4,), ("x",))
PAIRS = {"apart": [(0, 1), (3, 2)], "overlapping": [(0, 1), (1, 2)], "nested": [(2,), (0, 2, 3)]}
DATA, WEIGHTS = floats(5, 3), [floats(3, 7), floats(7), floats(7, 3)]


def on(ranks):
    return hp.Layout((len(ranks),), ("x",), ranks)


def network(x, first, bias, second):
    hidden = (x @ first + bias).tanh() * 2
    hidden[1:3] += 1
    return ((hidden @ second).softmax(0) * x).exp().sum()


def value_and_gradients(make, loss, x, weights):
    if make.name == "mindspore":
        value, gradients = ms.value_and_grad(loss, (0, 1, 2, 3))(x, *weights)
        return [value, *gradients]
    value = loss(*(each.requires_grad_() for each in (x, *weights)))
    value.backward()
    return [value.detach(), *(each.grad for each in (x, *weights))]


@RANKS.test_each(["torch", "mindspore"])
def test_all_ranks_run_a_model_that_lies_on_two_meshes(framework):
    make = Tensors(framework)
    expected = value_and_gradients(make, network, make(DATA), list(map(make, WEIGHTS)))
    for early, late in (map(on, pair) for pair in PAIRS.values()):
        weights = list(map(make.distribute, WEIGHTS, [early(None, "x"), early("x"), late("x", None)]))
        x = make.distribute(DATA, early(None, None))
        found = value_and_gradients(make, lambda *args: network(*args).redistribute(ALL()), x, weights)
        for ours, theirs in zip(found, expected):
            ours = ours.redistribute(ALL(*[None] * ours.ndim))
            np.testing.assert_allclose(to_numpy(ours), to_numpy(theirs), rtol=1e-4, atol=1e-5)


@RANKS.test
def test_all_ranks_train_a_model_that_lies_on_some():
    def trained(mesh, foreach):
        hp.manual_seed(0)
        layers = torch.nn.Linear(3, 6), torch.nn.LayerNorm(6), torch.nn.Dropout(0.3), torch.nn.Linear(6, 3)
        model = hp.shard_module(torch.nn.Sequential(*layers), mesh.mesh, {"0": hp.ColumnParallel("x")})
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, foreach=foreach)
        for _ in range(3):
            optimizer.zero_grad()
            y = model(torch.tensor(DATA))[None]
            loss = F.scaled_dot_product_attention(*[y.redistribute(mesh(None, "x", None))] * 3).square().mean()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=foreach)
            optimizer.step()
        return [to_numpy(each.detach().redistribute(ALL(*[None] * each.ndim))) for each in (loss, layers[0].weight)]

    expected = trained(ALL, False)
    for foreach in (False, True):
        for ours, theirs in zip(trained(on((3, 1)), foreach), expected):
            np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.sum().item(), "called item on a tensor"),
        (lambda x: x.nonzero(), "only members learn the shape"),
        (lambda x: x * torch.ones(3, requires_grad=True), "a plain operand needs a gradient"),
        (lambda x: torch.ones(5, 3).add_(x), "no member"),
        (lambda x: torch._foreach_mul_([torch.ones(3)], x.sum()), "no member"),
        (lambda x: hp.compile(lambda y: y * 2)(x), "hp.compile cannot record"),
    ],
)
def test_what_needs_the_values_raises(call, message):
    with as_outsider(), pytest.raises(hp.LayoutError, match=message):
        call(hp.distribute_tensor(torch.tensor(DATA), ALL("x", None)))
