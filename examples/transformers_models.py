"""Shards an unmodified `transformers` model by a plan, and compares it with one device.

python examples/transformers_models.py distilgpt2                   # two simulated ranks
hyper-parallel run -n 2 examples/transformers_models.py smollm2     # two processes, and likewise with torchrun
"""

import argparse
import copy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hyper_parallel as hp

HEAD = 64  # the width of an attention head, in both models

# GPT-2 stores its weights as (inputs, outputs), with Q, K and V side by side in one matrix.
GPT2_PLAN = {
    "*.wte.weight": ("tp", None),
    "*.c_attn.weight": (None, hp.Blocked("tp", groups=3, unit=HEAD)),
    "*.c_attn.bias": (hp.Blocked("tp", groups=3, unit=HEAD),),
    "*.attn.c_proj.weight": (hp.Blocked("tp", unit=HEAD), None),
    "*.c_fc.weight": (None, "tp"),
    "*.c_fc.bias": ("tp",),
    "*.mlp.c_proj.weight": ("tp", None),
}

# Three query heads share each of the three key heads, so two ranks get 6 and 3 query heads, and 2 and 1 key heads.
LLAMA_PLAN = {
    "*.embed_tokens": hp.VocabParallel("tp"),
    "*.q_proj": hp.ColumnParallel("tp", unit=3 * HEAD),
    "*.[kv]_proj": hp.ColumnParallel("tp", unit=HEAD),
    "*.o_proj": hp.RowParallel("tp", unit=3 * HEAD),
    "*.gate_proj": hp.ColumnParallel("tp"),
    "*.up_proj": hp.ColumnParallel("tp"),
    "*.down_proj": hp.RowParallel("tp"),
}

MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", GPT2_PLAN),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", LLAMA_PLAN),
}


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
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--tp", type=int, default=2, help="tensor-parallel ranks (default: 2)")
    parser.add_argument("--prompt", default="The best way to split a matrix over two machines is")
    parser.add_argument("--new-tokens", type=int, default=16)
    options = parser.parse_args()

    name, plan = MODELS[options.model]
    mesh = hp.init_device_mesh("cpu", (options.tp,), mesh_dim_names=("tp",))
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(options.prompt, return_tensors="pt").input_ids
    plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    sharded = hp.shard_module(copy.deepcopy(plain), mesh, plan)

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
