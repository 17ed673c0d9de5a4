"""Every way of asking MindSpore for a gradient gives that of one device, or raises."""

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.base import tree
from hyper_parallel.dispatch.describe import is_tensor
from tests.support.frameworks import Tensors, floats, ms, nn, ops, to_numpy
from tests.support.processes import Ranks

LAYOUT = hp.Layout((2, 2), ("dp", "tp"))
PLAN = {"0.weight": ("tp", "None"), "0.bias": ("tp",), "2.weight": ("None", "tp")}
RANKS = Ranks(4, "mpiexec")


def network():
    model = nn.SequentialCell(nn.Dense(3, 5), nn.Tanh(), nn.Dense(5, 2))
    for seed, parameter in enumerate(model.get_parameters()):
        parameter.set_data(ms.Tensor(floats(*parameter.shape, seed=seed) / 2))
    return model


def assert_alike(found, wanted):
    def structure(value):
        return tree.map_leaves(lambda x: x.shape, value, is_tensor)

    assert structure(found) == structure(wanted)
    for ours, theirs in zip(tree.leaves(found, is_tensor), tree.leaves(wanted, is_tensor)):
        np.testing.assert_allclose(to_numpy(ours), theirs.asnumpy(), rtol=1e-4, atol=1e-5)


def check(ask, rows=3):
    """``ask(model, x)`` gives the same for a sharded model and input as for plain ones."""
    x = floats(rows, 3)
    found = ask(hp.shard_module(network(), LAYOUT, PLAN), Tensors("mindspore").distribute(x, LAYOUT("dp", "None")))
    assert_alike(found, ask(network(), ms.Tensor(x)))


def loss_of(model):
    return lambda x: (model(x) ** 2).mean()


def with_aux(model):
    return lambda x: (loss_of(model)(x), model(x))


def through_full_tensor(model):
    def loss(x):
        y = model(x)
        return ((y.full_tensor() if isinstance(y, hp.DTensor) else y) ** 2).sum()

    return loss


SENS = floats(3, 2, seed=3)
ASKS = {
    "weights": lambda m, x: ms.value_and_grad(loss_of(m), None, m.trainable_params())(x),
    "one weight": lambda m, x: ms.grad(loss_of(m), None, m[0].weight)(x),
    "input": lambda m, x: ms.grad(m)(x),
    "both": lambda m, x: ms.value_and_grad(lambda a, b: m(a * b), (0, 1), m.trainable_params())(x, x + 1),
    "aux": lambda m, x: ms.grad(with_aux(m), 0, m.trainable_params(), has_aux=True)(x),
    "value and aux": lambda m, x: ms.value_and_grad(with_aux(m), 0, has_aux=True)(x),
    "several outputs": lambda m, x: ms.grad(with_aux(m))(x),
    "ids": lambda m, x: ms.grad(m, 0, m.trainable_params(), return_ids=True)(x),
    "pending max": lambda m, x: ms.grad(lambda a: m(a).amax())(x),
    "plain loss": lambda m, x: ms.grad(through_full_tensor(m), 0, m.trainable_params())(x),
    "second order": lambda m, x: ms.grad(lambda a: ms.grad(loss_of(m))(a) ** 2)(x),
    "GradOperation": lambda m, x: ops.GradOperation()(m)(x),
    "GradOperation of all": lambda m, x: ops.GradOperation(True, True)(m, ms.ParameterTuple(m.trainable_params()))(x),
    "sens": lambda m, x: ops.GradOperation(sens_param=True)(m)(x, ms.Tensor(SENS)),
    "jvp": lambda m, x: ms.jvp(m, x, x * 2),
}


@pytest.mark.parametrize("name", ASKS)
def test_mindspores_own_functions_work_on_a_sharded_model(name):
    check(ASKS[name])


def test_value_and_grad_arranges_its_results_as_mindspore_does():
    model, plain, x = hp.shard_module(network(), LAYOUT, PLAN), network(), ms.Tensor(floats(3, 3))
    found = hp.value_and_grad(with_aux(model), model.get_parameters(), grad_position=0, has_aux=True)(x)
    assert_alike(found, ms.value_and_grad(with_aux(plain), 0, plain.trainable_params(), has_aux=True)(x))
    assert_alike(hp.value_and_grad(model, grad_position=[0])(x), ms.value_and_grad(plain)(x))


def test_gradients_arrive_in_their_parameters_layouts_reduced_in_buckets():
    model = hp.shard_module(network(), LAYOUT, PLAN)
    x = Tensors("mindspore").distribute(floats(4, 3), LAYOUT("dp", "None"))
    with hp.trace() as traced:
        _, gradients = hp.value_and_grad(loss_of(model), model.trainable_params())(x)
    assert [each.layout for each in gradients] == [each.layout for each in model.trainable_params()]
    assert [record.axes for record in traced.collectives if record.op == "backward"] == [("dp",)]


def test_a_plain_parameter_beside_dtensors_gets_its_whole_gradient():
    def ask(model, x):
        scale, unused = ms.Parameter(ms.Tensor(floats(2)), "scale"), ms.Parameter(x, "unused")
        return hp.value_and_grad(lambda: scale * model(x), [scale, unused])()

    check(ask)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m, x: hp.value_and_grad(m, []), ValueError, "nothing to differentiate"),
        (lambda m, x: hp.value_and_grad(m, [x]), TypeError, "taken for Parameters"),
        (lambda m, x: hp.value_and_grad(m, [np.ones(2)]), TypeError, "for MindSpore, but got a numpy"),
        (lambda m, x: hp.value_and_grad(m, grad_position=1)(x), ValueError, "grad_position 1 names no tensor"),
        (lambda m, x: hp.value_and_grad(m, grad_position=0, has_aux=True)(x), ValueError, "must return"),
        (lambda m, x: hp.value_and_grad(lambda a: 1.0, grad_position=0)(x), TypeError, "must return a tensor"),
        (lambda m, x: ops.GradOperation(sens_param=True)(m)(x, x), ValueError, "sens has shapes"),
        (lambda m, x: ms.vjp(through_full_tensor(m), x)[1](ms.Tensor(1.0)), hp.LayoutError, "Use hp.value_and_grad"),
        (lambda m, x: ms.grad(m)(x.full_tensor()), hp.LayoutError, "Use hp.value_and_grad"),
    ],
)
def test_a_bad_request_raises_and_leaves_autograd_working(call, error, message):
    model = hp.shard_module(network(), LAYOUT, PLAN)
    with pytest.raises(error, match=message):
        call(model, Tensors("mindspore").distribute(floats(3, 3), LAYOUT("dp", "None")))
    assert not Tensors("mindspore").xp.grad_mode()
    check(ASKS["one weight"])


def reversing():
    class Reverse(nn.Cell):
        def construct(self, x, y, scale):
            return x * y * scale

        def bprop(self, x, y, scale, out, dout):
            return -dout * dout * y, None, None

    return Reverse()


def test_the_bprop_of_a_cell_sees_true_gradients():
    check(lambda m, x: ms.grad(lambda a: reversing()(m(a), m(a), 2.0) ** 2, 0, m.trainable_params())(x))


def test_custom_backward_passes_that_cannot_work_raise():
    from mindspore.common._grad_function import _Function

    x = Tensors("mindspore").distribute(floats(3, 3), LAYOUT("dp", "None"))

    class Double(_Function):
        @staticmethod
        def forward(ctx, a):
            return a + x

    class Short(nn.Cell):
        def construct(self, a, b):
            return a + x

        def bprop(self, a, b, out, dout):
            return dout

    plain = x.full_tensor()
    for function in (
        Double.apply,
        lambda a: Double.apply(plain),
        lambda a: Short()(a, b=a),
        lambda a: Short()(plain, 1),
    ):
        with pytest.raises(hp.LayoutError, match="cannot be applied to DTensors"):
            ms.grad(function)(x)
    with pytest.raises(TypeError, match="returned 1 gradients for 2 inputs"):
        ms.grad(lambda a: Short()(a, a))(x)


def marked(model, **settings):
    model.recompute(**settings)
    return model


RECOMPUTED = {
    "function": lambda model: lambda x: ms.recompute(model, x),
    "not reentrant": lambda model: lambda x: ms.recompute(model, x, use_reentrant=False),
    "method": marked,
    "method, not reentrant": lambda model: marked(model, use_reentrant=False),
    "pending input": lambda model: lambda x: ms.recompute(nn.Tanh(), model(x)),
    "nested": lambda model: lambda x: ms.recompute(marked(model, use_reentrant=False), x * 2, use_reentrant=False),
}


def recomputing(name):
    def ask(model, x):
        runs = []
        model[1].register_forward_hook(lambda *_: runs.append(1))
        result = ms.value_and_grad(loss_of(RECOMPUTED[name](model)), 0, model.trainable_params())(x)
        assert len(runs) > 1 or name == "pending input"
        return result

    return ask


@pytest.mark.parametrize("name", RECOMPUTED)
def test_recomputation(name):
    check(recomputing(name))


@RANKS.test_each(["weights", "plain loss", "pending max"])
def test_backward_finishes_on_processes_whose_shards_are_empty(name):
    check(ASKS[name], rows=1)


@RANKS.test
def test_recomputation_stays_in_step_on_processes_whose_shards_are_empty():
    check(recomputing("function"), rows=1)


@RANKS.test
def test_backward_finishes_on_a_process_that_owns_none_of_the_indices():
    table = hp.distribute_tensor(ms.Parameter(ms.Tensor(floats(5, 2))), LAYOUT(("dp", "tp"), "None"))
    _, gradient = hp.value_and_grad(lambda: ops.gather(table, ms.Tensor([0, 0, 1]), 0).full_tensor(), table)()
    assert gradient.asnumpy()[:, 0].tolist() == [2, 1, 0, 0, 0]
    with hp.trace() as traced:
        assert "shard of rank" in repr(gradient)
    assert not traced.collectives
