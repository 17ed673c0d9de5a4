"""Unmodified `transformers` models, sharded by a plan alone. A fallback would be an error, as in all tests."""

import copy
import random

import pytest
import torch
from torch.testing import assert_close

import hyper_parallel as hp

L = hp.Layout((2, 2), ("dp", "tp"))
TOKENS = torch.randint(3, 37, (3, 7), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(7) >= torch.tensor([[0], [2], [0]])).long()  # the second prompt is padded on the left

PLANS = {
    "gpt2": {
        "*.wte.weight": ("tp", None),
        "*.c_attn.weight": (None, hp.Blocked("tp", groups=3, unit=4)),
        "*.c_attn.bias": (hp.Blocked("tp", groups=3, unit=4),),
        "*.attn.c_proj.weight": (hp.Blocked("tp", unit=4), None),
        "*.c_fc.weight": (None, "tp"),
        "*.c_fc.bias": ("tp",),
        "*.mlp.c_proj.weight": ("tp", None),
    },
    "llama": {
        "*.embed_tokens": hp.VocabParallel("tp"),
        "*.q_proj": hp.ColumnParallel("tp", unit=12),
        "*.[kv]_proj": hp.ColumnParallel("tp", unit=4),
        "*.o_proj": hp.RowParallel("tp", unit=12),
        "*.gate_proj": hp.ColumnParallel("tp"),
        "*.up_proj": hp.ColumnParallel("tp"),
        "*.down_proj": hp.RowParallel("tp"),
    },
}


def build(name, attention="sdpa"):
    """Three heads in GPT-2, and nine query and three key heads in Llama: none divide over two ranks."""
    import transformers

    shared = {"vocab_size": 37, "num_hidden_layers": 2, "initializer_range": 0.2}
    shared |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "tie_word_embeddings": True}
    if name == "gpt2":
        config = transformers.GPT2Config(n_embd=12, n_head=3, n_positions=16, **shared)
    else:
        heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
        config = transformers.LlamaConfig(hidden_size=36, intermediate_size=21, **heads, **shared)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def poor_plan(model, seed):
    rng = random.Random(seed)
    choices = {1: [("dp",), ("tp",), (("tp", "dp"),), (None,)]}
    choices[2] = [("dp", "tp"), ("tp", "dp"), (None, "tp"), ("dp", None), (None, ("dp", "tp")), (("tp", "dp"), None)]
    return {name: rng.choice(choices[parameter.ndim]) for name, parameter in model.named_parameters()}


def whole(x):
    return x.full_tensor() if isinstance(x, hp.DTensor) else x


def results(model, tokens):
    output = model(tokens, attention_mask=MASK, labels=tokens)
    output.loss.backward()
    text = model.generate(TOKENS, attention_mask=MASK, max_new_tokens=3, do_sample=False, use_cache=True)
    grads = {name: whole(parameter.grad) for name, parameter in model.named_parameters()}
    return {"logits": whole(output.logits), "loss": whole(output.loss), "text": whole(text), **grads}


def check(plain, plan, tokens):
    sharded = hp.shard_module(copy.deepcopy(plain), L, plan)
    assert_close(results(sharded, tokens), results(plain, TOKENS), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", PLANS)
def test_tensor_and_data_parallel(name, attention):
    check(build(name, attention), PLANS[name], hp.distribute_tensor(TOKENS, L("dp", None)))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", PLANS)
def test_any_plan_gives_the_right_answer(name, seed):
    model = build(name)
    check(model, poor_plan(model, seed), TOKENS)


@pytest.mark.parametrize("name", PLANS)
def test_a_good_plan_moves_only_the_sums_of_each_block(name):
    model = hp.shard_module(build(name), L, PLANS[name])
    with hp.trace() as traced:
        model(TOKENS)
    assert [record.kind for record in traced.collectives] == ["all_reduce"] * (1 + 2 * 2)


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(reentrant):
    plain = build("llama").train()
    sharded = hp.shard_module(copy.deepcopy(plain), L, PLANS["llama"])
    sharded.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in (plain, sharded):
        model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    assert_close([whole(each.grad) for each in sharded.parameters()], [each.grad for each in plain.parameters()])
