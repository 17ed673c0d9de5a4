"""``hyper-parallel export``: a checkpoint as whole tensors."""

import argparse
import sys
from pathlib import Path

from hyper_parallel.cli.arguments import Subparsers
from hyper_parallel.training.checkpoint.exporting import CONFIG, export
from hyper_parallel.training.checkpoint.sources import MODEL_FILE

_EXAMPLES = """examples:
  hyper-parallel export checkpoint/ model/ --config pretrained/   weights, config and tokenizer, for transformers
  hyper-parallel export checkpoint/ average/ --key ema            another part of the saved state"""


def register(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "export",
        help="write a checkpoint as whole tensors that transformers can load",
        description=f"Join a checkpoint's shards into OUT/{MODEL_FILE}, with one tensor in memory at a time.",
        epilog=_EXAMPLES,
    )
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="a folder that hp.save wrote, or any that hp.load reads"
    )
    parser.add_argument("out", metavar="OUT", help="the folder to write")
    parser.add_argument("--key", help='the part of the state to export (default: "model" if there is one, else all)')
    parser.add_argument(
        "--config",
        metavar="PATH",
        help=f'a {CONFIG}, or a model folder to copy the config and tokenizer from (default: the state\'s "config")',
    )
    parser.set_defaults(handler=_export)


def _export(arguments: argparse.Namespace) -> None:
    from rich.console import Console
    from rich.filesize import decimal
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("Exporting")
        entries = export(
            arguments.checkpoint,
            arguments.out,
            key=arguments.key,
            config=arguments.config,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    size = decimal(sum(entry.nbytes for entry in entries.values()))
    print(f"Wrote {len(entries)} tensors ({size}) to {Path(arguments.out, MODEL_FILE)}.")
    if not Path(arguments.out, CONFIG).exists():
        print(f"transformers also needs a {CONFIG} there: pass --config with the original model's folder.")
