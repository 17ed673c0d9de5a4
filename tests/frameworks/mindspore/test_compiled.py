import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hyper_parallel as hp
from tests.support.frameworks import Tensors, floats, ms, nn
from tests.support.processes import environment

LAYOUT = hp.Layout((2,), ("tp",))
DATA = floats(3, 3)
needs_bytecode_mode = pytest.mark.skipif(sys.version_info >= (3, 12), reason="MindSpore has no such mode here")


def distributed():
    return Tensors("mindspore").distribute(DATA, LAYOUT("tp", "None"))


def plus(a, b):
    return a + b


def adding(constant):
    def function(a):
        return a + constant

    return function


def test_a_jit_function_runs_uncompiled_on_dtensors_and_compiled_on_plain_ones():
    compiled, x = ms.jit(plus), distributed()
    assert compiled(x, x).layout == x.layout
    assert np.array_equal(compiled(ms.Tensor(DATA), b=x).asnumpy(), 2 * DATA)
    assert np.array_equal(compiled(ms.Tensor(DATA), ms.Tensor(DATA)).asnumpy(), 2 * DATA)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: ms.Parameter(x, name="w")])
def test_a_dtensor_in_a_closure_is_noticed_on_every_call(wrap):
    compiled = ms.jit(adding(wrap(distributed())))
    for _ in range(2):
        assert np.array_equal(compiled(ms.Tensor(DATA)).asnumpy(), 2 * DATA)


def test_a_cell_that_was_compiled_before_it_was_sharded():
    layer, x = nn.Dense(3, 3), ms.Tensor(DATA)
    compiled = ms.jit(layer)
    wanted = compiled(x).asnumpy()
    hp.shard_module(layer, LAYOUT, {"weight": ("tp", "None")})
    assert isinstance(compiled(x), hp.DTensor)
    np.testing.assert_allclose(compiled(x).asnumpy(), wanted, rtol=1e-5)


def capture(mode):
    x, plain = distributed(), ms.Tensor(DATA)
    closed = ms.jit(adding(x), capture_mode=mode)
    for call in (lambda: ms.jit(plus, capture_mode=mode)(x, x), lambda: closed(plain), lambda: closed(plain)):
        with pytest.raises(hp.LayoutError, match=f"cannot enter .*{mode}"):
            call()
    assert np.array_equal(ms.jit(adding(plain), capture_mode=mode)(plain).asnumpy(), 2 * DATA)
    assert np.array_equal((x + x).asnumpy(), 2 * DATA)


def test_trace_mode_raises_and_goes_on_working():
    with ThreadPoolExecutor(1) as pool:  # tracing needs the source of every frame, which `python -m` lacks
        pool.submit(capture, "trace").result()


@needs_bytecode_mode
def test_bytecode_mode_raises_and_goes_on_working():
    """In a process of its own, since that mode captures nothing once `torch.compile` has run."""
    code = "from tests.frameworks.mindspore.test_compiled import capture; capture('bytecode')"
    subprocess.run([sys.executable, "-c", code], env=environment(), check=True)


@needs_bytecode_mode
def test_bytecode_mode_never_reuses_a_plain_graph_for_a_dtensor_in_a_closure():
    plain, answers = ms.Tensor(DATA), []
    for factor, constant in enumerate((plain, distributed() * 2, distributed() * 3), start=2):
        with contextlib.suppress(hp.LayoutError):
            answers.append((factor, ms.jit(adding(constant), capture_mode="bytecode")(plain).asnumpy()))
    assert len(answers) > 1
    for factor, answer in answers:
        np.testing.assert_allclose(answer, factor * DATA, rtol=1e-6)


@pytest.mark.parametrize("transform", ["vmap", "jacrev"])
def test_graph_transforms_raise(transform):
    with pytest.raises(hp.LayoutError, match="cannot enter a graph transform"):
        getattr(ms, transform)(ms.ops.tanh)(distributed())


def test_graph_mode_raises():
    class Adder(nn.Cell):
        def __init__(self, constant):
            super().__init__()
            self.constant = constant

        def construct(self, a):
            return a + self.constant

    x, plain, sharded = distributed(), ms.Tensor(DATA), hp.shard_module(nn.Dense(3, 3), LAYOUT, {})
    ms.set_context(mode=ms.GRAPH_MODE)
    try:
        for cell, argument in ((nn.ReLU(), x), (sharded, plain), (Adder(x), plain)):
            with pytest.raises(hp.LayoutError, match="cannot enter graph mode"):
                cell(argument)
        assert np.array_equal(Adder(plain)(plain).asnumpy(), 2 * DATA)
    finally:
        ms.set_context(mode=ms.PYNATIVE_MODE)
