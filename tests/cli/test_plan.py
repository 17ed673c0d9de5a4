import json
import sys

import pytest

import hyper_parallel as hp
from hyper_parallel.cli.main import main
from hyper_parallel.cli.plan import parse_bandwidth, read_settings

LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
GPT2 = {"model_type": "gpt2", "vocab_size": 50257, "n_embd": 768, "n_layer": 1, "n_head": 12, "n_positions": 1024}


@pytest.fixture
def plan(tmp_path, capsys):
    def run(settings, flags):
        (tmp_path / "config.json").write_text(settings if isinstance(settings, str) else json.dumps(settings))
        return main(["plan", str(tmp_path), "--batch", "128", "--seq", "512", *flags.split()]), *capsys.readouterr()

    return run


def test_a_layer_of_a_large_llama_on_1024_ranks(plan):
    status, out, _ = plan(LLAMA, "--mesh dp=128,tp=8 --dtype FP32 --json")
    [report] = json.loads(out)
    split = 8192 * (2 * 128256 + 3 * 28672 + 2 * 8192 + 2 * 1024)
    assert (status, report["memory"]["gradients"], report["fallbacks"]) == (0, 4 * (split // 8 + 3 * 8192), [])


def test_a_mixture_of_experts_is_split_over_ep(plan):
    mixtral = {**LLAMA, "model_type": "mixtral", "num_local_experts": 8}
    status, out, _ = plan(mixtral, "--mesh ep=4,tp=16 --inference --json")
    [report] = json.loads(out)
    dense = 8192 * (2 * 128256 + 2 * 8192) // 16 + 8192 * 2 * 1024 // 8  # two ranks share each of 8 key heads
    parameters = dense + 2 * 3 * 8192 * 28672 // 16 + (8 + 3) * 8192
    assert (status, report["fallbacks"]) == (0, [])
    assert report["memory"]["parameters"] == pytest.approx(2 * parameters, abs=1024)  # and the rotary frequencies


def test_meshes_side_by_side(plan, tmp_path):
    page = tmp_path / "plan.html"
    status, out, _ = plan(GPT2, f"--mesh dp=8 --mesh 2 x 4 --inference --bandwidth dp=25 tp=300 --html {page}")
    assert status == 0
    assert out.splitlines()[1].split() == ["dp=8", "dp=2,tp=4"]
    for text in out, page.read_text():
        assert "inference on 128 x 512 tokens in bfloat16" in text
        assert "Communication time" in text and "transformer.h.*.ln_1" in text


def test_a_pipeline_on_a_measured_machine(plan, tmp_path):
    machine = hp.Machine({"within_node": 9e9, "between_nodes": 1e9}, flops=1e12)
    machine.to_json(tmp_path / "machine.json")
    flags = f"--mesh pp=2,dp=2 --micro-batches 2 --schedule Zero-Bubble --machine {tmp_path}/machine.json --per-node 2"
    status, out, _ = plan({**GPT2, "n_layer": 2}, f"{flags} --json")
    [report] = json.loads(out)
    assert (status, report["seconds"], [stage["rank"] for stage in report["stages"]]) == (0, None, [0, 2])
    assert (report["machine"]["bandwidth"]["pp"], report["machine"]["bandwidth"]["dp"]) == (1e9, 9e9)
    assert report["step_seconds"] > report["flops"] / 1e12 + report["exposed_seconds"] / 2 and report["idle_share"] > 0
    assert {span["micro_batch"] for span in report["stages"][1]["timeline"] if span["kind"] == "weights"} == {0, 1}


@pytest.mark.parametrize(
    ("settings", "flags", "message"),
    [
        ("{", "", "is not JSON"),
        ("[]", "", "holds a list"),
        ({"model_type": "vit"}, "", "model_type is 'vit'"),
        ({**LLAMA, "model_type": "Llama"}, "", "Use 'llama', or"),
        ({"model_type": "llama"}, "", "vocab_size, but it is missing"),
        ({**GPT2, "n_layer": "2"}, "", "n_layer, but it is '2'"),
        ({**LLAMA, "num_key_value_heads": 7}, "", "must divide the 64"),
        ({**LLAMA, "rms_norm_eps": "small"}, "", 'transformers refuses "rms_norm_eps": "small" for'),
        ({**LLAMA, "hidden_act": "SiLU"}, "", 'refuses "hidden_act": "SiLU" for'),
        ({**LLAMA, "hidden_act": "SiLU", "mlp_bias": 2}, "", 'refuses "mlp_bias": 2 for'),
        ({**LLAMA, "rope_parameters": {"rope_type": "long"}}, "", 'refuses "rope_parameters.rope_type": "long" for'),
        ({**GPT2, "n_head": 7}, "", '"n_head": 7'),
        (GPT2, "--mesh ep=2", "has no fused experts"),
        (GPT2, "--seq 2000", "1024 positions"),
        (GPT2, "--mesh xp=2", "an axis xp"),
        (GPT2, "--micro-batches 2", "for training on a pipeline"),
        (GPT2, "--machine absent.json", "There is no file absent.json"),
        (GPT2, "--bandwidth dp=25", "also needs one for ['tp']"),
        (GPT2, "--html no/such/plan.html", "there is no folder"),
    ],
)
def test_errors_take_one_line(plan, settings, flags, message):
    status, out, error = plan(settings, f"--mesh tp=2 {flags}")
    assert (status, out, error.count("\n")) == (1, "", 1)
    assert message in error


def test_a_batch_must_be_positive(plan, capsys):
    with pytest.raises(SystemExit):
        plan(GPT2, "--mesh tp=2 --batch 0")
    assert "not a positive whole number" in capsys.readouterr().err


def test_missing_packages_are_named(plan, monkeypatch):
    monkeypatch.delitem(sys.modules, "hyper_parallel.hf.configs", raising=False)
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert '`pip install ".[plan]"` in your clone' in plan(GPT2, "--mesh tp=2")[2]
    with pytest.raises(ImportError, match="pip install"):
        read_settings("someone/model")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_by_file_or_by_name(tmp_path, monkeypatch, encoding):
    path = tmp_path / "model.json"
    path.write_text(json.dumps(GPT2), encoding)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: {"someone/model": path}[name])
    assert read_settings(str(path)) == read_settings("someone/model") == GPT2
    with pytest.raises(OSError, match="Check the name"):
        read_settings("someone/else")
    with pytest.raises(FileNotFoundError, match="There is no file"):
        read_settings("absent.json")


def test_bandwidths_as_people_type_them():
    for text in "dp=25,tp=300", "dp = 200 Gb/s, tp=0.3TB/s", "dp=200Gbps tp=300GB":
        assert parse_bandwidth(text) == {"dp": 25e9, "tp": 300e9}
    assert parse_bandwidth("12.5") == 12.5e9
    for text in "fast", "12,5", "dp=1,dp=2", "dp=1,2", "25e9", "dp=-1", "1Tib":
        with pytest.raises(ValueError, match="Cannot read the bandwidth"):
            parse_bandwidth(text)
