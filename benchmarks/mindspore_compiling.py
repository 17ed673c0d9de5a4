"""`hp.compile` in MindSpore: a step of 4 tensor-parallel MLP blocks of width 128, against one written by hand."""

import time
from collections.abc import Iterator

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from mindspore.common._grad_function import _Function

import hyper_parallel as hp
from benchmarks.harness import RANKS, Result, medians, race, world

BLOCKS, WIDTH, ROWS = 4, 128, 32


def summed(x: Tensor) -> Tensor:
    total = np.empty(x.shape, np.float32)
    world().Allreduce(x.asnumpy(), total)
    return Tensor.from_numpy(total)


class SumForward(_Function):
    forward = staticmethod(lambda ctx, x: summed(x))
    backward = staticmethod(lambda ctx, grad: grad)


class SumBackward(_Function):
    forward = staticmethod(lambda ctx, x: Tensor.from_numpy(x.asnumpy()))
    backward = staticmethod(lambda ctx, grad: summed(grad))


class Block(nn.Cell):
    """With `part`, it holds only those hidden units, and makes Megatron's two sums itself."""

    def __init__(self, seed: int, part: slice | None) -> None:
        super().__init__()
        up, down = np.random.default_rng(seed).standard_normal((2, 4 * WIDTH, WIDTH), np.float32) / WIDTH
        self.up, self.down = (Parameter(each[part or slice(None)].copy()) for each in (up, down))
        self.widen, self.is_by_hand = ops.MatMul(transpose_b=True), part is not None

    def construct(self, x: Tensor) -> Tensor:
        hidden = ops.silu(self.widen(SumBackward.apply(x) if self.is_by_hand else x, self.up)) @ self.down
        return ops.tanh(x + (SumForward.apply(hidden) if self.is_by_hand else hidden))


def blocks(part: slice | None = None) -> nn.Cell:
    return nn.SequentialCell([Block(seed, part) for seed in range(BLOCKS)])


def stepper(model: nn.Cell, x: Tensor, updates: bool):
    optimizer = nn.AdamWeightDecay(model.trainable_params())
    forward = ms.value_and_grad(lambda: model(x).square().mean(), None, optimizer.parameters)

    def step() -> Tensor:
        loss, gradients = forward()
        if updates:
            optimizer(gradients)
        return loss

    return step


def measure() -> Iterator[Result]:
    mesh = hp.init_device_mesh("cpu", (RANKS,), mesh_dim_names=("tp",))
    yield compared(mesh, "a replayed MindSpore step, to hand-written code", updates=True)
    yield compared(mesh, "the same without the optimizer", updates=False)


def compared(mesh: hp.DeviceMesh, label: str, updates: bool) -> Result:
    x = Tensor(np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32))
    replicated, share = hp.distribute_tensor(x, mesh, [hp.Replicate()]), 4 * WIDTH // RANKS
    plan = {"*.up": ("tp", None), "*.down": ("tp", None)}
    eager, compiled = (stepper(hp.shard_module(blocks(), mesh, plan), replicated, updates) for _ in range(2))
    by_hand = stepper(blocks(slice(world().rank * share, (world().rank + 1) * share)), x, updates)
    steps = {"by hand": by_hand, "eager": eager, "replayed": hp.compile(compiled)}
    losses = {name: [float(step())] for name, step in list(steps.items())[:2]}
    start = time.perf_counter()
    losses["replayed"] = [float(steps["replayed"]())]
    recording = time.perf_counter() - start
    for name, step in steps.items():
        losses[name] += [float(step()) for _ in range(4)]
        np.testing.assert_allclose(losses[name], losses["by hand"], rtol=1e-4)
    timings = race(steps, 9, 4, warm_up=1)
    assert steps["replayed"].compile_statistics.replayed > 40
    detail = f"{medians(timings, 'ms')}; recording {1e3 * recording:.0f} ms"
    ratios = timings["replayed"] / timings["by hand"]
    return Result.of(label, ratios, 1.1, detail=detail)
