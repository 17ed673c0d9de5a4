"""`hp.compile`: a chain of small ops, and a transformers Llama of 2 layers of width 128 that is tensor-parallel."""

import copy
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM, StaticCache

import hyper_parallel as hp
from benchmarks.dispatch import MESHES, added, chain, contest, operands
from benchmarks.harness import ENGINES, Result, check_agreement, engine_of, medians, race

CONFIG = LlamaConfig(
    vocab_size=1024,
    hidden_size=128,
    intermediate_size=352,
    num_hidden_layers=2,
    num_attention_heads=4,
)
COLUMNS, ROWS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), ("o_proj", "down_proj")
BATCH, PROMPT, TOKENS = (2, 16), 8, 32


def styles(model: LlamaForCausalLM, column: Callable[[], Any], row: Callable[[], Any]) -> dict[str, Any]:
    """Only the blocks are split. The embedding and the head stay whole for every contestant."""
    kinds = dict.fromkeys(COLUMNS, column) | dict.fromkeys(ROWS, row)
    return {path: kinds[name]() for path, _ in model.named_modules() if (name := path.rpartition(".")[2]) in kinds}


def with_ours(model: LlamaForCausalLM) -> LlamaForCausalLM:
    plan = styles(model, lambda: hp.ColumnParallel("tp"), lambda: hp.RowParallel("tp"))
    return hp.shard_module(copy.deepcopy(model), MESHES[0], plan)


def with_dtensor(model: LlamaForCausalLM) -> LlamaForCausalLM:
    return parallelize_module(copy.deepcopy(model), MESHES[1], styles(model, ColwiseParallel, RowwiseParallel))


def stepper(model: LlamaForCausalLM) -> Callable[[], torch.Tensor]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    ids = torch.randint(CONFIG.vocab_size, BATCH, generator=torch.Generator().manual_seed(0))

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def next_token(model: LlamaForCausalLM, ids: torch.Tensor, cache: Any) -> torch.Tensor:
    return model(ids, past_key_values=cache).logits[0, -1].argmax()


@torch.no_grad()
def generate(step: Callable[..., torch.Tensor], new_cache: Callable[[], Any]) -> torch.Tensor:
    tokens, start, cache = list(range(PROMPT)), 0, new_cache()
    for _ in range(TOKENS):
        token, start = step(torch.tensor([tokens[start:]]), cache), len(tokens)
        tokens.append(token.item())
    return torch.tensor(tokens)


def recording_time(call: Callable[[], Any], name: str = "") -> str:
    with engine_of(name):
        start = time.perf_counter()
        call()
        return f"recording {(time.perf_counter() - start) * 1e3:.0f} ms"


def small_ops() -> Result:
    tensors = operands(8)
    calls, compiled = contest(chain, tensors), functools.partial(hp.compile(chain), *tensors["ours"])
    recording = recording_time(compiled)
    check_agreement({"ours": compiled}, chain(*tensors["whole"]))
    timings = race(calls | {"eager": calls["ours"], "ours": compiled}, 15, 50)
    detail = f"{medians(timings, 'µs')}; {recording}"
    return Result.of("time added to 40 replayed ops, to DTensor's", added(timings), 0.1, detail=detail)


def training(model: LlamaForCausalLM) -> Iterator[Result]:
    steps = {f"eager on {engine}": stepper(with_ours(model)) for engine in ENGINES}
    steps |= {f"replayed on {engine}": hp.compile(stepper(with_ours(model))) for engine in ENGINES}
    recordings = {name: recording_time(step, name) for name, step in steps.items()}
    reference = stepper(copy.deepcopy(model))
    reference()
    check_agreement(steps, reference())
    timings = race(steps, 9, 8)
    for engine in ENGINES:
        eager, replayed = f"eager on {engine}", f"replayed on {engine}"
        detail = f"{medians({name: timings[name] for name in (eager, replayed)}, 'ms')}; {recordings[replayed]}"
        ratios = timings[replayed] / timings[eager]
        yield Result.of(f"a replayed Llama step on {engine}, to an eager one", ratios, 0.6, detail=detail)


def decoding(model: LlamaForCausalLM) -> Iterator[Result]:
    """DTensor gets the cache with which it is faster."""
    theirs, dynamic = functools.partial(next_token, with_dtensor(model)), functools.partial(DynamicCache, config=CONFIG)
    static = functools.partial(StaticCache, CONFIG, PROMPT + TOKENS)
    calls = {
        "DTensor": functools.partial(generate, theirs, dynamic),
        "static DTensor": functools.partial(generate, theirs, static),
    }
    for engine in ENGINES:
        ours = hp.compile(functools.partial(next_token, with_ours(model)))
        calls[engine] = functools.partial(generate, ours, static)
    recordings = {engine: recording_time(calls[engine], engine) for engine in ENGINES}
    check_agreement(calls, generate(functools.partial(next_token, model), dynamic), 0)
    timings = race(calls, 7, 1, warm_up=0)
    best = min(timings["DTensor"], timings["static DTensor"], key=np.median)
    for engine in ENGINES:
        rates = f"DTensor {TOKENS / np.median(best):.0f}, {engine} {TOKENS / np.median(timings[engine]):.0f} tokens/s"
        measure = f"replayed Llama tokens a second on {engine}, to DTensor's"
        detail = f"{rates}; the first {TOKENS} tokens with {recordings[engine]}"
        yield Result.of(measure, best / timings[engine], 3, at_least=True, detail=detail)


def measure() -> Iterator[Result]:
    yield small_ops()
    torch.manual_seed(0)
    model = LlamaForCausalLM(CONFIG)
    yield from training(model)
    yield from decoding(model.eval())
