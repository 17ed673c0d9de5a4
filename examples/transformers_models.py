"""Shards an unmodified `transformers` model by its own plan, and compares it with one device.

python examples/transformers_models.py distilgpt2                   # two simulated ranks
hyper-parallel run -n 2 examples/transformers_models.py smollm2     # two processes, and likewise with torchrun
"""

import argparse
import copy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hyper_parallel as hp

MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}


def run(model, tokens, new_tokens):
    """The logits, the loss, each gradient, and a greedy continuation that uses the KV cache."""
    output = model(tokens, labels=tokens)
    output.loss.backward()
    text = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=new_tokens, do_sample=False)
    return output.logits, output.loss, [parameter.grad for parameter in model.parameters()], text


@torch.no_grad()
def error(sharded, plain):
    """The largest difference, relative to the largest value."""
    return ((sharded.full_tensor() - plain).abs().max() / plain.abs().max()).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help=f"{', '.join(MODELS)}, or any causal language model's name or folder")
    parser.add_argument("--tp", type=int, default=2, help="tensor-parallel ranks (default: 2)")
    parser.add_argument("--prompt", default="The best way to split a matrix over two machines is")
    parser.add_argument("--new-tokens", type=int, default=16)
    options = parser.parse_args()

    name = MODELS.get(options.model, options.model)
    mesh = hp.init_device_mesh("cpu", (options.tp,), mesh_dim_names=("tp",))
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(options.prompt, return_tensors="pt").input_ids
    plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    sharded = hp.shard_module(copy.deepcopy(plain), mesh, hp.hf.plan(plain, tp="tp"))

    with hp.trace() as traced:
        logits, loss, grads, text = run(sharded, tokens, options.new_tokens)
    plain_logits, plain_loss, plain_grads, plain_text = run(plain, tokens, options.new_tokens)
    errors = {
        "logits": error(logits, plain_logits),
        "loss": error(loss, plain_loss),
        f"worst of {len(grads)} gradients": max(map(error, grads, plain_grads)),
    }
    continuation = text[0].tolist()
    is_same = continuation == plain_text[0].tolist()

    if hp.current_rank() in (None, 0):
        print(tokenizer.decode(continuation))
        print(f"Same tokens as one device: {is_same}. Relative errors:", *(f"{k} {v:.1e};" for k, v in errors.items()))
        print(f"{len(traced.collectives)} collectives, {traced.bytes:,} bytes, {len(traced.fallbacks)} fallbacks.")
    # One device's own float32 gradients are up to 3e-3 from the float64 ones in these models.
    if not is_same or max(errors.values()) > 1e-2 or traced.fallbacks:
        raise SystemExit("The sharded model differs from one device.")


if __name__ == "__main__":
    main()
