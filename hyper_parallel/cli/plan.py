"""``hyper-parallel plan``: what a step of a language model would cost on each of several meshes."""

import argparse
import dataclasses
import json
import re
from pathlib import Path

from hyper_parallel.base import install_command
from hyper_parallel.base.tree import JsonObject
from hyper_parallel.cli.arguments import DTYPES, Subparsers, dtype_name, parse_mesh, positive
from hyper_parallel.layout import DeviceMesh
from hyper_parallel.tools.dry_run import checked_bandwidths, dry_run
from hyper_parallel.tools.dry_tables import Comparison
from hyper_parallel.tools.machine import Machine, machine_for
from hyper_parallel.training.pipeline.schedules import NAMED

_EXAMPLES = """\
dp splits the batch, ep the batch and routed experts, sp the sequence, and tp the vocabulary, the heads and the MLP.
pp puts the layers on the stages of a pipeline.
A training step is a forward pass, a backward pass and AdamW. No weights are downloaded.

examples:
  hyper-parallel plan openai-community/gpt2 --mesh dp=8 --mesh dp=2,tp=4 --batch 64 --seq 1024
  hyper-parallel plan config.json --mesh dp=128,tp=8 --batch 128 --seq 4096 --fully-shard --recompute \\
      --bandwidth dp=25,tp=300 --html plan.html
  hyper-parallel plan config.json --mesh pp=4,dp=2,tp=8 --batch 64 --seq 4096 --machine machine.json"""

_UNITS = {"": 1e9, "MB": 1e6, "GB": 1e9, "TB": 1e12, "GiB": 2**30, "Gb": 1e9 / 8, "Gbit": 1e9 / 8}
_BANDWIDTH = re.compile(r"(?:(\w+)\s*=\s*)?(\d+\.?\d*|\.\d+)(?:\s*([MGT]i?[Bb](?:it)?)(?:/s|ps)?)?(?:[\s,]+|$)")


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "plan",
        help="estimate a model's memory, communication and time on a mesh",
        description="Run one step of a causal language model with shapes only, as one rank, and report what it costs.",
        epilog=_EXAMPLES,
    )
    add = parser.add_argument
    add("model", metavar="MODEL_OR_CONFIG", help="a name on Hugging Face, a folder, or a config.json")
    add("--mesh", required=True, nargs="+", action="append", help="as in dp=128,tp=8; repeat the flag to compare")
    add("--batch", required=True, type=positive, metavar="B", help="sequences in a step, over all ranks")
    add("--seq", required=True, type=positive, metavar="S", help="tokens in a sequence")
    add("--dtype", default="bfloat16", type=dtype_name, choices=DTYPES.values(), help="(default: bfloat16)")
    add("--fully-shard", action="store_true", help="also split parameters, gradients and optimizer state over dp")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--inference", action="store_true", help="read a prompt into the key-value cache instead of training")
    mode("--recompute", action="store_true", help="recompute each block's activations in the backward pass")
    add("--micro-batches", type=positive, metavar="M", help="of a pipeline (default: four for each rank along pp)")
    add("--schedule", type=_schedule, choices=NAMED, help="of a pipeline; interleaved has two stages on a rank")
    add("--machine", type=Path, metavar="FILE", help="what `calibrate` wrote (default: nodes of eight H100s)")
    add("--per-node", type=positive, metavar="N", help="the ranks of a node, in place of the machine's")
    add("--bandwidth", nargs="+", metavar="GB/S", help="into a rank, as in dp=25,tp=300 or dp=400Gb/s, or one for all")
    add("--html", type=Path, metavar="FILE", help="also write the report as a self-contained page")
    add("--json", action="store_true", help="print a JSON list, with a report for each mesh")
    parser.set_defaults(handler=_plan)


def _plan(arguments: argparse.Namespace) -> None:
    meshes = [parse_mesh(" ".join(words)) for words in arguments.mesh]
    bandwidth = arguments.bandwidth and parse_bandwidth(" ".join(arguments.bandwidth))
    machine = Machine.load(arguments.machine) if arguments.machine else Machine()
    machine = dataclasses.replace(machine, per_node=arguments.per_node or machine.per_node)
    for mesh in meshes:
        _check_axes(mesh)
        machine_for(mesh, machine, checked_bandwidths(bandwidth, mesh) or None, None)
    piped = {name: value for name in ("micro_batches", "schedule") if (value := getattr(arguments, name))}
    if piped and (arguments.inference or not any("pp" in mesh.mesh_dim_names for mesh in meshes)):
        raise ValueError("--micro-batches and --schedule are for training on a pipeline, as with --mesh pp=4,dp=2.")
    if arguments.html and not arguments.html.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {arguments.html}: there is no folder {arguments.html.parent}.")
    settings = read_settings(arguments.model)
    try:
        from hyper_parallel.hf.configs import model_config
        from hyper_parallel.hf.workload import Workload
    except ModuleNotFoundError as error:
        raise ImportError(
            f"Planning a model needs PyTorch and transformers ({error}). Run {install_command('plan')}."
        ) from error
    options = {name: getattr(arguments, name) for name in ("dtype", "inference", "fully_shard", "recompute")}
    workload = Workload(model_config(settings), arguments.batch, arguments.seq, **options, **piped)
    runs = [dry_run(workload.build, workload.step, mesh, bandwidth=bandwidth, machine=machine) for mesh in meshes]
    comparison = Comparison(runs, _title(arguments))
    print(json.dumps([run.to_dict() for run in runs], indent=1) if arguments.json else comparison)
    if arguments.html:
        arguments.html.write_text(comparison.page(), encoding="utf-8")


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
