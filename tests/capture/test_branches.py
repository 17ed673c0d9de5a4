"""Steps that read values, or whose sizes depend on them. A miss repeats no write, draw or collective."""

import pytest
import torch
from torch.nn import functional

import hyper_parallel as hp
from hyper_parallel.capture.compiled import Statistics
from tests.support.compiling import LAYOUT, compare, spread
from tests.support.processes import Ranks

MPI = Ranks(4, "mpiexec")


class Record:
    phase = last = None


@MPI.everywhere
def test_a_branch_after_writes_draws_and_collectives():
    def program(compile_):
        weight, total, record = spread(4, 3, layout=("tp", None)).requires_grad_(), spread(5, 3), Record()
        record.phase, record.last = "idle", total

        @compile_
        def step(x, signs):
            was, record.phase = record.phase, "busy"
            pending = functional.dropout(x, 0.5) @ weight
            view = pending.detach()[:, 1:]
            total.add_(pending.detach().exp().clamp(max=2))
            pending.tanh().sum().backward(retain_graph=True)
            if signs[0].item() > 0:
                view.mul_(2)
            y = pending.sin() if signs[1] > 0 else pending.cos()
            record.phase, record.last = was, y.detach()
            return y, view, was

        for signs in [(1, 1), (1, 1), (1, 1), (-1, 1), (1, -1), (-1, -1), (-1, 1), (1, -1), (-1, -1), (1, 1)]:
            record.last = total
            yield step(spread(5, 4), hp.distribute_tensor(torch.tensor(signs), LAYOUT("dp"))), vars(record)
            yield total, weight.grad

    assert compare(program) == Statistics(replayed=6, recorded=4)


@MPI.test
def test_ranks_may_record_and_replay_apart():
    def program(compile_):
        weight = spread(4, 3, layout=("tp", None))

        @compile_
        def step(x, own, note):
            y = (x @ weight + torch.ones(3)).exp()
            noted = note if own > 0 else None
            return y.sum(0).exp(), noted

        for n in range(24):
            rank = hp.current_rank()
            yield step(spread(5, 4), torch.tensor(1 if (n + rank) % 5 else -1), n // (rank + 4))

    assert compare(program).replayed >= 10


READS = {
    "mask": lambda x, k: x[x[:, 0] > 0].sum(0) / len(x[x[:, 0] > 0]),
    "nonzero": lambda x, k: torch.ones(len((x > 1).nonzero())),
    "plain mask": lambda x, k: x * len(k[k > 1]),
    "plain where": lambda x, k: x * len(torch.where(k > 1)[0]),
    "slice": lambda x, k: x[: k[0]] * len(torch.ones(4)[: k[0]]),
    "arange": lambda x, k: x * len(torch.arange(k[0] * 1.0)),
    "size": lambda x, k: x * torch.ones(k[0], 2).shape[0],
    "repeats": lambda x, k: x * len(k.repeat_interleave(k)),
    "unique": lambda x, k: x * len(k.unique()),
    "tolist": lambda x, k: x * sum(k.tolist()),
    "an op's own read": lambda x, k: torch.full_like(x, k[0]),
}


@pytest.mark.filterwarnings("ignore::hyper_parallel.FallbackWarning")
@pytest.mark.parametrize("read", READS)
def test_sizes_and_values_are_guarded(read):
    def program(compile_):
        step, xs = compile_(READS[read]), [spread(6, 4) for _ in range(3)]
        for n in (1, 1, 2, 3, 2, 1):
            yield step(xs[n - 1], torch.tensor([n, 2]))

    assert compare(program).replayed >= 3


def test_a_value_that_is_always_new_warns_with_its_line():
    def program(compile_):
        step = compile_(lambda x: x.sum().item())
        yield from (step(spread(3, 4)) for _ in range(22))

    assert compare(program, warns=r"the value or size at .*test_branches.py:\d+ keeps changing").eager == 4


def test_a_value_is_not_guarded_after_a_change_that_resumed_code_would_see():
    def program(compile_):
        @compile_
        def step(x):
            rows = len(x)
            x.unsqueeze_(0)
            return x * rows if x.sum() > 0 else x - rows

        yield from (step(torch.full((3,), sign)) for sign in (1.0, -1.0) * 3)

    assert compare(program, warns="reads a value after").replayed == 0


def test_a_miss_that_cannot_be_resumed_names_its_line():
    @hp.compile
    def step(x):
        x.unsqueeze_(0)
        return x.nonzero()

    step(torch.ones(3))
    with pytest.raises(hp.DataDependentError, match=r"test_branches.py:\d+ differs"):
        step(torch.zeros(3))
