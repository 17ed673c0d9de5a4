import operator

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.ops import contractions
from tests.support.borrowed import against_torch
from tests.support.frameworks import F, Tensors, floats, integers, mint, ops, to_numpy, torch
from tests.support.samples import Sample, verified


def product(op, *shapes, note="", limit=10, **calls):
    return Sample(op, *(floats(*shape, seed=i) for i, shape in enumerate(shapes)), note=note, limit=limit, **calls)


SAMPLES = [
    product("matmul", (5, 3), (3, 4), every=operator.matmul, limit=20),
    product("matmul", (2, 1, 3, 3), (3, 3, 2), note="batches", every=operator.matmul),
    product(
        "matmul",
        (3,),
        (2, 3, 4),
        note="row",
        numpy=np.matmul,
        torch=lambda a, b: b.__rmatmul__(a),
        every=operator.matmul,
    ),
    product(
        "matmul",
        (2, 4, 3),
        (3,),
        note="column",
        numpy=np.matmul,
        torch=lambda a, b: a.matmul(other=b),
        every=operator.matmul,
    ),
    Sample("matmul", integers(3, 5) > 2, integers(5, 2) > 2, note="bool", limit=8, numpy=np.matmul),
    product("matmul", (3, 5), (4, 3), note="transposed", mindspore=lambda a, b: ops.MatMul(True, True)(a, b)),
    product("matmul", (2, 5, 3), (2, 4, 3), note="batched", mindspore=lambda *x: ops.BatchMatMul(False, True)(*x)),
    product("mm", (5, 3), (3, 4), torch=lambda a, b: torch.mm(a, mat2=b), mindspore=lambda a, b: a.mm(b)),
    product("mm", (5, 3), (3, 4), note="dot", limit=4, mindspore=lambda a, b: a.dot(b)),
    product("bmm", (3, 2, 5), (3, 5, 4), torch=lambda a, b: a.bmm(b), mindspore=lambda a, b: mint.bmm(a, b)),
    product("mv", (5, 3), (3,), torch=lambda a, b: torch.mv(a, b)),
    product("dot", (5,), (5,), numpy=np.vdot, torch=lambda a, b: torch.dot(a, b)),
    product("outer", (5,), (3,), numpy=np.outer, torch=lambda a, b: torch.outer(a, b)),
    product("addmm", (4,), (5, 3), (3, 4), torch=lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=-2), limit=20),
    product("addmm", (5, 4), (5, 3), (3, 4), note="in place", torch=lambda c, a, b: c.clone().addmm_(a, mat2=b)),
    product("addmm", (5, 4), (5, 3), (3, 4), note="method", mindspore=lambda c, a, b: c.addmm(a, b, beta=2)),
    product("addmv", (1,), (5, 3), (3,), torch=lambda c, a, b: torch.addmv(c, a, b, beta=3)),
    product("addr", (5, 1), (5,), (3,), torch=lambda c, a, b: torch.addr(c, a, b, alpha=0.5)),
    product("addbmm", (2, 4), (3, 2, 5), (3, 5, 4), torch=lambda c, a, b: torch.addbmm(c, a, b, beta=2)),
    product("baddbmm", (3, 1, 4), (3, 2, 5), (3, 5, 4), torch=lambda c, a, b: torch.baddbmm(c, a, b, beta=0)),
    product(
        "linear",
        (2, 3, 5),
        (4, 5),
        (4,),
        torch=lambda x, w, b: F.linear(x, w, b),
        mindspore=lambda *args: ops.dense(*args),
        limit=20,
    ),
    product("linear", (3, 5), (5,), note="vector", torch=lambda x, w: F.linear(x, w)),
    product(
        "tensordot",
        (3, 2, 5),
        (5, 4, 3),
        numpy=lambda a, b: np.tensordot(a, b, ([0, 2], [-1, 0])),
        torch=lambda a, b: torch.tensordot(a, b, ([0, 2], [-1, 0])),
    ),
    product("tensordot", (3, 5), (2, 5, 4), note="dot", numpy=np.dot),
    product("tensordot", (3, 5), (5, 4), note="count", numpy=lambda a, b: np.tensordot(a, b, 1)),
    product("tensordot", (3, 5), (4, 5), note="inner", numpy=np.inner, torch=lambda a, b: torch.inner(a, b)),
    product("tensordot", (3, 5), (), note="scalar", numpy=np.inner, torch=lambda a, b: torch.inner(a, b), limit=3),
    Sample(
        "addmm",
        floats(3, 4),
        floats(3, 5),
        floats(5, 4),
        note="in place",
        limit=3,
        mindspore=against_torch(lambda x, a, b: (x * 1).addmm_(a, b, beta=2, alpha=-1)),
    ),
    Sample("matmul", floats(3, 4), floats(2, 4, 5), note="dot", limit=3, mindspore=lambda a, b: a.dot(b)),
]
test_matches_one_device = verified(SAMPLES)


def test_an_empty_rank_stays_in_the_graph_of_a_product_in_place():
    rows, samples = (
        hp.Layout((4,), ("x",))("x", None),
        map(Tensors("torch"), (floats(5, 4), floats(5, 3), floats(3, 4))),
    )
    assert hp.verify(lambda c, a, b: c.clone().addmm_(a, b), *samples, layouts=[rows, rows, None]).cases == 1


GRID = hp.Layout((2, 2), ("dp", "tp"))


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        (GRID("dp", None), GRID(None, None), GRID("dp", None)),
        (GRID(None, None), GRID(None, "tp"), GRID(None, "tp")),
        (GRID(None, "tp"), GRID("tp", None), GRID(None, None).with_partial("tp")),
        (GRID(None, None), GRID("tp", None), GRID(None, None).with_partial("tp")),
        (GRID("dp", None), GRID(None, "tp"), GRID("dp", "tp")),
        (GRID("dp", "tp"), GRID("tp", None), GRID("dp", None).with_partial("tp")),
    ],
)
def test_parallel_forms_move_nothing(fw, left, right, result):
    a, b = floats(5, 3), floats(3, 7)
    x, y = fw.distribute(a, left), fw.distribute(b, right)
    with hp.strict():
        z = x @ y
    assert z.layout == result.with_shape((5, 7))
    np.testing.assert_allclose(to_numpy(z), a @ b, atol=1e-5)


def test_a_clash_moves_the_small_operand():
    make = Tensors("numpy")
    x, weight = make.distribute(floats(2, 64), GRID("tp", None)), make.distribute(floats(64, 64), GRID(None, "tp"))
    with hp.trace() as traced:
        result = x @ weight
    assert result.layout.alias_tensor_map == ("None", "tp")
    assert traced.bytes == 4 * 64 * 4


def test_an_infinite_scale_is_applied_to_the_whole_sum():
    make = Tensors("torch")
    bias, a, b = make([0.0]), [[3.0, -1.0]], make([[1.0], [1.0]])
    result = torch.addmm(bias, make.distribute(a, GRID(None, "tp")), b, alpha=np.inf)
    assert not result.layout.is_partial()
    np.testing.assert_array_equal(to_numpy(result), to_numpy(torch.addmm(bias, make(a), b, alpha=np.inf)))


@pytest.mark.parametrize(
    ("framework", "call", "error"),
    [
        ("numpy", lambda x: x @ x, ValueError),
        ("numpy", lambda x: x @ 2.0, ValueError),
        ("numpy", lambda x: np.tensordot(x, x, ([0, 1], [0])), ValueError),
        ("torch", lambda x: x @ x, RuntimeError),
        ("torch", lambda x: torch.tensordot(x, x, -1), RuntimeError),
        ("torch", lambda x: torch.addmm(torch.ones(4, 2), torch.ones(1, 4), x), RuntimeError),
        ("torch", lambda x: F.linear(x, x, torch.ones(3)), RuntimeError),
    ],
)
def test_bad_shapes_raise_as_on_one_device(framework, call, error):
    with pytest.raises(error) as raised:
        call(Tensors(framework).distribute(floats(4, 2), GRID("dp", "tp")))
    assert not isinstance(raised.value, hp.LayoutError)


def test_an_op_called_directly_names_the_bad_shapes():
    x = Tensors("numpy").distribute(floats(4, 2), GRID("dp", None))
    with pytest.raises(hp.LayoutError, match=r"matmul cannot match size 2 with 4"):
        contractions.matmul(x, x)


@pytest.mark.parametrize(("first", "second"), [((2, 1, 3), (3, 2)), ((2, 2, 3), (2, 2, 3, 2))])
def test_a_shard_whose_batch_has_one_entry_has_a_gradient(first, second):
    make, layout = Tensors("mindspore"), hp.Layout((2,), ("x",))("x", None, None)
    hp.verify(lambda a, b: a @ b, make(floats(*first)), make(floats(*second)), layouts=[layout, None])
