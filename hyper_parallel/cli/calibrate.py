"""``hyper-parallel calibrate``: measures a job's kernels and links, for the time of a step in dry runs."""

import argparse
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path

from hyper_parallel.base import install_command
from hyper_parallel.base.display import readable_seconds
from hyper_parallel.cli.arguments import DTYPES, Subparsers, dtype_name, parse_mesh, positive
from hyper_parallel.launch.launchers import find_launcher
from hyper_parallel.launch.local_job import RUNNER, launch
from hyper_parallel.launch.world import current_transport
from hyper_parallel.layout import DeviceMesh, current_rank
from hyper_parallel.tensor.distribute import init_device_mesh
from hyper_parallel.tools.calibration import calibrate, node_mesh
from hyper_parallel.tools.machine import KINDS, Machine

_EXAMPLES = """\
Run it as you run the job, on idle machines. Without a launcher it starts local ranks itself.

examples:
  hyper-parallel calibrate -n 4 -o machine.json
  torchrun --nnodes 2 --nproc-per-node 8 ... -m hyper_parallel calibrate --device cuda
  mpiexec -n 8 hyper-parallel calibrate --mesh dp=4,tp=2 --framework mindspore
  hyper-parallel plan config.json --mesh dp=2,tp=8 --batch 16 --seq 4096 --machine machine.json"""

_FRAMEWORKS = ("torch", "mindspore")


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "calibrate",
        help="measure a job's kernels and links, for estimates of a step's time",
        description="Measure the speed of a job's kernels and links, and write it for hp.Machine and `plan --machine`.",
        epilog=_EXAMPLES,
    )
    add = parser.add_argument
    add("-o", "--output", type=Path, default=Path("machine.json"), metavar="FILE", help="(default: machine.json)")
    add("-n", "--ranks", type=positive, metavar="N", help="how many local ranks to start (default: the mesh's, or 2)")
    links = parser.add_mutually_exclusive_group().add_argument
    links("--mesh", nargs="+", help="measure along each axis, as in dp=4,tp=2, and not within and between nodes")
    links("--per-node", type=positive, metavar="N", help="the ranks of a node (default: by their host names)")
    add("--framework", type=str.lower, choices=_FRAMEWORKS, help="(default: the first that is installed)")
    add("--device", default="cpu", help="cpu, cuda or npu (default: cpu)")
    add("--dtype", type=dtype_name, choices=DTYPES.values(), help="(default: float32 on cpu, and else bfloat16)")
    parser.set_defaults(handler=_calibrate)


def _calibrate(arguments: argparse.Namespace) -> None:
    asked = arguments.mesh and parse_mesh(" ".join(arguments.mesh))
    device = DeviceMesh((1,), ("rank",), device_type=arguments.device).device_type
    framework, dtype = (
        _framework(arguments.framework),
        arguments.dtype or ("float32" if device == "cpu" else "bfloat16"),
    )
    is_launched, output = find_launcher() is not None, arguments.output.expanduser()
    ranks = (current_transport().world_size or 1) if is_launched else arguments.ranks or (asked.size() if asked else 2)
    _check_ranks(ranks, arguments, asked)
    if not current_rank() and (output.is_dir() or not output.parent.is_dir()):
        raise OSError(f"Cannot write {output}. Name a file in a folder that exists.")
    if not is_launched:
        links = ["--mesh", *arguments.mesh] if asked else ["--per-node", str(arguments.per_node or ranks)]
        options = [f"--output={output}", "--framework", framework, "--device", device, "--dtype", dtype, *links]
        _progress(f"Starting {ranks} ranks")
        launch(ranks, [RUNNER, "-m", "hyper_parallel", "calibrate", *options])
        return
    if asked:
        mesh = init_device_mesh(device, asked.shape, mesh_dim_names=asked.mesh_dim_names)
    else:
        mesh = node_mesh(device, arguments.per_node)
    machine = calibrate(mesh, framework, dtype, _progress)
    if not current_rank():
        machine.to_json(output)
        print(f"{ranks} ranks of {framework} on {device}, in {dtype}\n{described(machine)}\nWrote {output}.")


def _framework(name: str | None) -> str:
    wanted = [name] if name else _FRAMEWORKS
    for each in filter(importlib.util.find_spec, wanted):
        return each
    raise ImportError(f"Calibrating needs {' or '.join(wanted)}. Run {install_command(wanted[0])}.")


def _check_ranks(ranks: int, arguments: argparse.Namespace, mesh: DeviceMesh | None) -> None:
    if ranks < 2:
        raise ValueError("One rank has no link to measure. Start at least two.")
    if arguments.ranks not in (None, ranks):
        raise ValueError(f"The launcher started {ranks} ranks, but -n is {arguments.ranks}. Leave -n out.")
    if mesh and mesh.size() != ranks:
        raise ValueError(f"{mesh} has {mesh.size()} ranks, but the job has {ranks}. Make them the same.")
    if ranks % (arguments.per_node or 1):
        raise ValueError(
            f"{ranks} ranks do not fill nodes of {arguments.per_node}. Give a --per-node that divides them."
        )


def _progress(message: str) -> None:
    if not current_rank():
        print(f"{message} ...", file=sys.stderr, flush=True)


def described(machine: Machine) -> str:
    host = {
        "a kernel": machine.kernel_overhead,
        "an op": machine.op_overhead,
        "a collective": machine.collective_overhead,
    }
    rows = {
        "matrix products": f"{machine.flops / 1e9:,.1f} GFLOP/s",
        "memory": f"{machine.memory_bandwidth / 1e9:,.1f} GB/s",
        "host time": ", ".join(f"{readable_seconds(seconds)} {each}" for each, seconds in host.items()),
    }
    for link in machine.bandwidth if isinstance(machine.bandwidth, Mapping) else ():
        rates = ", ".join(f"{kind} {machine.bandwidth_along(kind, [link]) / 1e9:,.3g}" for kind in KINDS)
        latency, overlap = readable_seconds(machine.latency_along([link])), machine.overlap_along([link])
        rows[f"links of {link}"] = f"{rates} GB/s; latency {latency}; overlap {overlap:.0%}"
    width = max(map(len, rows))
    return "\n".join(f"  {label:<{width}}  {text}" for label, text in rows.items())
