"""A small random GPT-2 saved by transformers, whose heads, MLP and vocabulary do not divide over two ranks."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import pytest

WORDS = [f"w{number}" for number in range(37)]
PROMPT = [5, 36, 0, 17, 5, 22]
TEXT = " ".join(WORDS[token] for token in PROMPT)


class Saved(NamedTuple):
    folder: Path
    model: Any  # transformers' own

    def reference(self, new_tokens):
        """The loss on `PROMPT` and the tokens that follow it."""
        import torch

        ids = torch.tensor([PROMPT])
        loss = self.model(ids, labels=ids).loss.item()
        for _ in range(new_tokens):
            ids = torch.cat([ids, self.model(ids).logits[:, -1:].argmax(2)], 1)
        return loss, ids[0, len(PROMPT) :].tolist()


@functools.cache
def _saved(folder):
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS), "n_positions": 16, "n_layer": 2, "n_head": 3, "n_embd": 12, "n_inner": 19}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    model.save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return Saved(folder, model)


@pytest.fixture
def small(tmp_path_factory):
    return _saved(tmp_path_factory.getbasetemp() / "gpt2")
