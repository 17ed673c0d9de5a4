"""Fine-tunes distilgpt2 in a loop of its own. The losses are the same on every mesh, and a run may resume on another.

python examples/finetune_torch.py --mesh tp=2 --stop 10 --save run                        # simulated
hyper-parallel run -n 4 examples/finetune_torch.py --mesh dp=2,tp=2 --resume run          # four processes
"""

import argparse
import itertools
import warnings
from pathlib import Path

import torch
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoTokenizer, GPT2LMHeadModel
from transformers.utils import cached_file

import hyper_parallel as hp


def sharded_model(config, mesh, weights=None):
    """No rank ever holds the whole model. Without `weights` it starts from its own initialisers."""
    with torch.device("meta"):
        model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    hp.fully_shard(model, mesh, "dp", plan=hp.hf.plan(model, tp="tp"), initialize=weights is None)
    if weights is not None:
        hp.load(model.state_dict(), weights, allow_unread=["*.attn.bias"])
    return model.train()


def train(model, mesh, tokens, options):
    """Yields the number and the loss of each step."""
    optimizer = torch.optim.AdamW(model.parameters(), options.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    windows = tokens.unfold(0, options.length, 1)
    loader = hp.shard_loader(DataLoader(windows, options.batch, shuffle=True), mesh, "dp")
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "random": hp.get_rng_state(), "step": 0}
    if options.resume:
        state = hp.load(state, options.resume, allow_unread=["loader"])
        hp.set_rng_state(state["random"])
        try:
            hp.load({"loader": loader}, options.resume, allow_unread=True)
        except hp.CheckpointError as error:  # as with another text or batch size
            warnings.warn(f"The text starts over. {error}", stacklevel=1)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))  # one epoch after another
    while state["step"] < min(options.steps, options.stop or options.steps):
        batch = next(batches)
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        state["step"] += 1
        yield state["step"], loss.item()
    if options.save:
        hp.save({**state, "loader": loader, "random": hp.get_rng_state()}, options.save)


def mesh_shape(text):
    """``dp=2,tp=2`` or ``2x2`` as the sizes of dp and tp."""
    parts = [part.split("=") for part in text.split(",")] if "=" in text else zip(("dp", "tp"), text.split("x", 1))
    sizes = {"dp": 1, "tp": 1} | {name.strip(): int(size) for name, size in parts}
    if len(sizes) != 2 or min(sizes.values()) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is no mesh of the axes dp and tp, such as dp=2,tp=2")
    return tuple(sizes.values())


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, default=Path(__file__).with_name("corpus.txt"))
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2's name or folder")
    parser.add_argument("--mesh", type=mesh_shape, default="1x1", help="such as tp=2, dp=2,tp=2 or 2x2")
    parser.add_argument("--steps", type=int, default=20, help="the length of the schedule")
    parser.add_argument("--stop", type=int, help="end after this step")
    parser.add_argument("--batch", type=int, default=4, help="sequences in a step, over all ranks")
    parser.add_argument("--length", type=int, default=32, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", metavar="FOLDER", help="write a checkpoint at the end")
    parser.add_argument("--resume", metavar="FOLDER", help="go on from a checkpoint of any mesh")
    return parser


def main():
    parser = arguments()
    options = parser.parse_args()
    if not options.text.is_file():
        parser.error(f"{options.text} is not a file")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(options.text.read_text(encoding="utf-8"), verbose=False).input_ids)
    if len(tokens) < options.length:
        parser.error(f"{options.text} has {len(tokens)} tokens, fewer than --length {options.length}")

    mesh = hp.init_device_mesh("cpu", options.mesh, mesh_dim_names=("dp", "tp"))
    hp.manual_seed(options.seed)
    weights = cached_file(options.model, "model.safetensors")
    model = sharded_model(AutoConfig.from_pretrained(options.model), mesh, weights)
    is_quiet = hp.current_rank() not in (None, 0)
    columns = *Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[loss]}")
    with Progress(*columns, disable=is_quiet) as progress:
        task = progress.add_task("Fine-tuning", total=options.steps, loss="")
        for step, loss in train(model, mesh, tokens, options):
            progress.update(task, completed=step, loss=f"loss {loss:.4f}")
            if not is_quiet:
                progress.console.print(f"step {step:3}  loss {loss:.5f}")


if __name__ == "__main__":
    main()
