"""Loads every causal language model of transformers that declares a plan onto a mesh, and compares it with one device.

    python -m tests.conformance.causal_lms [--derived] [--sp N] [PATTERN ...]

It exits with 1 if any model is wrong, or if fewer than 95% are right with no fallback.
"""

import argparse
import contextlib
import fnmatch
import re
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM

import hyper_parallel as hp
from tests.conformance.tiny_models import VOCABULARY, declares_a_plan, model_types, tiny_config
from tests.training.checkpoint.support import from_rank_0

GATE = 0.95  # the share of models that must be right with no fallback
MOST_PARAMETERS = 2_000_000


class Wrong(Exception):
    """A result differs from that of one device."""


@dataclass
class Outcome:
    name: str
    verdict: str = "right"  # or "wrong", "refused" (with an error), "unbuilt" (not tiny, or fails on one device)
    reason: str = ""
    fallbacks: set = field(default_factory=set)

    @property
    def passes(self):
        return self.verdict == "right" and not self.fallbacks


def batch():
    """Three rows, of which one is padded on the left."""
    tokens = torch.randint(2, VOCABULARY, (3, 7), generator=torch.Generator().manual_seed(0))
    tokens[1, :2] = 0
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long()}


def write_tiny(kind, folder):
    """Every weight gets noise, since zeros and ones would hide a part that lies on the wrong rank."""
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(tiny_config(kind)).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(kind), dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)


def opened(folder):
    return AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def results(model, inputs):
    """Yields the name of each step before it runs, and then what it gave."""
    yield "forward"
    mask = inputs["attention_mask"] > 0
    labels = inputs["input_ids"].masked_fill(~mask | ~mask.roll(1, 1), -100)  # padding predicts nothing
    output = model(**inputs, labels=labels, use_cache=False)
    yield {"logits": output.logits * mask[..., None], "loss": output.loss}
    yield "backward"
    output.loss.backward()
    yield {name: torch.zeros(x.shape) if x.grad is None else x.grad for name, x in model.named_parameters()}
    yield "generate"
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    generated = model.generate(**inputs, min_new_tokens=3, max_new_tokens=3, **options)
    yield {"tokens": generated.sequences, "logits": torch.stack(generated.logits)}


def compare(found, expected, tolerance=1e-3):
    """Each tensor to within `tolerance` of its largest value. A gradient that is all rounding has the others' scale."""
    if found.keys() != expected.keys():
        raise Wrong(f"{sorted(found.keys() ^ expected.keys())} are on one side only")
    largest = {name: x.detach().nan_to_num(0, 0, 0).abs().max().item() for name, x in expected.items() if x.numel()}
    for name, wanted in expected.items():
        whole = found[name].full_tensor() if isinstance(found[name], hp.DTensor) else found[name]
        scale = max(largest.get(name, 0), 1e-3 * max(largest.values())) if wanted.is_floating_point() else 0
        try:
            torch.testing.assert_close(whole.detach(), wanted.detach(), rtol=0, atol=tolerance * scale)
        except AssertionError as error:
            raise Wrong(f"{name}: {error}") from None


def check(kind, folder, mesh=None):
    """Batch rows and routed experts are split over the mesh's "dp", layers over its "tp", and tokens over any "sp"."""
    mesh = mesh or hp.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    source, saved, step = Path(folder, kind), Path(folder, f"{kind}-saved"), "load"
    try:
        from_rank_0(None if hp.current_rank() else write_tiny(kind, source))  # the others wait
        plain = opened(source)
        expected = list(results(plain, batch()))[1::2]
    except Exception as error:
        return Outcome(kind, "unbuilt", _in_a_line(error))
    has_experts = any(hasattr(layer, "is_transposed") for layer in plain.modules())
    try:
        with hp.trace() as trace:
            sp = "sp" if "sp" in mesh.mesh_dim_names else None
            model = hp.hf.from_pretrained(source, mesh, tp="tp", ep="dp" if has_experts else None, sp=sp)
            if not any(x.layout.sharded_axes for name, x in model.named_parameters() if re.search(r"\.\d+\.", name)):
                raise ValueError("the plan splits nothing in any block")
            rows = hp.Layout.from_device_mesh(mesh)("dp", None)
            steps = results(model, {name: hp.distribute_tensor(x, rows) for name, x in batch().items()})
            for step, wanted in zip(steps, expected):  # noqa: B007
                compare(next(steps), wanted)
            step = "save"
            model.save_pretrained(saved)
        compare(opened(saved).state_dict(), plain.state_dict(), tolerance=0)
    except Exception as error:
        return Outcome(kind, "wrong" if isinstance(error, Wrong) else "refused", f"{step}: {_in_a_line(error)}")
    return Outcome(kind, fallbacks=set(trace.fallbacks))


def _in_a_line(error):
    frames = [each for each in traceback.extract_tb(error.__traceback__) if "/transformers/" in each.filename]
    place = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}{place}"


@contextlib.contextmanager
def quiet():
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        transformers.logging.enable_progress_bar()


def passes(outcomes):
    tried = [each for each in outcomes if each.verdict != "unbuilt"]
    enough = sum(each.passes for each in tried) >= GATE * max(len(tried), 1)
    return enough and all(each.verdict != "wrong" for each in tried)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="model types to run, such as 'qwen*'")
    parser.add_argument("--derived", action="store_true", help="run the models that declare no plan instead")
    parser.add_argument("--sp", type=int, metavar="N", help="also split the sequence over so many ranks")
    options = parser.parse_args(arguments)
    mesh = options.sp and hp.init_device_mesh("cpu", (2, options.sp, 2), mesh_dim_names=("dp", "sp", "tp"))
    outcomes = []
    with quiet():
        named = [kind for kind in model_types() if any(fnmatch.fnmatch(kind, each) for each in options.patterns)]
        kinds = [kind for kind in named if declares_a_plan(kind) != options.derived]
        if not kinds:
            parser.error(f"no model of this kind matches {' '.join(options.patterns)}")
        for kind in kinds:
            with tempfile.TemporaryDirectory() as folder:
                outcomes.append(outcome := check(kind, folder, mesh))
            if not outcome.passes:
                reason = outcome.reason or f"used the fallback for {', '.join(sorted(outcome.fallbacks))}"
                print(f"{outcome.verdict:8}{kind}: {reason}", flush=True)
    counts, passed = Counter(each.verdict for each in outcomes), sum(each.passes for each in outcomes)
    tried = len(outcomes) - counts["unbuilt"]
    print(
        f"{tried} models: {counts['right']} right, {counts['refused']} refused, {counts['wrong']} wrong. "
        f"{passed} ({passed / max(tried, 1):.1%}) were right with no fallback. "
        f"{counts['unbuilt']} more cannot be built tiny or fail on one device."
    )
    return int(not passes(outcomes))


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(main())
