import copy
import pickle

import numpy as np
import pytest

import hyper_parallel as hp
from tests.support.frameworks import Tensors, floats, ms, nn

LAYOUT = hp.Layout((4,), ("tp",))("tp", "None")  # five rows leave the last rank with none
DATA = floats(5, 3)


def parameter(**settings):
    return hp.distribute_tensor(ms.Parameter(ms.Tensor(DATA), name="w", **settings), LAYOUT)


def layers():
    ms.set_seed(0)
    plain = nn.Dense(3, 5)
    return plain, hp.shard_module(copy.deepcopy(plain), LAYOUT.mesh, {"weight": ("tp", "None")})


def test_a_distributed_parameter_is_a_parameter_that_a_cell_accepts():
    layer, weight = nn.Dense(3, 5, has_bias=False), parameter(requires_grad=False)
    layer.weight = weight
    assert isinstance(weight, ms.Parameter) and isinstance(weight, hp.DTensor)
    assert (weight.name, weight.requires_grad, weight.shape, weight.value()) == ("w", False, (5, 3), weight)
    assert "name=w, float32[5@tp, 3]" in str(weight)
    assert not layer.trainable_params()
    weight.requires_grad = True
    assert layer.trainable_params()[0] is weight
    x = floats(2, 3)
    y, [gradient] = hp.value_and_grad(layer, layer.trainable_params())(ms.Tensor(x))
    np.testing.assert_allclose(y.asnumpy(), x @ DATA.T, rtol=1e-5)
    np.testing.assert_allclose(gradient.asnumpy(), np.tile(x.sum(0), (5, 1)), rtol=1e-5)


def test_parameter_of_a_dtensor_copies_it():
    x = Tensors("mindspore").distribute(DATA, LAYOUT)
    weight = ms.Parameter(x, name="v")
    weight.set_data(ms.Tensor(DATA * 2, ms.float64))
    assert (weight.name, weight.layout, weight.dtype) == ("v", x.layout, ms.float32)
    assert np.array_equal(weight.asnumpy(), 2 * x.asnumpy())


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda p: p.copy(), lambda p: pickle.loads(pickle.dumps(p))]
)
def test_copies_are_independent_parameters(duplicate):
    weight = parameter(requires_grad=False)
    other = duplicate(weight)
    weight.set_data(ms.Tensor(DATA * 0))
    assert (type(other), other.name, other.requires_grad, other.layout) == (type(weight), "w", False, weight.layout)
    assert np.array_equal(other.asnumpy(), DATA)


@pytest.mark.parametrize(("init", "value"), [("zeros", 0), ("ones", 1)])
def test_clone_initialises_in_the_same_layout(init, value):
    state = parameter().clone(init)
    assert state.layout == parameter().layout
    assert np.array_equal(state.asnumpy(), np.full((5, 3), value))


def test_set_data_checks_what_it_gets():
    with pytest.raises(TypeError, match="tensor or a number"):
        parameter().set_data(DATA)
    with pytest.raises(ValueError, match=r"shape \(\)"):
        parameter().set_data(1.0)


def test_mindspores_own_checkpoints_hold_whole_values(tmp_path):
    (plain, sharded), path = layers(), str(tmp_path / "model.ckpt")
    ms.save_checkpoint(sharded, path)
    sharded.weight.set_data(ms.Tensor(DATA))
    saved = ms.load_checkpoint(path)
    assert np.array_equal(saved["weight"].asnumpy(), plain.weight.asnumpy())
    ms.load_param_into_net(sharded, saved)
    assert np.array_equal(sharded.weight.asnumpy(), plain.weight.asnumpy())


@pytest.mark.filterwarnings("ignore::hyper_parallel.FallbackWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda params: nn.SGD(params, 0.1, momentum=0.9),
        lambda params: nn.Momentum(params, 0.1, 0.9),
        lambda params: nn.Adam(params, 0.1),
        lambda params: nn.AdamWeightDecay(params, 0.1, weight_decay=0.1),
    ],
)
def test_optimizers_take_the_steps_of_one_device(make):
    models, x = layers(), ms.Tensor(floats(2, 3))
    for model in models:
        optimizer = make(model.trainable_params())
        step = hp.value_and_grad(lambda model=model: (model(x) ** 2).sum(), optimizer.parameters)
        for _ in range(2):
            optimizer(step()[1])
    for plain, sharded in zip(*(model.trainable_params() for model in models)):
        np.testing.assert_allclose(sharded.asnumpy(), plain.asnumpy(), atol=1e-5)
