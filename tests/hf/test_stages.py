"""Models of transformers on the stages of a pipeline, against one device."""

import contextlib
import copy
import io
from unittest import mock

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import hyper_parallel as hp
from hyper_parallel.frameworks.torch.pretrained_masks import LazyMask
from hyper_parallel.hf import weights
from hyper_parallel.launch.world import current_transport
from tests.hf.test_pretrained import assert_same_model, contents, mesh_of, whole
from tests.hf.test_trainer import assert_same, outcome, padded, rows, trainer
from tests.support.processes import Ranks
from tests.training.checkpoint.support import from_rank_0, shared_folder

RANKS = Ranks(2)
SIZES = {"vocab_size": 11, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2, "initializer_range": 0.3}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
MODELS = {"llama": {"tie_word_embeddings": True}, "mixtral": {"num_local_experts": 3}}


def one_device(kind="llama", **settings):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | HEADS | MODELS[kind] | settings))


def loaded(plain, folder, mesh, **options):
    if not current_transport().rank:
        plain.save_pretrained(folder / "stored")
    from_rank_0(None)
    return hp.hf.from_pretrained(folder / "stored", mesh, pp="pp", **options).train()


def assert_same_step(model, plain, place=lambda x: x):
    parts = [padded(rows(3, seed)) for seed in range(2)]
    placed = [{name: place(x) for name, x in part.items()} for part in parts]
    loss = hp.pipeline_step(lambda part: model(**part).loss, placed)
    expected = sum(plain(**part).loss for part in parts)
    expected.backward()
    torch.testing.assert_close(whole(loss), expected.detach())
    found, wanted = ({name: whole(x.grad) for name, x in each.named_parameters()} for each in (model, plain))
    torch.testing.assert_close(found, wanted, atol=2e-5, rtol=1e-4)


@RANKS.everywhere
def test_a_rank_reads_its_stage_and_the_saved_folder_is_that_of_one_device():
    plain, mesh = one_device(), mesh_of(pp=2)
    with shared_folder() as folder, mock.patch.object(weights, "_read_file", wraps=weights._read_file) as read:
        model = loaded(plain, folder, mesh)
        own = sum(shard.numel() for x in model.parameters() for shard in x.shards)
        assert sum(call.args[-1].numel() for call in read.call_args_list) == own
        assert own < plain.num_parameters() or current_transport().rank is None
        assert_same_model(model, plain)
        assert_same_step(model, plain)
        model.save_pretrained(folder / "saved")
        assert contents(folder / "saved") == contents(folder / "stored")


@RANKS.everywhere
def test_generate_moves_tokens_and_activations_but_no_layer():
    plain, prompts = one_device(vocab_size=40), padded(rows(2))
    model = hp.pipeline(copy.deepcopy(plain), mesh_of(pp=2))
    options = {"attention_mask": prompts["attention_mask"].flip(1), "max_new_tokens": 3, "num_beams": 2}
    with hp.trace() as trace:
        tokens = model.generate(prompts["input_ids"].flip(1), **options)
    assert tokens.tolist() == plain.generate(prompts["input_ids"].flip(1), **options).tolist()
    assert max(each.bytes for each in trace.collectives) <= 4 * prompts["input_ids"].shape[1] * 16 * 4 < 40 * 16 * 4


def test_stages_with_every_other_axis_and_no_mask(tmp_path, monkeypatch):
    monkeypatch.setattr(LazyMask, "_shard", lambda *_: pytest.fail("A mask was built."))
    plain, mesh = one_device("mixtral", output_router_logits=True), mesh_of(dp=2, pp=2, sp=2, tp=2)
    model = loaded(plain, tmp_path, mesh, tp="tp", ep="dp", sp="sp", fully_shard="dp", stages="model.layers.1")
    assert_same_step(model, plain, lambda x: hp.distribute_tensor(x, hp.Layout.from_device_mesh(mesh)("dp", None)))


ADAPTERS = {
    "LoRA": lambda: LoraConfig(
        r=2, target_modules=["q_proj", "down_proj"], modules_to_save=["lm_head"], init_lora_weights=False
    ),
    "IA3": lambda: IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
}


@pytest.mark.parametrize(("method", "tp"), [("LoRA", "tp"), ("IA3", None)])
def test_adapters_join_the_stages_of_their_layers(method, tp, tmp_path):
    plain = one_device(tie_word_embeddings=False)
    models = []
    for each in loaded(plain, tmp_path, mesh_of(pp=2, tp=2), tp=tp), plain:
        torch.manual_seed(0)
        models.append(get_peft_model(each, ADAPTERS[method]()))
    for name, x in models[0].named_parameters():
        assert x.device_mesh.number == ("layers.0" not in name and "embed" not in name), name
    assert_same_step(*models)


def staged_trainer(folder, lora=False, dropout=0.0, schedule="1f1b", **settings):
    model = hp.pipeline(one_device(attention_dropout=dropout), mesh_of(pp=2))
    args = trainer(folder, model=one_device(), **settings).args
    model = with_lora(model) if lora else model
    return hp.hf.Trainer(model, args, padded, rows(9), rows(5, 1), schedule=schedule)


def with_lora(model):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "down_proj"]))


def trained_on_stages():
    settings = {"eval_strategy": "epoch", "train_sampling_strategy": "group_by_length"}
    with shared_folder() as folder, contextlib.redirect_stdout(io.StringIO()):
        staged_trainer(folder, save_strategy="steps", save_steps=3, **settings).train()
        resumed = staged_trainer(folder, schedule="zero_bubble", **settings)
        return outcome(resumed, resume_from_checkpoint=str(folder / "checkpoint-3"))


ON_RANKS = RANKS.add(trained_on_stages)


@pytest.mark.processes
def test_the_trainer_evaluates_and_resumes_as_on_one_device(tmp_path):
    settings = {"eval_strategy": "epoch", "train_sampling_strategy": "group_by_length"}
    expected = outcome(trainer(tmp_path, model=one_device(), **settings))
    for actual in ON_RANKS():
        assert_same(actual, expected)


def test_a_run_with_dropout_and_adapters_goes_on_without_stages(tmp_path):
    settings = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    expected = outcome(staged_trainer(tmp_path, lora=True, dropout=0.3, **settings))
    resumed = trainer(tmp_path, {"dp": 2}, model=with_lora(one_device(attention_dropout=0.3)), **settings)
    assert_same(outcome(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-1")), expected)


def test_no_other_split_may_use_the_axis_of_the_stages(tmp_path):
    mesh = mesh_of(dp=2)
    with pytest.raises(hp.LayoutError, match="along 'dp', so tp='dp' cannot use it"):
        hp.hf.from_pretrained(tmp_path, mesh, pp="dp", tp="dp")
    with pytest.raises(hp.LayoutError, match="stages=2 is an option of pp="):
        hp.hf.from_pretrained(tmp_path, mesh, stages=2)
    with pytest.raises(hp.LayoutError, match="data_axis='dp' cannot use it"):
        hp.hf.Trainer(hp.pipeline(one_device(), mesh, "dp"), trainer(tmp_path, model=one_device()).args)
