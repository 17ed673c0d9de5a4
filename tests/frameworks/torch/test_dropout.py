"""The fused dropout gives the bits of the separate kernels, whenever it comes. This file compiles one kernel, once."""

import shutil
import zlib
from collections import defaultdict
from unittest import mock

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import hyper_parallel as hp
from hyper_parallel.frameworks.torch import dropout, private
from hyper_parallel.transport.errors import LaunchError
from tests.support.sweeps import EXHAUSTIVE, sweep

GRID = hp.Layout((2, 3), ("dp", "tp"))
CASES = {
    "uneven": ((5, 7, 33), GRID("dp", "tp", None)),
    "empty": ((1, 2), GRID("dp", "tp")),
    "blocked": ((3, 36), GRID("dp", hp.Blocked("tp", groups=3))),
    "long": ((20011,), GRID(("tp", "dp"))),
    "tall": ((9001, 3), GRID(None, "tp")),
    "scalar": ((), GRID()),
    "pending": ((4, 9), GRID("dp", None).with_partial("tp")),
    "pending max": ((4, 9), GRID("dp", None).with_partial("tp", "max")),
}
HOST = torch.device("cpu")


@pytest.fixture(autouse=True)
def _nothing_compiled(monkeypatch):
    monkeypatch.delenv("HYPER_PARALLEL_COMPILE", raising=False)
    monkeypatch.delenv("HYPER_PARALLEL_TIMEOUT", raising=False)
    monkeypatch.setattr(dropout, "_kernels", {})
    monkeypatch.setattr(dropout, "_spent", defaultdict(float))


@pytest.fixture
def compiler(monkeypatch):
    """In Inductor's place, the formula as it is."""
    compiler = mock.Mock(side_effect=lambda function, _: function)
    monkeypatch.setattr(private, "compile_for_any_size", compiler)
    return compiler


def bits(case, p=0.3, dtype=torch.float32, inplace=False):
    """Of the result, and of its first and second derivative."""
    shape, layout = CASES[case]
    hp.manual_seed(5)
    x = hp.randn(shape, layout.with_pending(()), dtype=dtype).requires_grad_()
    y = functional.dropout(x.redistribute(layout) * 1, p, inplace=inplace)
    [first] = torch.autograd.grad((y * x).sum(), x, create_graph=True)
    [second] = torch.autograd.grad(first.sum(), x)
    return [each.full_tensor().detach().reshape(-1).view(torch.uint8).numpy().tobytes() for each in (y, first, second)]


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@pytest.mark.timeout(600)
@pytest.mark.parametrize("dtype", dropout._DTYPES[: None if EXHAUSTIVE else 1], ids=str)
def test_one_compiled_kernel_serves_all_shapes_offsets_and_probabilities(dtype, monkeypatch):
    calls = [(case, p, dtype) for case in CASES for p in (0.3, 1.0, 1e-20)]
    expected = [bits(*call) for call in calls]
    monkeypatch.setenv("HYPER_PARALLEL_COMPILE", "1")
    with mock.patch.object(private, "compile_for_any_size", wraps=private.compile_for_any_size) as compiler:
        assert [bits(*call) for call in calls] == expected
    assert compiler.call_count == 1 and dropout._kernels[HOST, dtype] is not None
    x = hp.ones((64, 64), hp.Layout((1,), ("x",))("x", None), dtype=dtype)
    with torch.profiler.profile() as profile:
        functional.dropout(x, 0.3)
    assert not {"aten::mul", "aten::mul_", "aten::where"} & {event.name for event in profile.events()}


@pytest.mark.parametrize(("case", "dtype", "inplace"), sweep(CASES, dropout._DTYPES, [False, True]))
def test_the_formula_gives_the_bits_of_the_separate_kernels(case, dtype, inplace, compiler, monkeypatch):
    expected = bits(case, 0.1, dtype, inplace)
    monkeypatch.setenv("HYPER_PARALLEL_COMPILE", "1")
    assert bits(case, 0.1, dtype, inplace) == expected


@pytest.mark.parametrize("choice", ["0", "1"])
def test_the_numbers_are_those_of_the_release(choice, compiler, monkeypatch):
    monkeypatch.setenv("HYPER_PARALLEL_COMPILE", choice)
    hp.manual_seed(5)
    y = functional.dropout(hp.ones((5, 7, 33), GRID("dp", "tp", None), framework="torch"), 0.3)
    assert zlib.crc32(y.full_tensor().numpy().tobytes()) == 3280266619
    assert compiler.call_count == int(choice)


@pytest.mark.parametrize(("timeout", "compiles"), [("1800", 1), ("60", 0)])
def test_it_compiles_once_that_pays_and_if_ranks_can_wait(timeout, compiles, compiler, monkeypatch):
    monkeypatch.setenv("HYPER_PARALLEL_TIMEOUT", timeout)
    monkeypatch.setattr(dropout, "PATIENCE", 0.003)
    x, counts = hp.ones((4, 6), GRID("dp", "tp"), framework="torch"), []
    for _ in range(4):
        functional.dropout(x, 0.3)
        counts.append(compiler.call_count)
    assert counts == [0, 0, compiles, compiles]


def test_a_recomputation_may_come_after_the_kernel(compiler, monkeypatch):
    hp.manual_seed(0)
    x = hp.ones((8, 6), GRID("dp", "tp"), framework="torch").requires_grad_()
    y = checkpoint(lambda x: functional.dropout(x, 0.5).square(), x, use_reentrant=False)
    monkeypatch.setenv("HYPER_PARALLEL_COMPILE", "1")
    y.sum().backward()
    assert compiler.call_count == 1 and torch.equal(x.grad.full_tensor(), 2 * y.full_tensor())


@pytest.mark.parametrize("outcome", [OSError("no compiler"), lambda *_: lambda x, *_: (x,)], ids=["missing", "wrong"])
def test_without_a_working_compiler_the_separate_kernels_run(outcome, compiler, monkeypatch):
    expected, compiler.side_effect = bits("uneven"), outcome
    monkeypatch.setenv("HYPER_PARALLEL_COMPILE", "1")
    with pytest.warns(RuntimeWarning, match="separate kernels, since compiling failed"):
        assert bits("uneven") == expected
    assert bits("uneven") == expected and compiler.call_count == 1


def test_a_bad_setting_names_the_good_ones(monkeypatch):
    monkeypatch.setenv("HYPER_PARALLEL_COMPILE", "maybe")
    with pytest.raises(LaunchError, match=r"'maybe'. Use 1"):
        bits("uneven")
