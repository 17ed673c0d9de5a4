"""Attention over a split sequence on the device, whose flash kernel takes the half types."""

import copy

import pytest
import torch
from torch.nn import functional

import hyper_parallel as hp
from tests.device.support import assert_same

pytestmark = pytest.mark.unmeasured


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 1e-1)], ids=str)
@pytest.mark.parametrize(("queries", "is_causal"), [(("dp", "tp"), True), (("dp", "tp"), False), (None, False)])
def test_matches_one_device(queries, is_causal, dtype, tolerance, layout, device):
    shapes = (2, 2, 37 if queries else 1, 16), (2, 1, 37, 16), (2, 1, 37, 16)
    plain = [torch.randn(shape, dtype=dtype).to(device).requires_grad_() for shape in shapes]
    layouts = [layout(None, None, axes, None) for axes in (queries, ("dp", "tp"), ("dp", "tp"))]
    outcomes = []
    for tensors in (list(map(hp.distribute_tensor, plain, layouts)), plain):
        result = functional.scaled_dot_product_attention(*tensors, is_causal=is_causal, enable_gqa=True)
        outcomes.append([result, *torch.autograd.grad(result.sum(), tensors)])
    assert_same(*outcomes, tolerance)


@pytest.mark.parametrize("name", ["attention_mask", "position_ids"])
def test_transformers_with_padding_or_documents(name, layout, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "sliding_window": 4}
    config = transformers.MistralConfig(**sizes, num_attention_heads=2, num_key_value_heads=1)
    plain, steps = transformers.MistralForCausalLM(config).to(device), torch.arange(9)
    model = hp.shard_module(copy.deepcopy(plain), layout, hp.hf.plan(plain, sp="tp"))
    rows = [steps >= 0, steps < 7] if name == "attention_mask" else [steps % 5, steps % 3]
    inputs = {"input_ids": steps.repeat(2, 1).to(device), name: torch.stack(rows).to(device)}
    assert_same(*([each(**inputs, use_cache=False).logits] for each in (model, plain)), 1e-4)
