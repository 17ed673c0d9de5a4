"""The example from its command line to the generated text, on a small model in a folder."""

import functools
import runpy

import pytest

from tests.support.frameworks import torch
from tests.support.processes import ROOT
from tests.support.sweeps import EXHAUSTIVE

pytestmark = pytest.mark.unmeasured

WORDS = ["<end>", "north", "east", "south", "west"]
TEXT = "north east south west\n" * 4 + "north east"
RUNS = ["--mesh=dp=2,pp=2 --micro-batches=2", "--mesh=dp=2", "--mesh=tp=2 --lora=4", "--mesh=pp=2 --lora=4"]


@functools.cache
def example():
    return runpy.run_path(str(ROOT / "examples" / "finetune_hf.py"))


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("pretrained")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
    sizes = {"hidden_size": 12, "intermediate_size": 8, "num_attention_heads": 3, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=5, eos_token_id=0, initializer_range=0.3, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture
def run(pretrained, tmp_path):
    def run(*argv, text=None):
        (tmp_path / "text").write_bytes(TEXT.encode() if text is None else text)
        sizes = ["--length=5", "--steps=8", "--lr=0.1", "--prompt=east south"]
        example()["main"]([str(tmp_path / "text"), f"--model={pretrained}", f"--output={tmp_path}", *sizes, *argv])

    return run


@pytest.mark.parametrize("argv", RUNS if EXHAUSTIVE else RUNS[:1])
def test_the_saved_model_has_learnt_the_text(argv, run, capsys):
    run(*argv.split())
    assert capsys.readouterr().out.splitlines()[-1].startswith("east south west north east south")


def test_a_file_from_windows_gives_the_same_text(tmp_path):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert example()["read_text"](tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("argv", "text", "message"),
    [
        ([], "caf\xe9".encode("latin-1"), "not UTF-8 at byte 3"),
        ([], TEXT.encode("utf-16-le"), "as UTF-16 does"),
        ([], b"", "The text has 0 tokens"),
        (["--mesh=dp=2,dp=2"], b"", "is no mesh"),
        (["--length=9999"], None, "at most 2048 tokens"),
        (["--micro-batches=3"], None, "does not divide"),
        (["--resume"], None, "holds no checkpoint"),
    ],
    ids=["latin-1", "utf-16", "empty", "mesh", "length", "parts", "resume"],
)
def test_bad_input_gets_one_line(argv, text, message, run, capsys):
    with pytest.raises(SystemExit):
        run(*argv, text=text)
    assert message in capsys.readouterr().err.splitlines()[-1]
