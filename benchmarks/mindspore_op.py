"""A cached MindSpore op on a process's one shard, against the same op on a plain tensor. It runs on one rank."""

from collections.abc import Callable, Iterator
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops

import hyper_parallel as hp
from benchmarks.harness import Result, geometric_mean, medians, race

OPS: dict[str, Callable[..., Any]] = {
    "pointwise": lambda x, w: x + x,
    "scalar": lambda x, w: x * 2.0,
    "matmul": lambda x, w: x @ w,
    "reshape": lambda x, w: x.reshape(-1, 2, 4),
    "sum": lambda x, w: x.sum(1),
    "softmax": lambda x, w: ops.softmax(x, 1),
}


def measure() -> Iterator[Result]:
    ms.runtime.launch_blocking()
    layout = hp.Layout((1,), ("tp",))
    rng = np.random.default_rng(0)
    x, w = (ms.Tensor(rng.standard_normal(shape, np.float32)) for shape in ((8, 8), (8, 8)))
    dx, dw = hp.distribute_tensor(x, layout("tp", None)), hp.distribute_tensor(w, layout(None, None))
    shard, timings = dx.to_local(), {}
    for name, op in OPS.items():
        np.testing.assert_allclose(op(dx, dw).full_tensor().asnumpy(), op(x, w).asnumpy(), rtol=1e-5, atol=1e-5)
        timings[name] = race({"plain": lambda op=op: op(shard, w), "ours": lambda op=op: op(dx, dw)}, 15, 300)
    ratios = {name: each["ours"] / each["plain"] for name, each in timings.items()}
    view = ratios.pop("reshape")  # launches no kernel, and so is in a class of its own
    yield Result.of("a cached MindSpore op, to the plain op", geometric_mean([*ratios.values()]), 1.35)
    yield from (Result.of(name, ratio, detail=medians(timings[name], "µs")) for name, ratio in ratios.items())
    yield Result.of("the same for a reshape, which has no kernel", view, 1.35, detail=medians(timings["reshape"], "µs"))
