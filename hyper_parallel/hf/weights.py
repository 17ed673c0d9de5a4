"""Lazy tensors for the weights in files, and for those that ranks hold."""

import functools
import math
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from hyper_parallel.base import outer_index
from hyper_parallel.frameworks.torch import FRAMEWORK
from hyper_parallel.hf.lazy import BLOCK_BYTES, Indices, Lazy, as_lazy, blocks, picked, within
from hyper_parallel.launch.world import current_transport
from hyper_parallel.plan.overlap import as_slice
from hyper_parallel.tensor import DTensor, Why, hosted
from hyper_parallel.tensor.communicate import communicate
from hyper_parallel.training.checkpoint.boxes import Box, box_of, global_indices
from hyper_parallel.training.checkpoint.tensor_file import TensorFile
from hyper_parallel.transport.base import Collective, Post

WRITER = 0
"""The rank to which a save sends the weights."""


def indices_of(box: Box) -> Indices:
    return [np.asarray(each, np.int64) for each in global_indices(box)]


def open_weights(paths: Iterable[str | Path]) -> dict[str, Lazy]:
    """The tensors in safetensors files, or in pickles, which `transformers` maps into memory."""
    weights: dict[str, Lazy] = {}
    for path in map(Path, paths):
        if path.suffix != ".safetensors":
            weights |= {name: as_lazy(tensor) for name, tensor in load_state_dict(path).items()}
            continue
        file = TensorFile(path)
        for name, (dtype, shape) in file.entries.items():
            claimed = getattr(torch, dtype.name, torch.uint8)  # reading a type that PyTorch lacks raises
            weights[name] = Lazy(functools.partial(_read_file, file, name), shape, claimed)
    return weights


def _read_file(file: TensorFile, name: str, indices: Indices, out: Tensor) -> None:
    """Each block is mapped anew, since the pages of a mapping count as this process's memory until it is closed."""
    entry = file.entries[name]
    for block in blocks(out.shape, entry.shape, BLOCK_BYTES // entry.dtype.itemsize):
        index = outer_index(tuple(map(as_slice, within(indices, block))), entry.shape)
        out[block].copy_(FRAMEWORK.from_numpy(file.mapped(name, entry)[index], None, entry.dtype))


def gathered_lazily(tensor: DTensor, writers_meshes: Collection[tuple[int, ...]], why: Why) -> Lazy:
    """Reading it sends the elements to `WRITER`, so all ranks must read alike.

    Where each slice of a mesh has a model of its own, the writer's is meant: the one on `writers_meshes`.
    """
    mesh, rank = tensor.layout.mesh, current_transport().rank
    group = tuple(dict.fromkeys((WRITER, *mesh.rank_list)))
    takes_part = mesh.rank_list in writers_meshes and rank in (None, *group)
    reader = functools.partial(_gather, tensor, group, why) if takes_part else lambda indices, out: None
    return Lazy(reader, tensor.shape, tensor.dtype, "meta")


def _gather(tensor: DTensor, group: tuple[int, ...], why: Why, indices: Indices, out: Tensor) -> None:
    """Each element comes from the first rank that has it."""
    layout, own_rank = tensor.layout, current_transport().rank
    senders: dict[Box, int] = {}
    for rank in filter(layout.mesh.rank_list.__contains__, group):
        senders.setdefault(box_of(layout, rank), rank)
    in_out, in_shard = {}, {}
    for box, rank in senders.items():
        shared = [np.intersect1d(*pair, True, True)[1:] for pair in zip(indices, indices_of(box))]
        if all(len(positions) for positions, _ in shared):
            in_out[rank], in_shard[rank] = [each[0] for each in shared], [each[1] for each in shared]
    counts = [math.prod(map(len, in_out[rank])) if rank in in_out else 0 for rank in group]
    shards, nothing = dict(zip(hosted(layout.mesh), tensor.shards)), [0] * len(group)

    def post(rank: int) -> Post:
        sent = picked(shards[rank].detach(), in_shard[rank]) if rank in in_shard else tensor.shards[0].new_empty(0)
        return Post(rank, group, sent.reshape(-1), [sent.numel(), *nothing[1:]], counts if rank == WRITER else nothing)

    posts = [post(rank) for rank in group if own_rank in (None, rank)]
    received = posts[0].buffer
    if moved := sum(counts[1:]):
        collective = Collective("gather", layout.mesh.mesh_dim_names, moved, why.op, why.reason)
        received = communicate(collective, FRAMEWORK, posts)[0]
    if out.is_meta:
        return
    for rank, part in zip(group, received.split(counts)):
        if rank in in_out:
            index = outer_index(tuple(map(as_slice, in_out[rank])), out.shape)
            out[index] = part.view(list(map(len, in_out[rank]))).to(out)
