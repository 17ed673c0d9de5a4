"""Trains a small Mixtral or Qwen3-MoE of transformers with its experts split. Every mesh gives the same losses.

    python examples/experts_torch.py --ep 2 --tp 2                    # ranks are simulated
    hyper-parallel run -n 2 examples/experts_torch.py --ep 2 --model qwen3_moe

The batch and the experts are split over the axis "ep", and heads, the vocabulary and each expert over "tp".
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import hyper_parallel as hp

TEXT = torch.tensor(list(Path(__file__).with_name("corpus.txt").read_bytes()))
SIZES = {
    "vocab_size": 256,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
MIXTURES = {
    "mixtral": {"num_local_experts": 5, "intermediate_size": 48},
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 48},
}


def build(name):
    hp.manual_seed(0)
    config = AutoConfig.for_model(name, **SIZES, **MIXTURES[name], num_experts_per_tok=2, use_cache=False)
    return AutoModelForCausalLM.from_config(config)


def train(model, steps, place=lambda batch: batch):
    """Yields the loss of each step."""
    optimizer, generator = torch.optim.AdamW(model.parameters(), 3e-3), torch.Generator().manual_seed(0)
    for _ in range(steps):
        batch = place(TEXT[torch.randint(len(TEXT) - 32, (5, 1), generator=generator) + torch.arange(32)])
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ep", type=int, default=2, help="ranks that split the experts (default: %(default)s)")
    parser.add_argument("--tp", type=int, default=1, help="ranks that split each layer (default: %(default)s)")
    parser.add_argument("--model", choices=MIXTURES, default="mixtral", help="the architecture (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=20, help="the number of steps (default: %(default)s)")
    options = parser.parse_args(argv)

    mesh = hp.init_device_mesh("cpu", (options.ep, options.tp), mesh_dim_names=("ep", "tp"))
    model, rows = build(options.model), hp.Layout.from_device_mesh(mesh)("ep", None)
    hp.shard_module(model, mesh, hp.hf.plan(model, tp="tp", ep="ep"))
    for step, loss in enumerate(train(model, options.steps, lambda batch: hp.distribute_tensor(batch, rows)), 1):
        if not hp.current_rank():
            print(f"step {step:>3}  loss {loss:.5f}")


if __name__ == "__main__":
    main()
