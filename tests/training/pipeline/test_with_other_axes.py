"""A model with attention and experts trains on data, stages, sequence and tensor axes at once, as on one device."""

import numpy as np
import pytest

import hyper_parallel as hp
from tests.support.frameworks import F, floats, integers, ms, nn, ops, to_numpy, torch
from tests.support.processes import Ranks
from tests.support.sweeps import EXHAUSTIVE
from tests.training.checkpoint.support import shared_folder

RANKS = Ranks(4, "mpiexec")
AXES = ("dp", "pp", "sp", "tp")
PAIRS = [("dp", "pp"), ("dp", "sp"), ("pp", "tp"), ("sp", "pp"), ("dp", "tp"), ("sp", "tp")]
WORDS, WIDTH, HEADS, INNER, EXPERTS = 11, 8, 2, 6, 3
ROWS, LENGTH = 5, 7
STEPS = 3 if EXHAUSTIVE else 1  # on each pair of axes
SHAPES = {
    **dict.fromkeys(("query", "key", "value", "out"), (WIDTH, WIDTH)),
    "router": (EXPERTS, WIDTH),
    "gate_up": (EXPERTS, 2 * INNER, WIDTH),
    "down": (EXPERTS, WIDTH, INNER),
}
TOKENS = integers(len(PAIRS) * STEPS * ROWS, LENGTH + 1, high=WORDS)


def values(*shape, seed):
    return floats(*shape, low=-0.6, high=0.6, seed=seed)


def heads(x):
    return x.reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2)


def plan_for(mesh):
    """Experts are split over the data axis."""
    ep, tp = (axis if axis in mesh.mesh_dim_names else None for axis in ("dp", "tp"))
    return {
        **{f"blocks.*.{name}": (tp, None) for name in ("query", "key", "value")},
        "blocks.*.out": (None, tp),
        "blocks.*.gate_up": (ep, tp and hp.Blocked(tp, groups=2), None),
        "blocks.*.down": (ep, None, tp),
    }


class InTorch:
    def __init__(self, place):
        class Block(torch.nn.Module):
            def __init__(self, number):
                super().__init__()
                for seed, (name, shape) in enumerate(SHAPES.items(), 10 * number):
                    setattr(self, name, torch.nn.Parameter(torch.tensor(values(*shape, seed=seed))))

            def forward(self, x):
                operands = [heads(F.linear(x, weight)) for weight in (self.query, self.key, self.value)]
                mixed = F.scaled_dot_product_attention(*operands, is_causal=True)
                x = x + F.linear(mixed.swapaxes(1, 2).flatten(2), self.out)
                weights, chosen = F.linear(x, self.router).softmax(-1).topk(2)
                return x + hp.experts(x, chosen, weights, self.gate_up, self.down, F.silu)

        model = torch.nn.ModuleDict()
        model.embed = torch.nn.Embedding.from_pretrained(torch.tensor(values(WORDS, WIDTH, seed=99)), freeze=False)
        model.blocks, model.head = torch.nn.Sequential(Block(0), Block(1)), torch.nn.Linear(WIDTH, WORDS, bias=False)
        model.head.weight = model.embed.weight
        self.model = place(model)
        self.optimizer = torch.optim.AdamW(model.parameters(), 0.02, eps=1e-3)
        self.tensor = lambda ids: torch.tensor(ids).long()

    def loss(self, batch):
        logits = self.model.head(self.model.blocks(self.model.embed(batch[0])))
        return F.cross_entropy(logits.transpose(1, 2), batch[1], reduction="sum") / (ROWS * LENGTH)

    def step(self, batch, schedule):
        loss = hp.pipeline_step(self.loss, batch, 2, schedule) if schedule else self.loss(batch)
        if not schedule:
            loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


class InMindSpore:
    def __init__(self, place):
        mask = ms.Tensor(~np.tri(2048, dtype=bool))

        def attention(query, key, value):
            if isinstance(query, hp.DTensor):
                return ops.flash_attention_score(
                    query, key, value, HEADS, attn_mask=mask, input_layout="BNSD", sparse_mode=2
                )
            hidden = ms.Tensor(np.triu(np.full((LENGTH, LENGTH), -np.inf, np.float32), 1))  # a CPU has no such kernel
            return ops.softmax(query @ key.swapaxes(2, 3) + hidden) @ value

        class Block(nn.Cell):
            def __init__(self, number):
                super().__init__()
                for seed, (name, shape) in enumerate(SHAPES.items(), 10 * number):
                    setattr(self, name, ms.Parameter(ms.Tensor(values(*shape, seed=seed)), name))

            def construct(self, x):
                mixed = attention(*(heads(ops.dense(x, weight)) for weight in (self.query, self.key, self.value)))
                x = x + ops.dense(mixed.swapaxes(1, 2).reshape(x.shape), self.out)
                weights, chosen = ops.topk(ops.softmax(ops.dense(x, self.router)), 2)
                return x + hp.experts(x, chosen, weights, self.gate_up, self.down, ops.silu)

        class Model(nn.Cell):
            def __init__(self):
                super().__init__()
                self.embed = nn.Embedding(WORDS, WIDTH, embedding_table=ms.Tensor(values(WORDS, WIDTH, seed=99)))
                self.blocks, self.head = nn.SequentialCell(Block(0), Block(1)), nn.Dense(WIDTH, WORDS, has_bias=False)
                self.head.weight = self.embed.embedding_table

            def construct(self, batch):
                logits = self.head(self.blocks(self.embed(batch[0])))
                total = ops.cross_entropy(logits.reshape(-1, WORDS), batch[1].reshape(-1), reduction="sum")
                return total / (ROWS * LENGTH)

        self.model = place(Model())
        self.optimizer = nn.AdamWeightDecay(self.model.trainable_params(), 0.02, eps=1e-3)
        self.tensor = lambda ids: ms.Tensor(ids.astype(np.int32))

    def step(self, batch, schedule):
        parameters = self.optimizer.parameters
        if schedule:
            loss, gradients = hp.pipeline_step(self.model, batch, 2, schedule, params=parameters)
        else:
            loss, gradients = hp.value_and_grad(self.model, parameters)(batch)
        self.optimizer(ops.clip_by_global_norm(gradients, 0.1))
        return loss.item()


RUNS = {"torch": InTorch, "mindspore": InMindSpore}


class Training:
    """On a mesh with two ranks along each of `axes`, or on one device without any."""

    def __init__(self, framework, axes):
        self.axes = axes
        self.mesh = hp.init_device_mesh("cpu", (2,) * len(axes), mesh_dim_names=axes) if axes else None
        self.run = RUNS[framework](self._placed)
        self.state = {"model": self.run.model, "optimizer": self.run.optimizer}

    def _placed(self, model):
        if "pp" in self.axes:
            return hp.pipeline(model, self.mesh, "pp", "blocks.1", plan=plan_for(self.mesh))
        return hp.shard_module(model, self.mesh, plan_for(self.mesh)) if self.axes else model

    def loss(self, step):
        ids = TOKENS[step * ROWS : (step + 1) * ROWS]
        batch = [self.run.tensor(ids[:, :-1]), self.run.tensor(ids[:, 1:])]
        if self.axes:
            layout = hp.Layout.from_device_mesh(self.mesh)(*(a if a in self.axes else None for a in ("dp", "sp")))
            batch = [hp.distribute_tensor(x, layout) for x in batch]
        return self.run.step(batch, "pp" in self.axes and ("1f1b", "zero_bubble")[step % 3 > 0])

    def assert_matches(self, losses, framework):
        expected_losses, expected = one_device(framework, len(losses))
        np.testing.assert_allclose(losses, expected_losses, rtol=5e-5)
        for name, value in self.run.model.state_dict().items():
            np.testing.assert_allclose(to_numpy(value), expected[name], atol=5e-5, err_msg=name)


def one_device(framework, steps):
    training = Training(framework, ())
    losses = list(map(training.loss, range(steps)))
    return losses, {name: to_numpy(value) for name, value in training.run.model.state_dict().items()}


@pytest.mark.parametrize("framework", RUNS)
def test_all_four_axes(framework):
    training = Training(framework, AXES)
    training.assert_matches(list(map(training.loss, range(STEPS + 1))), framework)


@RANKS.test_each(list(RUNS))
def test_each_pair_of_axes_goes_on_from_the_checkpoint_of_another(framework):
    """From stages to none, to stages, and to other stages."""
    losses = []
    with shared_folder() as folder:
        for axes in PAIRS:
            training = Training(framework, axes)
            if losses:
                hp.load(training.state, folder)
            losses += map(training.loss, range(len(losses), len(losses) + STEPS))
            hp.save(training.state, folder)
    training.assert_matches(losses, framework)
