"""Plans for transformers on a device mesh, against the same step on one device."""

import torch
from peft import LoraConfig, get_peft_model

import hyper_parallel as hp
from tests.conformance.causal_lms import batch
from tests.device.support import assert_same
from tests.hf.test_plans import one_layer


def test_routed_experts_with_lora_added_to_the_sharded_model(device):
    def step(model):
        torch.manual_seed(1)
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False))
        tokens = batch()["input_ids"].to(device)
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        return loss, [parameter.grad for parameter in model.parameters() if parameter.requires_grad]

    model, mesh = one_layer("mixtral"), hp.init_device_mesh(device, (2,), mesh_dim_names=("x",))
    hp.shard_module(model, mesh, hp.hf.plan(model, tp="x", ep="x"))
    assert_same(step(model), step(one_layer("mixtral").to(device)))
