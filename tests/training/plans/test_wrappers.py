"""Plans apply through the wrappers of PEFT, whichever comes first."""

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model

import hyper_parallel as hp
from tests.conformance.causal_lms import compare
from tests.hf.test_plans import one_layer, step, tiny

GRID = hp.Layout((2, 2), ("dp", "tp"))
BLOCK = "base_model.model.model.layers.0"


def lora(*targets, **options):
    return LoraConfig(**{"r": 2, "target_modules": list(targets), "init_lora_weights": False, **options})


def wrapped(model, config):
    torch.manual_seed(1)
    return get_peft_model(model, config)


def checked(build, config, order, shard=hp.shard_module, plan=None):
    """The plan is always made for the bare model."""
    model = build()
    plan = plan or hp.hf.plan(model, tp="tp")
    if order == "wrap first":
        model = shard(wrapped(model, config), GRID, plan=plan)
    else:
        model = wrapped(shard(model, GRID, plan=plan), config)
    found, talkers = step(model)
    compare(found, step(wrapped(build(), config))[0], 1e-4)
    return model, talkers


def local_shape(model, name):
    return tuple(model.get_parameter(name).shards[0].shape)


@pytest.fixture(params=["wrap first", "shard first"])
def order(request):
    return request.param


def test_lora_is_split_as_its_layer_and_adds_no_collective(order):
    config = lora("embed_tokens", "q_proj", "o_proj", "down_proj", modules_to_save=["lm_head"])
    model, talkers = checked(one_layer, config, order)
    assert len(talkers) == 4
    assert local_shape(model, f"{BLOCK}.self_attn.q_proj.lora_A.default.weight") == (2, 48)
    assert local_shape(model, f"{BLOCK}.self_attn.q_proj.lora_B.default.weight") == (32, 2)
    assert local_shape(model, f"{BLOCK}.self_attn.o_proj.lora_A.default.weight") == (2, 32)
    assert local_shape(model, "base_model.model.model.embed_tokens.lora_embedding_A.default") == (2, 34)
    assert local_shape(model, "base_model.model.lm_head.modules_to_save.default.weight") == (34, 48)
    assert hp.hf.plan(model, tp="tp") == hp.hf.plan(one_layer(), tp="tp")


def test_fused_columns_under_fully_shard(order):
    config = lora("c_attn", fan_in_fan_out=True, lora_bias=True)
    model, _ = checked(lambda: tiny("gpt2", n_layer=1), config, order, hp.fully_shard)
    bias = model.get_parameter("base_model.model.transformer.h.0.attn.c_attn.lora_B.default.bias")
    assert bias.layout.without(GRID.mesh.axes_named("dp")) == GRID(hp.Blocked("tp", groups=3)).with_shape((144,))


def test_a_plan_written_by_hand_names_tensors_and_outputs_as_before(order):
    plan = {"model.layers.0.mlp.up_proj.weight": ("tp", None), "*.up_proj:output": (None, "tp", None)}
    model, _ = checked(one_layer, lora("up_proj", use_dora=True), order, plan=plan)
    assert local_shape(model, f"{BLOCK}.mlp.up_proj.lora_magnitude_vector.default.weight") == (11,)
    result = model.get_submodule(f"{BLOCK}.mlp.up_proj")(torch.ones(1, 4, 48))
    assert result.layout == GRID(None, "tp", None).with_shape((1, 4, 21))


@pytest.mark.filterwarnings("ignore::hyper_parallel.FallbackWarning")  # for the singular values
@pytest.mark.parametrize(
    "config",
    [
        lora("q_proj", init_lora_weights="pissa"),
        IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
        lora("v_proj", modules_to_save=["norm"]),
    ],
    ids=["pissa", "ia3", "norms"],
)
def test_other_methods_on_a_sharded_model(config):
    checked(one_layer, config, "shard first")


def test_a_saved_adapter_opens_on_a_sharded_model(tmp_path):
    plain, model = wrapped(one_layer(), lora("q_proj")), one_layer()
    plain.save_pretrained(tmp_path)
    hp.shard_module(model, GRID, hp.hf.plan(model, tp="tp"))
    model = PeftModel.from_pretrained(model, tmp_path, is_trainable=True, low_cpu_mem_usage=True)
    compare(step(model)[0], step(plain)[0], 1e-4)
    assert local_shape(model, f"{BLOCK}.self_attn.q_proj.lora_B.default.weight") == (32, 2)
