"""The device path against mocks that keep the rules found in the source of ProcessGroupNCCL and ProcessGroupHCCL."""

import atexit
import threading
import types
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from hyper_parallel.base import framework_named
from hyper_parallel.launch.settings import job_settings
from hyper_parallel.transport.base import Collective, Post
from hyper_parallel.transport.torch_distributed import TorchTransport

RANK, SIZE = 1, 64


class Work:
    """Runs on a stream of its own, which the allocator does not know of. Until `wait`, the output holds garbage."""

    def __init__(self, compute, output, *inputs):
        self._compute, self._buffers = compute, [weakref.ref(each) for each in (output, *inputs)]
        if inputs:
            output.fill_(101)

    def wait(self):
        output, *inputs = buffers = [each() for each in self._buffers]
        assert all(each is not None for each in buffers), "a buffer was freed while the engine used it"
        output.copy_(self._compute(*inputs or [output]))


class Backend:
    """Every other member is taken to send what this rank sends."""

    made = None

    def __init__(self, store, rank, size, options):
        self._size, self.options, self.is_shut_down = size, options, False
        ranks = options.global_ranks_in_group or range(SIZE)  # without ranks, it is the world's
        assert (len(ranks), ranks[rank]) == (size, RANK)
        assert options._timeout > timedelta(seconds=job_settings().timeout)
        assert len(self.name()) < 128 and self.name() not in [each.name() for each in self.made]
        self.made.append(self)

    def size(self):
        return self._size

    def allreduce(self, tensors, reduction):
        return Work(lambda x: x * self._size, *tensors)

    def _allgather_base(self, output, x):
        return Work(lambda x: x.repeat(self._size), output, x)

    def _reduce_scatter_base(self, output, x, options):
        return Work(lambda x: x[: len(x) // self._size] * self._size, output, x)

    def shutdown(self):
        self.made.append(self.made.pop(self.made.index(self)))  # so that the list shows their order
        self.is_shut_down = True


class Nccl(Backend):
    class Options:
        __slots__ = ("_timeout", "global_ranks_in_group", "group_name")

        def __init__(self):
            self._timeout, self.global_ranks_in_group, self.group_name = timedelta(0), [], ""

    def name(self):
        return self.options.group_name


class Hccl(Backend):
    class Options:
        __slots__ = ("_timeout", "global_ranks_in_group", "group_id")

        def __init__(self):
            self._timeout, self.global_ranks_in_group, self.group_id = timedelta(0), [], ""

    def name(self):
        return self.options.group_id


@pytest.fixture(params=[Nccl, Hccl])
def job(request, monkeypatch):
    """A rank of a job whose script has started the default group, on a device that the test drives."""
    kind, job = request.param, types.SimpleNamespace(at_exit=[], said=[], ended=threading.Event(), is_stuck=False)
    monkeypatch.setattr(Backend, "made", [])
    options = kind.Options()
    options._timeout = timedelta.max
    job.world, job.made = kind(None, RANK, SIZE, options), Backend.made
    group = types.SimpleNamespace(_get_backend=lambda device: job.world, get_group_store=dist.HashStore)
    answers = {"is_initialized": True, "get_rank": RANK, "get_world_size": SIZE}
    for name, answer in {**answers, "get_backend_config": f"cpu:{kind.__name__.lower()}"}.items():
        monkeypatch.setattr(dist, name, lambda answer=answer: answer)
    monkeypatch.setattr(dist, "group", types.SimpleNamespace(WORLD=group))
    monkeypatch.setattr(atexit, "register", job.at_exit.append)

    class Event:
        def record(self):
            self.query = lambda is_done=not job.is_stuck: is_done

    device = types.SimpleNamespace(Event=Event, is_current_stream_capturing=lambda: False)
    monkeypatch.setattr(torch, "get_device_module", lambda device_type: device)
    job.faults = types.SimpleNamespace(status=0, in_rank=True, say=job.said.append)
    job.transport = TorchTransport(job_settings()._replace(timeout=0.1, faults=job.faults))
    job.transport._devices["cpu"]._patience = timedelta.max
    job.transport.abort = lambda status: job.ended.set()
    return job


def start(job, group, kind="all_reduce", op="test"):
    collective = Collective(kind, ("tp",), 0, op, "", None if kind == "all_gather" else "sum")
    counts = [2] * len(group)
    strided = torch.ones(2 * (sum(counts) if kind == "reduce_scatter" else 2))[::2]  # so that the engine gets a copy
    return job.transport.start(collective, framework_named("torch"), [Post(RANK, group, strided, counts, counts)])


GROUPS = [(1, 3), (0, 1), tuple(range(1, 60)), tuple(range(SIZE))]


def test_each_group_has_a_name_and_ranks_of_its_own(job):
    for group in GROUPS:
        assert start(job, group).wait()[0].tolist() == [len(group)] * 2
    assert [each.options.global_ranks_in_group for each in job.made] == [[], *map(list, GROUPS[:-1])]


def test_buffers_live_until_the_wait(job):
    handles = [start(job, (0, 1), kind) for kind in ("all_reduce", "all_gather", "reduce_scatter")]
    assert [handle.wait()[0].tolist() for handle in handles] == [[2, 2], [1, 1, 1, 1], [2, 2]]


@pytest.mark.parametrize("status", [0, 1])
def test_our_groups_are_shut_down_in_one_order_unless_the_rank_fails(job, status):
    for group in GROUPS:
        start(job, group).wait()
    job.faults.status = status
    for handler in job.at_exit:
        handler()
    closed = [tuple(each.options.global_ranks_in_group) for each in job.made if each.is_shut_down]
    assert closed == ([] if status else sorted(GROUPS[:-1]))


def test_a_hang_on_the_device_names_the_first_op_that_is_stuck(job):
    start(job, (0, 1), op="earlier").wait()
    job.is_stuck = True
    for op in ("matmul", "later"):
        start(job, (0, 1), op=op).wait()  # the host goes on
    assert job.ended.wait(60)
    assert f"after 0.1 s in all_reduce over tp (the group of ranks 0, 1) for matmul at {__file__}" in job.said[0]
