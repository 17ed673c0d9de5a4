"""``hyper-parallel plan``: the best plan for a language model, or what the usual ones cost on given meshes."""

import argparse
import dataclasses
import functools
import itertools
import json
import math
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hyper_parallel.base import install_command
from hyper_parallel.base.tree import JsonObject
from hyper_parallel.cli.arguments import DTYPES, Subparsers, dtype_name, parse_mesh, parse_size, positive
from hyper_parallel.layout import DeviceMesh
from hyper_parallel.search.page import survey_page
from hyper_parallel.search.result import FoundPlan
from hyper_parallel.search.subject import Subject
from hyper_parallel.search.survey import Survey
from hyper_parallel.tools.dry_report import DryRun
from hyper_parallel.tools.dry_run import checked_bandwidths, dry_run, host_mesh
from hyper_parallel.tools.dry_tables import Comparison
from hyper_parallel.tools.machine import Machine, machine_for
from hyper_parallel.training.pipeline.schedules import NAMED

if TYPE_CHECKING:
    from hyper_parallel.hf.workload import Workload

_EXAMPLES = """\
With --devices it searches meshes and plans, and with --mesh and --memory plans alone. With --mesh alone it prices
the usual plan, in which dp splits the batch, ep the batch and routed experts, sp the sequence, tp the vocabulary,
the heads and the MLP, and pp puts the layers on the stages of a pipeline.
A training step is a forward pass, a backward pass and AdamW. No weights are downloaded.

examples:
  hyper-parallel plan config.json --devices 64 --per-node 8 --memory 80GiB --html plans.html
  hyper-parallel plan config.json --plan plan.json
  hyper-parallel plan openai-community/gpt2 --mesh dp=8 --mesh dp=2,tp=4 --batch 64 --seq 1024
  hyper-parallel plan config.json --mesh dp=128,tp=8 --batch 128 --seq 4096 --fully-shard --recompute \\
      --bandwidth dp=25,tp=300 --html plan.html
  hyper-parallel plan config.json --mesh pp=4,dp=2,tp=8 --batch 64 --seq 4096 --machine machine.json"""

_SEQ = 4096
_MOST_DEVICES = 2**16
_BY_HAND = ["fully_shard", "recompute", "inference", "schedule"]
_UNITS = {"": 1e9, "MB": 1e6, "GB": 1e9, "TB": 1e12, "GiB": 2**30, "Gb": 1e9 / 8, "Gbit": 1e9 / 8}
_BANDWIDTH = re.compile(r"(?:(\w+)\s*=\s*)?(\d+\.?\d*|\.\d+)(?:\s*([MGT]i?[Bb](?:it)?)(?:/s|ps)?)?(?:[\s,]+|$)")


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "plan",
        help="find the best plan for a model, or estimate what one costs",
        description="Find the quickest way to train a causal language model, or what a step costs, on shapes alone.",
        epilog=_EXAMPLES,
    )
    add = parser.add_argument
    add("model", metavar="MODEL_OR_CONFIG", help="a name on Hugging Face, a folder, or a config.json")
    where = parser.add_mutually_exclusive_group(required=True).add_argument
    where("--devices", type=positive, metavar="N", help="search all meshes of so many ranks")
    where("--mesh", nargs="+", action="append", help="as in dp=128,tp=8; repeat the flag to compare")
    where("--plan", type=Path, metavar="FILE", help="price a plan that a search wrote, as you have edited it")
    add("--memory", nargs="+", metavar="SIZE", help="the most that a rank may hold, as in 80GiB or 80 GB")
    add("-o", "--output", type=Path, metavar="FILE", help="for the winner (default: plan.json, or a free name)")
    add("--batch", type=positive, metavar="B", help="sequences in a step, over all ranks (default: one for each rank)")
    add("--seq", type=positive, metavar="S", help=f"tokens in a sequence (default: the model's most, up to {_SEQ})")
    add("--dtype", default="bfloat16", type=dtype_name, choices=DTYPES.values(), help="(default: bfloat16)")
    add("--fully-shard", action="store_true", help="also split parameters, gradients and optimizer state over dp")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--inference", action="store_true", help="read a prompt into the key-value cache instead of training")
    mode("--recompute", action="store_true", help="recompute each block's activations in the backward pass")
    add("--micro-batches", type=positive, metavar="M", help="of a search, or of a pipeline (default: 4 for each stage)")
    add("--schedule", type=_schedule, choices=NAMED, help="of a pipeline; interleaved has two stages on a rank")
    add("--machine", type=Path, metavar="FILE", help="what `calibrate` wrote (default: nodes of eight H100s)")
    add("--per-node", type=positive, metavar="N", help="the ranks of a node, in place of the machine's")
    add("--bandwidth", nargs="+", metavar="GB/S", help="into a rank, as in dp=25,tp=300 or dp=400Gb/s, or one for all")
    add("--html", type=Path, metavar="FILE", help="also write the report as a self-contained page")
    add("--json", action="store_true", help="print a JSON list, with a report for each mesh or plan")
    parser.set_defaults(handler=_plan)


def _plan(arguments: argparse.Namespace) -> None:
    meshes = [parse_mesh(" ".join(words)) for words in arguments.mesh or ()]
    bandwidth = arguments.bandwidth and parse_bandwidth(" ".join(arguments.bandwidth))
    machine = Machine.load(arguments.machine) if arguments.machine else Machine()
    machine = dataclasses.replace(machine, per_node=arguments.per_node or machine.per_node)
    for mesh in meshes:
        machine_for(mesh, machine, checked_bandwidths(bandwidth, mesh) or None, None)
    for path in filter(None, (arguments.html, arguments.output)):
        if not path.parent.is_dir():
            raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")
        if path.is_dir():
            raise IsADirectoryError(f"Cannot write {path}: it is a folder. Name a file.")
    if arguments.plan:
        _price_stored(arguments, machine.overridden(bandwidth))
    elif arguments.devices or arguments.memory:
        _search(arguments, meshes, machine.overridden(bandwidth))
    else:
        _compare(arguments, meshes, machine, bandwidth)


def _compare(
    arguments: argparse.Namespace,
    meshes: list[DeviceMesh],
    machine: Machine,
    bandwidth: dict[str, float] | float | None,
) -> None:
    _refuse(arguments, ["output"], "is for a search. Give --devices, or --memory with the mesh")
    for mesh in meshes:
        _check_axes(mesh)
    piped = {name: value for name in ("micro_batches", "schedule") if (value := getattr(arguments, name))}
    if piped and (arguments.inference or not any("pp" in mesh.mesh_dim_names for mesh in meshes)):
        raise ValueError("--micro-batches and --schedule are for training on a pipeline, as with --mesh pp=4,dp=2.")
    options = {name: getattr(arguments, name) for name in ("inference", "fully_shard", "recompute")}
    workload = _workload(arguments, meshes[0].size(), **options, **piped)
    runs = [dry_run(workload.build, workload.step, mesh, bandwidth=bandwidth, machine=machine) for mesh in meshes]
    _report(arguments, runs)


def _price_stored(arguments: argparse.Namespace, machine: Machine) -> None:
    _refuse(arguments, [*_BY_HAND, "micro_batches", "memory", "output"], "does not go with --plan. Edit that file")
    found = FoundPlan.load(arguments.plan)
    mesh = host_mesh(found.mesh)
    workload = _workload(arguments, mesh.size())
    subject = Subject(workload.declared(), functools.partial(workload.loss, micro_batches=found.micro_batches))
    _report(arguments, [subject.dry_run(found, mesh, machine.on(mesh))])


def _report(arguments: argparse.Namespace, runs: list[DryRun]) -> None:
    comparison = Comparison(runs, _title(arguments))
    print(json.dumps([run.to_dict() for run in runs], indent=1) if arguments.json else comparison)
    if arguments.html:
        arguments.html.write_text(comparison.page(), encoding="utf-8")


def _search(arguments: argparse.Namespace, meshes: list[DeviceMesh], machine: Machine) -> None:
    _refuse(arguments, _BY_HAND, "is for the usual plan on a given --mesh. A search trains, and chooses for itself")
    limit = parse_size(" ".join(arguments.memory)) if arguments.memory else math.inf
    if (arguments.devices or 0) > _MOST_DEVICES:
        raise ValueError(f"--devices is {arguments.devices}, and the limit is {_MOST_DEVICES}.")
    workload = _workload(arguments, arguments.devices or meshes[0].size())
    if (arguments.micro_batches or 0) > workload.batch:
        raise ValueError(f"A batch of {workload.batch} has no {arguments.micro_batches} micro-batches. Give fewer.")
    survey = Survey(workload.declared(), workload.loss, workload.batch, machine, limit, _tell)
    survey.run(meshes or arguments.devices, arguments.micro_batches)
    names = itertools.chain(["plan.json"], (f"plan-{number}.json" for number in itertools.count(2)))
    output = arguments.output or next(path for path in map(Path, names) if not path.exists())
    survey.best[0].to_json(output)
    if arguments.json:
        reports = [each.to_dict() | {"report": each.report and each.report.to_dict()} for each in survey.best]
        print(json.dumps(reports, indent=1))
    else:
        print(_title(arguments), *survey.best, sep="\n\n")
    if arguments.html:
        arguments.html.write_text(survey_page(survey, _title(arguments)), encoding="utf-8")
    _tell(f"Wrote the best plan to {output}. hp.FoundPlan.load reads it.")


def _tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _refuse(arguments: argparse.Namespace, names: list[str], reason: str) -> None:
    for name in (name for name in names if getattr(arguments, name)):
        raise ValueError(f"--{name.replace('_', '-')} {reason}.")


def _workload(arguments: argparse.Namespace, ranks: int, **options: Any) -> "Workload":
    """Fills in the defaults of `batch` and `seq`."""
    settings = read_settings(arguments.model)
    try:
        from hyper_parallel.hf.configs import model_config
        from hyper_parallel.hf.workload import Workload
    except ModuleNotFoundError as error:
        raise ImportError(
            f"Planning a model needs PyTorch and transformers ({error}). Run {install_command('plan')}."
        ) from error
    config = model_config(settings)
    arguments.batch = arguments.batch or ranks
    arguments.seq = arguments.seq or min(getattr(config, "max_position_embeddings", None) or _SEQ, _SEQ)
    return Workload(config, arguments.batch, arguments.seq, arguments.dtype, **options)


def _check_axes(mesh: DeviceMesh) -> None:
    for name in (name for name in mesh.mesh_dim_names if name not in ("pp", "dp", "ep", "sp", "tp")):
        raise ValueError(
            f"The mesh has an axis {name}. Use dp for the batch, ep for experts, sp for the sequence, tp for layers, "
            "pp for stages."
        )


def _title(arguments: argparse.Namespace) -> str:
    extras = ", fully sharded" * arguments.fully_shard + ", with recomputation" * arguments.recompute
    step = "inference" if arguments.inference else "a training step"
    return f"{arguments.model}: {step} on {arguments.batch} x {arguments.seq} tokens in {arguments.dtype}{extras}"


def _schedule(text: str) -> str:
    return re.sub("[- ]", "_", text.lower())


def parse_bandwidth(text: str) -> dict[str, float] | float:
    """Bytes a second, for each axis or for all. A bare number is in GB/s."""
    found = _BANDWIDTH.findall(text.strip())
    names = [name for name, _, _ in found]
    is_whole = found and not _BANDWIDTH.sub("", text.strip()) and all(unit in _UNITS for _, _, unit in found)
    if not is_whole or len(set(names)) < len(names) or ("" in names and len(names) > 1):
        raise ValueError(f"Cannot read the bandwidth {text!r}. Write GB/s as in dp=25,tp=300, or a unit: dp=400Gb/s.")
    rates = {name: float(number) * _UNITS[unit] for name, number, unit in found}
    return rates.get("", rates)


def read_settings(model: str) -> JsonObject:
    """The contents of a model's config.json."""
    path = Path(model).expanduser()
    if path.is_dir():
        path /= "config.json"
    elif not path.exists() and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model) and path.suffix != ".json":
        path = _downloaded(model)
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}. Give a config.json, its folder, or a name on Hugging Face.")
    try:
        settings = json.loads(path.read_bytes())  # which knows the encodings that editors save in
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}.") from error
    if not isinstance(settings, dict):
        raise ValueError(f"{path} holds a {type(settings).__name__}, but a config.json holds one object.")
    return settings


def _downloaded(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(name, "config.json"))
    except ImportError as error:
        raise ImportError(f"Fetching {name} needs huggingface_hub. Run {install_command('plan')}.") from error
    except Exception as error:  # its HTTP client raises types of its own
        raise OSError(
            f"{name} is no file or folder, and Hugging Face did not give its config.json ({type(error).__name__}). "
            "Check the name, log in if the model is gated, or give the file."
        ) from error
