"""Fine-tunes a pretrained language model on a text file, saves it, and generates from the saved folder.

python examples/finetune_hf.py --mesh dp=2,tp=2                                       # simulated
hyper-parallel run -n 2 examples/finetune_hf.py my.txt --mesh tp=2 --lora 8           # two processes
hyper-parallel run -n 2 examples/finetune_hf.py --mesh pp=2 --micro-batches 4         # two stages

The losses are the same on every mesh, and --resume goes on from the last checkpoint of any other.
"""

import argparse
import re
from pathlib import Path

import torch
import transformers

import hyper_parallel as hp


def mesh_sizes(text):
    """``dp=2,tp=2`` as a dict."""
    parts = [re.fullmatch(r"(dp|pp|sp|tp|ep)=([1-9]\d*)", part) for part in text.replace(" ", "").split(",")]
    if not all(parts) or len({part[1] for part in parts}) < len(parts):
        raise argparse.ArgumentTypeError(f"{text!r} is no mesh of the axes dp, pp, sp, tp and ep, such as dp=2,tp=2")
    return {part[1]: int(part[2]) for part in parts}


def positive(text):
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, default=Path(__file__).with_name("corpus.txt"))
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal language model's name or folder")
    parser.add_argument("--mesh", type=mesh_sizes, default="dp=1", help="such as tp=2, dp=2,tp=2, pp=2, sp=2 or ep=4")
    parser.add_argument("--lora", type=positive, metavar="RANK", help="train adapters of this rank, not the weights")
    parser.add_argument("--output", default="finetuned", metavar="FOLDER", help="default: %(default)s")
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--batch", type=positive, default=4, help="sequences in a step, over all ranks")
    parser.add_argument("--micro-batches", type=positive, default=1, help="parts of a batch; pp wants several")
    parser.add_argument("--length", type=positive, default=64, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, help="default: 1e-4, and 1e-3 with --lora")
    parser.add_argument("--save-every", type=positive, default=500, metavar="STEPS", help="between checkpoints")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint in --output")
    parser.add_argument("--prompt", help="default: the first words of the text")
    return parser


def read_text(path):
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 at byte {error.start}. Save it as UTF-8.") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, as UTF-16 does. Save it as UTF-8.")
    return text


def sequences(text, tokenizer, length):
    """The text in pieces of `length` tokens. A last piece of one token has nothing to predict."""
    tokens = tokenizer(text, verbose=False).input_ids
    pieces = [tokens[start : start + length] for start in range(0, len(tokens), length)]
    rows = [{"input_ids": piece, "labels": piece} for piece in pieces if len(piece) > 1]
    if not rows:
        raise ValueError(f"The text has {len(tokens)} tokens and --length is {length}, but both must be at least 2.")
    return rows


def sharded_model(options):
    """Each rank reads only its own slices of the weights."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = hp.init_device_mesh(device, tuple(options.mesh.values()), mesh_dim_names=tuple(options.mesh))
    axes = {"fully_shard" if axis == "dp" else axis: axis for axis in options.mesh}  # such as tp="tp"
    model = hp.hf.from_pretrained(options.model, mesh, **axes, dtype=torch.float32)
    if options.lora:
        import peft

        hp.manual_seed(0)  # of the adapters' first values
        adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=options.lora, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)
    return model


def finetune(rows, tokenizer, options):
    args = transformers.TrainingArguments(
        options.output,
        max_steps=options.steps,
        learning_rate=options.lr or (1e-3 if options.lora else 1e-4),
        gradient_accumulation_steps=options.micro_batches,
        per_device_train_batch_size=options.batch // options.micro_batches,
        accelerator_config={"split_batches": True},  # which makes that the size over all ranks
        logging_steps=max(options.steps // 20, 1),
        save_steps=options.save_every,
        save_total_limit=1,
        use_cpu=not torch.cuda.is_available(),
    )
    padding = transformers.DataCollatorForSeq2Seq(tokenizer)  # it pads labels with -100, which the loss ignores
    trainer = hp.hf.Trainer(sharded_model(options), args, padding, rows, processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=options.resume)
    trainer.save_model()
    return trainer


def generate(folder, prompt):
    """With `transformers` alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=32, do_sample=False)
    return tokenizer.decode(tokens[0], skip_special_tokens=True)


def main(argv=None):
    parser = arguments()
    options = parser.parse_args(argv)
    if options.batch % options.micro_batches:
        parser.error(f"--batch is {options.batch}, which --micro-batches {options.micro_batches} does not divide.")
    try:
        text = read_text(options.text)
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, padding_side="right")
        rows = sequences(text, tokenizer, options.length)
        limit = getattr(transformers.AutoConfig.from_pretrained(options.model), "max_position_embeddings", None)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if limit and options.length > limit:
        parser.error(f"--length is {options.length}, but {options.model} takes at most {limit} tokens.")
    other = Path(options.output, "config.json" if options.lora else "adapter_config.json")
    if other.exists():
        parser.error(f"{other} is from a run with{'out' * bool(options.lora)} --lora. Give another --output.")
    if options.resume and not any(Path(options.output).glob("checkpoint-*")):
        parser.error(f"{options.output} holds no checkpoint. Leave out --resume, or give another --output.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if finetune(rows, tokenizer, options).is_world_process_zero():
        print(f"Saved to {options.output}. From there:")
        print(generate(options.output, options.prompt or " ".join(text.split()[:4])))


if __name__ == "__main__":
    main()
