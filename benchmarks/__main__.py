"""Runs each benchmark in a job of its own, mostly on two ranks of one thread each. Keep the machine otherwise idle."""

import argparse
import dataclasses
import importlib
import json
import os
import tempfile
from pathlib import Path

from benchmarks import link, report
from benchmarks.harness import RANKS, Result, world
from hyper_parallel.launch.local_job import launch

NAMES = (
    "dispatch",
    "mindspore_op",
    "mindspore_dry_run",
    "mindspore_compiling",
    "redistribution",
    "lookup",
    "routing",
    "sparse",
    "experts",
    "decoding",
    "compiling",
    "inductor",
    "dropout",
    "attention",
    "pipeline",
    "training",
    "link_data_parallel",
    "link_fully_shard",
    "estimates",
    "link_estimates",
    "fully_shard_memory",
    "plain_check",
    "scaling",
    "search",
    "pretrained",
    "checkpoints",
)
OTHER_RANKS = {"mindspore_op": 1, "mindspore_dry_run": 1, "search": 1, "pretrained": 4, "fully_shard_memory": 4}


def measured(name: str) -> list[Result]:
    if not name.startswith("link_"):
        return launched(name, [], {})
    try:
        with link.namespaces() as env:
            return launched(name, ["-m", link.__name__], env)
    except link.Unavailable as reason:
        print(f"Skipped {name}: {reason}.", end="\n\n", flush=True)
        return []


def launched(name: str, prefix: list[str], env: dict[str, str]) -> list[Result]:
    with tempfile.TemporaryDirectory() as folder:
        launch(
            OTHER_RANKS.get(name, RANKS),
            [*prefix, "-m", "benchmarks", name],
            env={"BENCH_FOLDER": folder, "OMP_NUM_THREADS": "1", **env},
        )
        results = [Result(**fields) for fields in json.loads(Path(folder, "results.json").read_text())]
    print(report.table(results), end="\n\n", flush=True)
    return results


def as_rank(name: str, folder: str) -> None:
    results = list(importlib.import_module(f"benchmarks.{name}").measure())
    if world().rank == 0:
        Path(folder, "results.json").write_text(json.dumps(list(map(dataclasses.asdict, results))))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--write", action="store_true", help="put the results of all into docs/performance.md")
    arguments = parser.parse_args()
    if set(arguments.names) - set(NAMES) or (arguments.names and arguments.write):
        parser.error(f"give some of {', '.join(NAMES)}, or --write alone")
    if "BENCH_FOLDER" in os.environ:
        as_rank(arguments.names[0], os.environ["BENCH_FOLDER"])
        return
    results = [result for name in arguments.names or NAMES for result in measured(name)]
    if arguments.write:
        report.write(results)


if __name__ == "__main__":
    main()
