"""MindSpore's own training loops on sharded cells: its train-step cells, `Model`, `amp` and checkpoints."""

from hyper_parallel.frameworks.mindspore.loops import checkpoints, mixed_precision, model, train_step


def install() -> None:
    for module in (train_step, mixed_precision, checkpoints, model):
        module.install()
