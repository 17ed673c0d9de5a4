"""``hyper-parallel demo``: text from a pretrained GPT-2, sharded on MindSpore."""

import argparse
import importlib.util
import json
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from hyper_parallel.base import install_command
from hyper_parallel.base.display import readable_mesh
from hyper_parallel.base.tree import JsonObject
from hyper_parallel.cli.arguments import Subparsers, parse_mesh
from hyper_parallel.demo import files
from hyper_parallel.launch.local_job import launch
from hyper_parallel.layout import current_rank

if TYPE_CHECKING:
    from tokenizers import Tokenizer


MODEL = "distilbert/distilgpt2"
PROMPT = "The quick brown fox jumps over the lazy dog because"

_EXAMPLES = """examples:
  hyper-parallel demo
  hyper-parallel demo --mesh dp=2,tp=2 --processes
  hyper-parallel demo --mesh tp=5 --prompt "Once upon a time" --new-tokens 30 --json

tp splits the vocabulary, the heads and the MLP. dp replicates the model, and each replica gets the prompt."""


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "demo",
        help="generate text with a sharded GPT-2",
        description="Shard a plain MindSpore GPT-2 by a plan, generate text, and compare with the unsharded model.",
        epilog=_EXAMPLES,
    )
    add = parser.add_argument
    add("--mesh", nargs="+", default=["dp=2,tp=2"], help="sizes of the axes dp and tp (default: dp=2,tp=2)")
    add("--processes", action="store_true", help="start a process for each rank instead of simulating them")
    add("--prompt", default=PROMPT, metavar="TEXT", help="the text to continue")
    add("--new-tokens", type=int, default=12, metavar="N", help="how many tokens to generate (default: 12)")
    add("--model", default=MODEL, metavar="NAME_OR_FOLDER", help=f"on Hugging Face or on disk (default: {MODEL})")
    add("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(handler=_run)


def _run(arguments: argparse.Namespace) -> None:
    mesh = _axis_sizes(" ".join(arguments.mesh))
    if arguments.new_tokens < 0:
        raise ValueError(f"--new-tokens is {arguments.new_tokens}. Give a number that is not negative.")
    _check_installed()
    _progress(arguments, f"Loading {arguments.model}")
    folder = files.find_model(arguments.model)
    tokenizer = files.read_tokenizer(folder)
    prompt = _encoded(tokenizer, arguments.prompt, arguments.new_tokens, files.read_config(folder))
    ranks = mesh["dp"] * mesh["tp"]
    _progress(arguments, f"Running it on {_ranks(ranks, arguments.processes)}, then whole")

    job = {"folder": str(folder), "prompt": prompt, "new_tokens": arguments.new_tokens, **mesh}
    figures = _on_processes(job, ranks) if arguments.processes else _in_this_process(job)
    if figures is not None:
        settings = {"model": arguments.model, "mesh": mesh, "processes": arguments.processes or current_rank() == 0}
        report = {**settings, "prompt": arguments.prompt, "text": tokenizer.decode(figures["tokens"], False), **figures}
        print(json.dumps(report) if arguments.json else _described(report))


def _axis_sizes(text: str) -> dict[str, int]:
    mesh = parse_mesh(text)
    sizes = dict(zip(mesh.mesh_dim_names, mesh.shape))
    unknown = [name for name in sizes if name not in ("dp", "tp")]
    if unknown:
        raise ValueError(f"The demo has no use for the axis {unknown[0]} of {text!r}. Use dp, tp or both: dp=2,tp=2.")
    return {"dp": 1, "tp": 1, **sizes}


def _check_installed() -> None:
    missing = [name for name in ("mindspore", "tokenizers", "huggingface_hub") if not importlib.util.find_spec(name)]
    if missing:
        raise ImportError(f"The demo needs {' and '.join(missing)}. Run {install_command('demo')}.")


def _progress(arguments: argparse.Namespace, message: str) -> None:
    if not arguments.json and not current_rank():
        print(f"{message} ...", file=sys.stderr)


def _encoded(tokenizer: "Tokenizer", text: str, new_tokens: int, config: files.Config) -> list[int]:
    ids: list[int] = tokenizer.encode(text.encode(errors="replace").decode()).ids
    if not ids:
        raise ValueError("The prompt is empty. Give --prompt some text to continue.")
    if len(ids) + new_tokens > config.positions:
        raise ValueError(
            f"The prompt's {len(ids)} tokens and {new_tokens} new ones exceed the model's {config.positions} "
            "positions. Shorten --prompt or lower --new-tokens."
        )
    if max(ids) >= config.vocabulary:
        raise ValueError(
            f"The tokenizer gives the token {max(ids)}, but the model has only {config.vocabulary}. Save the model "
            "with its own tokenizer."
        )
    return ids


def _in_this_process(job: JsonObject) -> JsonObject | None:
    from hyper_parallel.demo.measure import measure

    return measure(**job)


def _on_processes(job: JsonObject, ranks: int) -> JsonObject:
    with tempfile.TemporaryDirectory() as folder:
        request, report = Path(folder, "job.json"), Path(folder, "report.json")
        request.write_text(json.dumps(job))
        # Whatever the ranks print goes to stderr, so that stdout holds the report alone.
        launch(ranks, ["-m", "hyper_parallel.demo.measure", str(request), str(report)], stdout=sys.__stderr__)
        return json.loads(report.read_text())


def _ranks(count: int, processes: bool) -> str:
    return f"{count} {'process' if processes else 'simulated rank'}{('es' if processes else 's') * (count > 1)}"


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e6:.1f} MB" if nbytes >= 1e6 else f"{nbytes / 1e3:.1f} kB"


def _described(report: JsonObject) -> str:
    plain, held = report["unsharded"], report["weight_bytes"]
    mesh = readable_mesh(report["mesh"])
    agreement = "the same tokens" if report["tokens"] == plain["tokens"] else f"other tokens than {plain['tokens']}"
    loss = "needs two tokens" if report["loss"] is None else f"{report['loss']:.4f} (unsharded {plain['loss']:.4f})"
    rows = {
        "mesh": [f"{mesh} on {_ranks(len(held), report['processes'])}"],
        "new tokens": [" ".join(map(str, report["tokens"])) or "none"],
        "loss on the prompt": [loss],
        "against unsharded": [f"{agreement}; logits differ by at most {report['max_logit_difference']:.1e}"],
        "weights": [
            f"rank {rank}: {_size(nbytes)} ({nbytes / plain['weight_bytes']:.0%} of {_size(plain['weight_bytes'])})"
            for rank, nbytes in enumerate(held)
        ],
        "one forward pass": [
            f"{each['count']} x {each['kind']} over {', '.join(each['axes'])}: {_size(each['bytes'])} received"
            for each in report["collectives"]
        ]
        or ["no collectives"],
        "fallbacks": [", ".join(report["fallbacks"]) or "none"],
    }
    table = [f"{'' if i else label:<20}{line}" for label, lines in rows.items() for i, line in enumerate(lines)]
    return "\n".join([(report["prompt"] + report["text"]).rstrip(), "", *table])
