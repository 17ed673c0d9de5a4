"""Models of transformers with their sequence split, against one device."""

import copy

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForMaskedLM, ModernBertConfig, masking_utils

import hyper_parallel as hp
from hyper_parallel.frameworks.torch.pretrained_masks import LazyMask
from hyper_parallel.hf.workload import Workload
from tests.conformance.causal_lms import compare
from tests.conformance.tiny_models import VOCABULARY, tiny_config
from tests.hf.test_plans import one_layer, tiny
from tests.support.processes import Ranks
from tests.support.sweeps import sweep

RANKS = Ranks(2)


def mesh_of(**axes):
    return hp.init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))


def batch(kind, length=11):
    tokens = torch.randint(2, VOCABULARY, (3, length), generator=torch.Generator().manual_seed(0))
    inputs, steps = {"input_ids": tokens, "labels": tokens}, torch.arange(length)
    if kind == "padded":
        inputs["attention_mask"] = torch.stack([steps >= 0, steps > 0, steps < length - 1]).long()
    elif kind != "whole":
        inputs["position_ids"] = torch.stack([steps % n for n in ((6, 6, 6) if kind == "packed" else (3, 6, 99))])
    return inputs


def step(model, inputs):
    output = model(**inputs, use_cache=False)
    output.loss.backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {"loss": output.loss, "logits": output.logits, **gradients}


def check(plain, inputs, mesh, model=None, dims=None):
    """Returns the trace of a step."""
    axes = {name: name for name in ("sp", "tp") if name in mesh.mesh_dim_names}
    model = model or hp.shard_module(copy.deepcopy(plain), mesh, hp.hf.plan(plain, **axes))
    split = {
        name: hp.distribute_tensor(x, hp.Layout.from_device_mesh(mesh)(*dims)) for name, x in inputs.items() if dims
    }
    with hp.trace() as trace:
        found = step(model, split or inputs)
    compare(found, step(plain, inputs), 1e-4)
    assert [axis.name for axis in found["logits"].layout.splits[1].axes] == ["sp"]
    assert not trace.fallbacks
    return trace


@pytest.fixture
def no_mask(monkeypatch):
    monkeypatch.setattr(LazyMask, "_shard", lambda *_: pytest.fail("A mask was built."))


KINDS = ["whole", "padded", "packed", "ragged"]
MESHES = [({"sp": 3}, None, 11), ({"dp": 2, "sp": 2}, ("dp", "sp"), 11), ({"sp": 4, "tp": 2}, None, 3)]


@pytest.mark.parametrize(
    ("case", "where"), sweep([(family, kind) for family in ("mistral", "gpt2") for kind in KINDS], MESHES), ids=str
)
def test_a_step_matches_one_device_with_no_mask(case, where, no_mask):
    axes, dims, length = where
    check(tiny(case[0]), batch(case[1], length), mesh_of(**axes), dims=dims)


def test_chunks_and_windows_on_both_sides_need_no_mask(no_mask):
    check(tiny("llama4_text"), batch("padded"), mesh_of(sp=2))
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    tokens = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    config = ModernBertConfig(**sizes, **tokens, vocab_size=VOCABULARY, local_attention=4)
    check(AutoModelForMaskedLM.from_config(config).eval(), batch("padded"), mesh_of(sp=2))


@pytest.mark.parametrize("reentrant", [False, True])
def test_with_recomputation_lora_and_fully_shard(reentrant, request):
    if not reentrant:
        request.getfixturevalue("no_mask")
    plain, mesh = one_layer("gpt2", attn_pdrop=0, embd_pdrop=0, resid_pdrop=0).train(), mesh_of(dp=2, sp=2)
    getattr(plain, "activation_checkpointing_enable", plain.gradient_checkpointing_enable)({"use_reentrant": reentrant})
    plain = get_peft_model(plain, LoraConfig(r=2, fan_in_fan_out=True, init_lora_weights=False))
    model = hp.fully_shard(copy.deepcopy(plain), mesh, ("dp", "sp"), plan=hp.hf.plan(plain, sp="sp"))
    check(plain, batch("padded"), mesh, model, ("dp", None))


@pytest.mark.parametrize("dims", [None, (None, "sp")])
def test_neither_logits_nor_hidden_states_travel(dims):
    trace = check(one_layer(), batch("whole", 64), mesh_of(sp=2), dims=dims)
    outside = [each for each in trace.collectives if "attention" not in each.op and each.kind != "all_reduce"]
    assert sum(each.bytes for each in outside) <= 3 * 8 * 2  # a label of each row


def test_eager_attention_gets_only_its_rows():
    plain = one_layer("mistral")
    plain.set_attn_implementation("eager")
    check(plain, batch("ragged"), mesh_of(dp=2, sp=2), dims=("dp", None))


def test_a_mask_that_no_pattern_describes_is_built_by_rows():
    on, config = hp.Layout((4, 2), ("dp", "sp")), one_layer().config
    groups, embeddings = batch("whole")["input_ids"] % 3, torch.zeros(3, 11, 1)

    def mask(groups, embeddings):
        return masking_utils.create_causal_mask(
            config, embeddings, None, None, or_mask_function=lambda b, h, q, k: groups[b, q] == groups[b, k]
        )

    found = mask(hp.distribute_tensor(groups, on("dp", "sp")), hp.distribute_tensor(embeddings, on("dp", "sp", None)))
    assert found.described is None
    assert {tuple(shard.shape) for shard in found.shards} == {(rows, 1, n, 11) for rows in (0, 1) for n in (5, 6)}
    assert torch.equal(found.full_tensor(), mask(groups, embeddings))


def test_a_mask_that_the_model_writes_to_is_obeyed():
    def unmask(layer, args, kwargs):
        kwargs["attention_mask"][..., 1] = True

    plain = one_layer("mistral")
    plain.model.layers[0].register_forward_pre_hook(unmask, with_kwargs=True)
    check(plain, batch("padded"), mesh_of(sp=2))


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_generate_leaves_the_cache_split(family):
    plain, inputs = one_layer(family), batch("padded", 40)
    model = hp.shard_module(copy.deepcopy(plain), mesh_of(sp=2), hp.hf.plan(plain, sp="sp"))
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    del inputs["labels"]
    found, wanted = (each.generate(**inputs, **options, do_sample=False) for each in (model, plain))
    compare(*({"tokens": each.sequences, "logits": torch.stack(each.logits)} for each in (found, wanted)), 1e-4)
    cache = next(each for each in found.values() if hasattr(each, "layers"))
    assert family == "mistral" or max(shard.shape[2] for shard in cache.layers[0].keys.shards) <= 22


def test_memory_at_32000_tokens_is_far_below_one_mask():
    def peak(window, **axes):
        workload = Workload(tiny_config("mistral", num_hidden_layers=1, sliding_window=window), 1, 32_000, "float32")
        return hp.dry_run(lambda mesh: workload.build(mesh)[::2], step, axes).memory.peak

    def step(model, mesh):
        tokens = torch.zeros(1, 32_000, dtype=torch.long)
        model(tokens, labels=tokens, use_cache=False).loss.backward()

    whole = peak(None, dp=1)
    assert peak(None, sp=1) < 1.05 * whole < 32_000**2 / 4
    assert peak(4096, sp=4) < 0.4 * whole


def test_a_plan_of_ones_own_needs_no_mask_either(no_mask):
    def build(mesh):
        return (hp.shard_module(one_layer("mistral", sliding_window=2048), mesh, plan),)

    def forward(model):
        tokens = torch.ones(1, 6000, dtype=torch.long)
        model(tokens, attention_mask=torch.arange(6000)[None] > 5, use_cache=False)

    plan = {"model.layers.0:input": (None, "sp", None)}
    assert hp.dry_run(build, forward, {"sp": 2}).memory.peak < 6000**2


@pytest.mark.filterwarnings("error::hyper_parallel.CompileWarning")
@pytest.mark.parametrize("kind", ["padded", "ragged"])
def test_a_compiled_step_follows_each_batchs_mask(kind):
    plain = one_layer("mistral")
    model = hp.shard_module(copy.deepcopy(plain), mesh_of(sp=2), hp.hf.plan(plain, sp="sp"))
    compiled = hp.compile(lambda inputs: model(**inputs, use_cache=False).loss)
    for shift in (0, 0, 1):
        inputs = {name: x if name == "labels" else x.roll(shift, 0) for name, x in batch(kind).items()}
        torch.testing.assert_close(compiled(inputs).full_tensor(), plain(**inputs, use_cache=False).loss)


def test_trainer(tmp_path):
    plain, rows = one_layer("mistral"), [dict(zip(batch("padded"), row)) for row in zip(*batch("padded").values())]
    model = hp.shard_module(copy.deepcopy(plain), mesh_of(dp=2, sp=2), hp.hf.plan(plain, sp="sp"))
    options = {"max_steps": 2, "use_cpu": True, "save_strategy": "no", "accelerator_config": {"split_batches": True}}
    outcomes = []
    for kind, each in ((transformers.Trainer, plain), (hp.hf.Trainer, model)):
        args = transformers.TrainingArguments(str(tmp_path), learning_rate=0.1, optim="sgd", **options)
        trainer = kind(each, args, train_dataset=rows)
        outcomes.append((trainer.train().training_loss, trainer.evaluate(rows)["eval_loss"]))
    assert outcomes[1] == pytest.approx(outcomes[0], rel=1e-5)


def test_one_axis_cannot_be_both_tp_and_sp():
    with pytest.raises(hp.LayoutError, match="share an axis"):
        hp.hf.plan(one_layer(), tp="x", sp=("x", "y"))


@RANKS.test_each(["padded", "ragged"])
def test_on_real_processes(kind):
    check(one_layer("mistral", num_key_value_heads=1), batch(kind), mesh_of(sp=2), dims=(None, "sp"))
