"""Loading and saving sharded models, against what `transformers` does on one device."""

import contextlib
import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file  # noqa: E402
from transformers import AutoConfig, AutoModelForCausalLM  # noqa: E402

import hyper_parallel as hp  # noqa: E402
from hyper_parallel.hf import private, saving, weights  # noqa: E402
from hyper_parallel.launch.world import current_transport  # noqa: E402
from hyper_parallel.training.checkpoint.errors import together  # noqa: E402
from tests.support.processes import Ranks  # noqa: E402

RANKS = Ranks(2)
TOKENS = torch.tensor([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])
SIZES = {"vocab_size": 23, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 3, "num_key_value_heads": 3, "bos_token_id": 1, "eos_token_id": 2}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 3},  # its experts are renamed, stacked and joined
    "gpt_neox": {},
}


def one_device(kind="llama", **settings):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, **HEADS, **MODELS[kind] | settings))


def mesh_of(**sizes):
    return hp.init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def whole(x):
    return x.full_tensor() if isinstance(x, hp.DTensor) else x


def assert_same_model(model, expected):
    for kind in ("named_parameters", "named_buffers"):
        ours, theirs = dict(getattr(model, kind)()), dict(getattr(expected, kind)())
        torch.testing.assert_close({name: whole(x) for name, x in ours.items()}, theirs, rtol=0, atol=0)
        assert [x.requires_grad for x in ours.values()] == [x.requires_grad for x in theirs.values()]


def contents(folder):
    """Each file's tensors, or else its bytes."""

    def read(path):
        if path.suffix != ".safetensors":
            return path.read_bytes()
        return {name: (x.dtype, x.shape, x.flatten().view(torch.uint8).tolist()) for name, x in load_file(path).items()}

    return {path.relative_to(folder): path.is_file() and read(path) for path in Path(folder).rglob("*")}


def assert_saves_alike(model, expected, folder, **options):
    model.save_pretrained(folder / "ours", **options)
    expected.save_pretrained(folder / "theirs", **options)
    assert contents(folder / "ours") == contents(folder / "theirs")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for kind in MODELS:
        model = one_device(kind)
        model.generation_config.max_new_tokens = 3
        model.save_pretrained(folder / kind, max_shard_size=4000 if kind == "mixtral" else "1GB")
    return folder


@pytest.mark.parametrize(
    ("kind", "axes", "options"),
    [
        ("llama", {"tp": "tp", "fully_shard": "dp"}, {"dtype": torch.bfloat16}),
        ("mixtral", {"tp": "tp", "ep": "dp"}, {"rms_norm_eps": 0.5, "attn_implementation": "eager"}),
        ("mixtral", {"fully_shard": ("dp", "tp")}, {}),
        ("gpt_neox", {"plan": {"*.dense_h_to_4h": hp.ColumnParallel("tp", groups=2)}}, {}),
        ("mixtral", {"plan": hp.FoundPlan({"dp": 2}, {"*.experts.*_proj": ("dp", None, None)}, ("tp",))}, {}),
    ],
)
def test_a_round_trip_is_that_of_one_device(kind, axes, options, stored, tmp_path):
    expected = AutoModelForCausalLM.from_pretrained(stored / kind, **options)
    model = hp.hf.from_pretrained(stored / kind, mesh_of(dp=2, tp=4), **axes, **options)
    assert_same_model(model, expected)
    assert any(x.layout.sharded_axes for x in model.parameters())
    assert not model.training and model.generation_config.max_new_tokens == 3
    torch.testing.assert_close(
        whole(model(TOKENS).logits), expected(TOKENS).logits, atol=1e-2 if "dtype" in options else 1e-6, rtol=0
    )
    # On one device the experts are views of one tensor, and so go to one file whatever its size.
    assert_saves_alike(model, expected, tmp_path, max_shard_size="1GB" if kind == "mixtral" else 3000)


def test_a_precision_policy_leaves_the_stored_type_alone(stored):
    model = hp.hf.from_pretrained(stored / "llama", mesh_of(dp=2), fully_shard="dp", param_dtype=torch.bfloat16)
    assert_same_model(model, AutoModelForCausalLM.from_pretrained(stored / "llama"))
    assert model(TOKENS).logits.dtype == torch.bfloat16


def test_each_element_is_read_once_and_sent_at_most_once(stored, tmp_path):
    mesh = mesh_of(dp=3)
    with mock.patch.object(weights, "_read_file", wraps=weights._read_file) as read:
        model = hp.hf.from_pretrained(stored / "mixtral", mesh, fully_shard="dp")
    assert sum(call.args[-1].numel() for call in read.call_args_list) == model.num_parameters()
    with hp.trace() as trace, mock.patch.object(saving, "_BLOCK_BYTES", 64):
        model.save_pretrained(tmp_path, max_shard_size=3000)
    assert trace.bytes == sum(shard.nbytes for x in model.parameters() for shard in x.shards[1:])
    assert_same_model(model, AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("model_class", "options"),
    [
        (transformers.AutoModelForSequenceClassification, {"num_labels": 5}),
        (transformers.LlamaModel, {}),
        (AutoModelForCausalLM, {"vocab_size": 30, "ignore_mismatched_sizes": True}),
    ],
)
def test_what_the_files_lack_is_initialised_as_on_one_device(model_class, options, stored):
    torch.manual_seed(1)
    expected, report = model_class.from_pretrained(stored / "llama", output_loading_info=True, **options)
    torch.manual_seed(1)
    model, ours = hp.hf.from_pretrained(
        stored / "llama", mesh_of(tp=2), tp="tp", model_class=model_class, output_loading_info=True, **options
    )
    assert_same_model(model, expected)
    assert ours == report


@pytest.mark.parametrize("head", ["equal", "different"])
def test_a_pickle_with_both_names_of_a_tie(head, tmp_path):
    original = one_device()
    original.config.save_pretrained(tmp_path)
    state = original.state_dict()
    torch.save(
        state | {"lm_head.weight": state["lm_head.weight"] + (head == "different")}, tmp_path / "pytorch_model.bin"
    )
    model = hp.hf.from_pretrained(tmp_path, mesh_of(tp=2), tp="tp")
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (head == "equal")
    assert_same_model(model, AutoModelForCausalLM.from_pretrained(tmp_path))


@torch.inference_mode()
def test_stored_buffers(tmp_path):
    config = transformers.ResNetConfig(embedding_size=3, hidden_sizes=[5], depths=[1], layer_type="basic")
    expected = transformers.ResNetModel(config)
    expected(torch.rand(2, 3, 8, 8))  # moves the running statistics
    expected.save_pretrained(tmp_path / "start")
    model = hp.hf.from_pretrained(
        tmp_path / "start", mesh_of(dp=2), fully_shard="dp", model_class=transformers.AutoModel
    )
    assert_same_model(model, expected)
    assert_saves_alike(model, expected, tmp_path)


@pytest.mark.parametrize("kind", MODELS)
def test_load_converts_for_a_model(kind, stored):
    model = one_device(kind).apply(lambda layer: [x.data.zero_() for x in layer.parameters()])
    hp.load(hp.fully_shard(model, mesh_of(dp=2, tp=2), plan=hp.hf.plan(model, tp="tp")), stored / kind)
    assert_same_model(model, one_device(kind))


def test_load_says_what_does_not_fit(stored, tmp_path):
    with pytest.raises(hp.CheckpointError, match=r"It lacks .* hp.hf.from_pretrained"):
        hp.load(one_device("mixtral").state_dict(), stored / "mixtral")
    with pytest.raises(hp.CheckpointError, match=r"no place for 'lm_head.weight'"):
        hp.load(one_device("mixtral").model, stored / "mixtral")
    with pytest.raises(hp.CheckpointError, match=r"has the shape \(4, 24\) here, but was saved with \(3, 24\)"):
        hp.load(one_device("mixtral", num_local_experts=4), stored / "mixtral")
    shutil.copytree(stored / "mixtral", tmp_path, dirs_exist_ok=True)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    del index["weight_map"]["model.layers.0.block_sparse_moe.experts.1.w1.weight"]
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(hp.CheckpointError, match=r"cannot make 'model.layers.0.mlp.experts.gate_up_proj'"):
        hp.load(one_device("mixtral"), tmp_path)


def test_load_needs_no_conversions_of_an_old_transformers(stored, monkeypatch):
    model = one_device().apply(lambda layer: [x.data.zero_() for x in layer.parameters()])
    monkeypatch.setitem(sys.modules, "hyper_parallel.hf.converting", None)
    assert_same_model(hp.load(model, stored / "llama"), one_device())


def test_only_the_trainer_needs_accelerate(monkeypatch):
    """The extra that `hyper-parallel plan` names lacks it."""
    for name in ("accelerate", "accelerate.state"):
        monkeypatch.setitem(sys.modules, name, None)
    assert "reading_weights" in runpy.run_path(private.__file__)


def with_lora(model, **settings):
    peft = pytest.importorskip("peft")
    torch.manual_seed(2)
    targets = ["q_proj", "down_proj"]
    return peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules=targets, init_lora_weights=False, **settings))


@pytest.mark.parametrize("settings", [{"modules_to_save": ["norm"]}, {"use_dora": True}])
def test_adapters_are_saved_and_merged(settings, stored, tmp_path):
    expected, model = (with_lora(AutoModelForCausalLM.from_pretrained(stored / "llama"), **settings) for _ in range(2))
    hp.fully_shard(model, mesh_of(dp=2, tp=2), plan=hp.hf.plan(model, tp="tp"))
    for side in ("ours", "theirs"):
        (tmp_path / side).mkdir()
        (tmp_path / side / "README.md").write_text("Notes of the user.")
    assert_saves_alike(model, expected, tmp_path)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged.state_dict(), expected.merge_and_unload().state_dict())


@pytest.mark.parametrize("class_name", ["AutoModelForCausalLM", "AutoPeftModelForCausalLM"])
def test_a_folder_of_adapters(class_name, stored, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(stored / "llama")
    trained = with_lora(base, task_type="CAUSAL_LM", modules_to_save=["norm"])
    trained.base_model.model.model.norm.weight.data.normal_()
    trained.save_pretrained(tmp_path)
    model_class = getattr(pytest.importorskip("peft"), class_name, AutoModelForCausalLM)
    expected = model_class.from_pretrained(tmp_path)
    model = hp.hf.from_pretrained(tmp_path, mesh_of(dp=2, tp=2), tp="tp", fully_shard="dp", model_class=model_class)
    assert_same_model(model, expected)
    torch.testing.assert_close(whole(model(TOKENS).logits), expected(TOKENS).logits)
    assert_saves_alike(model, expected, tmp_path)


def test_a_save_replaces_the_weights_that_it_outdates_and_no_others(tmp_path):
    model, expected = hp.fully_shard(one_device(), mesh_of(dp=2)), one_device()
    model.save_pretrained(tmp_path / "ours", variant="other", max_shard_size=6000)
    variant = contents(tmp_path / "ours")
    for number, size in enumerate([3000, "1GB", 5000]):
        model.save_pretrained(save_directory=tmp_path / "ours", max_shard_size=size)
        expected.save_pretrained(tmp_path / str(number), max_shard_size=size)
        assert contents(tmp_path / "ours") == variant | contents(tmp_path / str(number))


def test_a_save_that_cannot_be_completed_changes_nothing(stored, tmp_path):
    shutil.copytree(stored / "mixtral", tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").mkdir()
    before = contents(tmp_path)
    with pytest.raises(hp.CheckpointError, match="Is a directory"):
        hp.fully_shard(one_device(), mesh_of(dp=2)).save_pretrained(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tp": "model"}, hp.LayoutError, "model"),
        ({"tp": "tp", "plan": {}}, hp.LayoutError, "either the plan or the axes"),
        ({"param_dtype": torch.bfloat16}, hp.LayoutError, "option of fully_shard="),
        ({"device_map": "auto"}, hp.LayoutError, "Leave out device_map="),
        ({"gguf_file": "model.gguf"}, hp.CheckpointError, r"Quantized weights \(GGUF\)"),
        ({"quantization_config": transformers.FineGrainedFP8Config()}, hp.CheckpointError, r"weights \(fp8\)"),
        ({"variant": "absent"}, hp.CheckpointError, "model.absent.safetensors"),
    ],
)
def test_bad_arguments(options, error, message, stored):
    with pytest.raises(error, match=message):
        hp.hf.from_pretrained(stored / "llama", mesh_of(tp=2), **options)


def test_a_dry_run_reads_no_weights(stored):
    with pytest.raises(hp.LayoutError, match="Use from_config"):
        hp.dry_run(lambda mesh: hp.hf.from_pretrained(stored / "llama", mesh), print, {"tp": 2})


def test_bad_folders(stored, tmp_path):
    with pytest.raises(hp.CheckpointError, match="That is no folder"):
        hp.hf.from_pretrained(tmp_path / "absent", mesh_of(tp=2))
    transformers.ResNetConfig().save_pretrained(tmp_path)
    with pytest.raises(hp.CheckpointError, match=r"ResNetConfig.* Pass model_class="):
        hp.hf.from_pretrained(tmp_path, mesh_of(tp=2))
    shutil.copytree(stored / "llama", tmp_path, dirs_exist_ok=True)
    file, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(hp.CheckpointError, match="truncated"):
        hp.hf.from_pretrained(tmp_path, mesh_of(tp=2))
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "awq"}}))
    with pytest.raises(hp.CheckpointError, match=r"Quantized weights \(awq\)"):
        hp.hf.from_pretrained(tmp_path, mesh_of(tp=2))
    with pytest.raises(hp.CheckpointError, match=r"push_to_hub=True.*upload_folder"):
        hp.fully_shard(one_device(), mesh_of(dp=2)).save_pretrained(tmp_path, push_to_hub=True)


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        yield Path(together("test", lambda: own)[0]), Path(own)
        together("test", lambda: None)


@RANKS.test
def test_on_ranks():
    rank, mesh = current_transport().rank, mesh_of(tp=2)
    with shared_folder() as (shared, own):
        one_device("mixtral").save_pretrained(own / "start")
        together("test", lambda: None)
        classifier = transformers.AutoModelForSequenceClassification
        torch.manual_seed(0)
        expected = classifier.from_pretrained(shared / "start")
        torch.manual_seed(rank)  # the new head is rank 0's
        model = hp.hf.from_pretrained(shared / "start", mesh, tp="tp", ep="tp", model_class=classifier)
        assert_same_model(model, expected)
        model.save_pretrained(shared / "ours")
        expected.save_pretrained(own / "theirs")
        assert contents(shared / "ours") == contents(own / "theirs")
        together("test", lambda: None)  # all have looked before the folder changes again

        def fill_the_disk(path, entries, values):
            next(values(next(iter(entries))))
            raise hp.CheckpointError("No space left on device.")

        failing = mock.patch.multiple(saving, write_tensors=fill_the_disk, _BLOCK_BYTES=512)
        with failing, pytest.raises(hp.CheckpointError, match="failed on rank 0: No space"):
            model.save_pretrained(shared / "ours")
        assert contents(shared / "ours") == contents(own / "theirs")
        with pytest.raises(hp.CheckpointError, match="failed on rank 1"):
            hp.hf.from_pretrained(own if rank else shared / "start", mesh)
        with pytest.raises(hp.CheckpointError, match="differ in name or shape"):
            model.save_pretrained(own, state_dict={"score.weight": model.score.weight[rank:]})

        tied = hp.fully_shard(one_device(), mesh, "tp")
        gathered = {name: x.full_tensor() for name, x in tied.state_dict().items()}
        if rank == 1:
            tied.save_pretrained(own / "alone", state_dict=gathered)
            assert_same_model(AutoModelForCausalLM.from_pretrained(own / "alone"), one_device())

        sliced = hp.shard_module(one_device(), mesh_of(dp=2, tp=1)["tp"], {})  # each rank has a model of its own
        sliced.save_pretrained(shared / "sliced")
        assert_same_model(sliced, AutoModelForCausalLM.from_pretrained(shared / "sliced"))
