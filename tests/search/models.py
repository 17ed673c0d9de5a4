"""Small models whose names say nothing, each with a step, and a way to train one with or without a plan."""

import numpy as np

import hyper_parallel as hp
from tests.support.frameworks import F, floats, integers, ms, nn, ops, to_numpy, torch

# So slow at computing that even these models are worth splitting.
SLOW = hp.Machine(1e9, 1e-8, flops=1e8, memory_bandwidth=1e9, kernel_overhead=0, op_overhead=0)
WORDS, WIDTH, HEADS = 37, 24, 3


def transformer(layers=2, batch=4):
    """Fused projections, three heads, tied weights, and a vocabulary that nothing divides."""

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.p, self.q = torch.nn.LayerNorm(WIDTH), torch.nn.Linear(WIDTH, 3 * WIDTH)
            self.r, self.s = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, 4 * WIDTH)
            self.t = torch.nn.Linear(4 * WIDTH, WIDTH)

        def forward(self, x):
            q, k, v = self.q(self.p(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            x = x + self.r(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
            return x + self.t(F.relu(self.s(x), inplace=True))

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a = torch.nn.Embedding(WORDS, WIDTH)
            self.b = torch.nn.ModuleList(Block() for _ in range(layers))
            self.c = torch.nn.Linear(WIDTH, WORDS, bias=False)
            self.c.weight = self.a.weight

        def forward(self, tokens):
            x = self.a(tokens) * 0.2
            for block in self.b:
                x = block(x)
            return self.c(x)

    def step(model):
        tokens = torch.from_numpy(integers(batch, 7, high=WORDS))
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    torch.manual_seed(0)
    return Model(), step


def mlp(batch=6, inner=40):
    torch.manual_seed(0)
    layers = torch.nn.Linear(10, inner, bias=False), torch.nn.Tanh(), torch.nn.Linear(inner, 10, bias=False)
    return torch.nn.Sequential(*layers), lambda model: model(torch.from_numpy(floats(batch, 10))).square().mean()


def cells(layers=2):
    class Block(nn.Cell):
        def __init__(self):
            super().__init__()
            self.p, self.q = nn.Dense(WIDTH, 4 * WIDTH), nn.Dense(4 * WIDTH, WIDTH)
            self.register_buffer("scale", ms.Tensor(floats(WIDTH)))

        def construct(self, x):
            return x + self.q(ops.tanh(self.p(x * self.scale)))

    model = nn.SequentialCell(nn.Embedding(WORDS, WIDTH), *(Block() for _ in range(layers)), nn.Dense(WIDTH, WORDS))
    for number, parameter in enumerate(model.trainable_params()):
        parameter.set_data(ms.Tensor(floats(*parameter.shape, seed=number) / 8))

    def step(model):
        tokens = ms.Tensor(integers(2, 10, high=WORDS, dtype=np.int32))
        return ops.cross_entropy(model(tokens[0]), tokens[1])

    return model, step


def losses(model, step, steps=3):
    """Those of some steps of gradient descent."""
    found = []
    if isinstance(model, torch.nn.Module):
        optimizer = torch.optim.SGD(model.parameters(), 0.005)
        for _ in range(steps):
            found.append(step(model))
            found[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
    else:
        optimizer = nn.SGD(model.trainable_params(), 0.005)
        for _ in range(steps):
            loss, gradients = hp.value_and_grad(lambda: step(model), optimizer.parameters)()
            optimizer(gradients)
            found.append(loss)
    return np.array([to_numpy(loss) for loss in found])


def mesh_of(axes):
    return hp.init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))


def check_training(make, found):
    model, step = make()
    expected = losses(*make())
    assert expected[-1] < expected[0]
    np.testing.assert_allclose(losses(found.apply(model, mesh_of(found.mesh)), step), expected, rtol=2e-5)
