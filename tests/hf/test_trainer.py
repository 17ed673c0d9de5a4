"""`hp.hf.Trainer` against the plain `Trainer` on one device, on rows of unequal lengths that divide by nothing."""

import contextlib
import functools
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.tensor import Why, share_values
from tests.support.frameworks import Lazy, to_numpy, torch
from tests.support.processes import Ranks
from tests.support.sweeps import EXHAUSTIVE

data = Lazy("torch.utils.data")
ONE_STEP = {"max_steps": 1}
BATCH = 4  # rows over all ranks
SIZES = {"vocab_size": 11, "hidden_size": 12, "intermediate_size": 8, "num_attention_heads": 3, "num_hidden_layers": 1}


def rows(count, seed=0):
    rng = np.random.default_rng(seed)
    return [{"input_ids": rng.integers(1, 11, rng.integers(2, 8)).tolist()} for _ in range(count)]


def padded(examples):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each["input_ids"]) for each in examples], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def stream(count):
    class Stream(data.IterableDataset):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(rows(count, seed=getattr(self, "epoch", 0)))

    return Stream()


def llama(lora=False, dropout=0.0):
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, attention_dropout=dropout, initializer_range=0.3)
    model = transformers.LlamaForCausalLM(config)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"]))
    return model


def sharded(model, **sizes):
    mesh = hp.init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    plan = (
        hp.hf.plan(model, **{axis: axis for axis in ("tp", "ep") if axis in sizes}) if {"tp", "ep"} & {*sizes} else {}
    )
    return hp.fully_shard(model, mesh, "dp", plan=plan) if "dp" in sizes else hp.shard_module(model, mesh, plan)


def trainer(folder, mesh=None, *, model=None, batch=BATCH, lora=False, dropout=0.0, given=None, **settings):
    """The plain `Trainer` without a `mesh`. `given` goes to the trainer, and `settings` to its arguments."""
    import transformers

    own = batch // (mesh or {}).get("dp", 1)
    sizes = {"per_device_train_batch_size": own, "per_device_eval_batch_size": own, "gradient_accumulation_steps": 2}
    steps = {"num_train_epochs": 2, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    optimizer = {"learning_rate": 0.02, "adam_epsilon": 1e-4, "max_grad_norm": 0.5, "weight_decay": 0.1}
    args = transformers.TrainingArguments(str(folder), use_cpu=True, **sizes | steps | optimizer | settings)
    given = {"data_collator": padded, "train_dataset": rows(9), "eval_dataset": rows(5, 1)} | (given or {})
    model = model or llama(lora, dropout)
    if mesh is None:
        return transformers.Trainer(model, args, **given)
    return hp.hf.Trainer(sharded(model, **mesh), args, **given)


def outcome(trainer, **options):
    """The weights after training, and what was logged, but for times and what a resumed run counts anew."""
    trainer.train(**options)
    logged = {
        f"{name} at {entry['step']}": value
        for entry in trainer.state.log_history
        for name, value in entry.items()
        if not name.endswith(("runtime", "per_second", "_time", "train_loss", "flos", "epoch"))
    }
    return {name: to_numpy(value) for name, value in trainer.model.state_dict().items()} | logged


def assert_same(actual, expected, tolerance=2e-5):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=tolerance, atol=tolerance, err_msg=name)


@functools.cache
def one_device(**settings):
    with tempfile.TemporaryDirectory() as folder:
        return outcome(trainer(folder, **settings))


def test_training_logs_and_ends_as_on_one_device(tmp_path):
    settings = {"include_num_input_tokens_seen": "non_padding", "eval_strategy": "epoch"}
    expected = one_device(**settings)
    assert expected["grad_norm at 1"] > 0.5 and expected["loss at 3"] < expected["loss at 1"]
    assert_same(outcome(trainer(tmp_path, {"dp": 2, "tp": 2} if EXHAUSTIVE else {"dp": 2}, **settings)), expected)


SETTINGS = {
    "by length": {"train_sampling_strategy": "group_by_length", "dataloader_drop_last": True},
    "recomputed": {"gradient_checkpointing": True},
    "smoothed labels": {"label_smoothing_factor": 0.1, "data_seed": 3},
    "adafactor": {"optim": "adafactor"},
    "workers": {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
    "LoRA": {"lora": True},
}


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing` is deprecated")
@pytest.mark.parametrize("name", SETTINGS if EXHAUSTIVE else list(SETTINGS)[:1])
def test_arguments_mean_what_they_do_on_one_device(name, tmp_path):
    assert_same(outcome(trainer(tmp_path, {"dp": 2}, **SETTINGS[name])), one_device(**SETTINGS[name]))


def test_bf16_computes_in_bfloat16_on_a_mesh_without_a_data_axis(tmp_path):
    made, types = trainer(tmp_path, {"tp": 2}, bf16=True, max_steps=1), set()
    made.model.lm_head.register_forward_hook(lambda module, inputs, output: types.add(output.dtype))
    assert_same(outcome(made), one_device(bf16=True, max_steps=1), 2e-2)
    assert types == {torch.bfloat16}


def test_batches_are_split_over_the_data_axes_and_gradients_reduced_once_a_step(tmp_path):
    def reductions(steps):
        given = {"data_axis": ("a", "b"), "train_dataset": rows(8)}
        made = trainer(tmp_path, {"a": 2, "b": 2}, batch=1, given=given, max_steps=1, gradient_accumulation_steps=steps)
        assert next(iter(made.get_train_dataloader()))["labels"].to_local(rank=3).shape[0] == 1
        assert made.get_total_train_batch_size(made.args) == 4 * steps
        with hp.trace() as traced:
            made.train()
        return sum(each.bytes for each in traced.collectives if each.bytes > 1000)

    assert reductions(2) == reductions(1) > 0


def test_a_model_may_come_from_model_init(tmp_path):
    args = trainer(tmp_path, {"dp": 2}, data_seed=42, **ONE_STEP).args  # or the model's own seed would set the order
    made = hp.hf.Trainer(None, args, padded, rows(9), model_init=lambda: sharded(llama(), dp=2))
    assert_same(outcome(made), one_device(**ONE_STEP))


def test_predictions_and_metrics_are_those_of_one_device(tmp_path):
    def metrics(seen):
        return {"right": (seen.predictions[:, :-1] == seen.label_ids[:, 1:]).sum(), "inputs": seen.inputs.sum()}

    def predicted(mesh):
        given = {"compute_metrics": metrics, "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1)}
        result = trainer(tmp_path, mesh, given=given, include_for_metrics=["inputs"]).predict(rows(7))
        kept = {name: result.metrics[f"test_{name}"] for name in ("loss", "right", "inputs")}
        return kept | {"predictions": result.predictions, "labels": result.label_ids}

    assert_same(predicted({"dp": 2, "tp": 2}), predicted(None))


def test_batched_metrics_are_told_of_the_last_batch(tmp_path):
    calls = []

    def metrics(seen, compute_result):
        calls.append((type(seen.predictions), len(seen.predictions), compute_result))
        return {"batches": len(calls)}

    made = trainer(tmp_path, {"dp": 2}, given={"compute_metrics": metrics}, batch_eval_metrics=True)
    assert made.evaluate()["eval_batches"] == 2
    assert calls == [(torch.Tensor, 4, False), (torch.Tensor, 1, True)]


def stopped_early(folder, mesh=None, **settings):
    """The metric is best at the first step."""
    from transformers import EarlyStoppingCallback

    scores = iter([1, 2, 3, 4])
    given = {"callbacks": [EarlyStoppingCallback(2)], "compute_metrics": lambda _: {"score": next(scores)}}
    saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 2, "load_best_model_at_end": True}
    best = {"eval_strategy": "steps", "metric_for_best_model": "score", "greater_is_better": False}
    result = outcome(trainer(folder, mesh, given=given, **saving | best | settings))
    assert sorted(path.name for path in Path(folder).iterdir()) == ["checkpoint-1", "checkpoint-3"]
    return result


@pytest.mark.parametrize("lora", [False, True] if EXHAUSTIVE else [False])
def test_early_stopping_keeps_and_loads_the_best_checkpoint(lora, tmp_path):
    expected = stopped_early(tmp_path / "plain", lora=lora)
    assert_same(stopped_early(tmp_path / "ours", {"dp": 2}, lora=lora), expected)


SAVING = {"save_strategy": "steps", "save_steps": 1}
ORDERS = {
    "shuffled": dict,
    "by length": lambda: {"train_sampling_strategy": "group_by_length"},
    "a stream": lambda: {"given": {"train_dataset": stream(9)}, "max_steps": 5},
}


@pytest.mark.parametrize("order", ORDERS if EXHAUSTIVE else ["a stream"])
def test_a_run_with_dropout_resumes_from_any_step_on_another_mesh(order, tmp_path):
    expected = outcome(trainer(tmp_path, {"dp": 1}, dropout=0.3, **SAVING, **ORDERS[order]()))
    for step in (1, 2, 3) if EXHAUSTIVE else (3,):
        resumed = trainer(tmp_path, {"dp": 2}, dropout=0.3, **ORDERS[order]())
        assert_same(outcome(resumed, resume_from_checkpoint=str(tmp_path / f"checkpoint-{step}")), expected)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    trainer(folder, {"dp": 1}, **SAVING).train()
    return str(folder / "checkpoint-3")


def test_accumulation_may_make_up_for_fewer_ranks(checkpoint, tmp_path):
    resumed = trainer(tmp_path, {"dp": 1}, batch=2, gradient_accumulation_steps=4)
    actual, expected = outcome(resumed, resume_from_checkpoint=checkpoint), one_device()
    assert_same(actual, expected)


def test_other_data_raises_unless_the_epoch_may_begin_anew(checkpoint, tmp_path):
    with pytest.raises(hp.CheckpointError, match=r"8 rows a step, .* take 16, in batches of 8 over 2 .*ignore_data"):
        trainer(tmp_path, {"dp": 2}, batch=8).train(checkpoint)
    more = {"train_dataset": rows(10)}
    with pytest.raises(hp.CheckpointError, match=r"rows is 10 here but was 9\. Train on the same data, or set ignore"):
        trainer(tmp_path, {"dp": 1}, given=more).train(checkpoint)
    assert trainer(tmp_path, {"dp": 1}, given=more, ignore_data_skip=True).train(checkpoint).global_step == 4


def test_a_checkpoint_of_the_plain_trainer_resumes_on_a_mesh(tmp_path):
    expected = outcome(trainer(tmp_path, **SAVING))
    resumed = trainer(tmp_path, {"dp": 2})
    assert_same(outcome(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-1")), expected)
    assert all(state["exp_avg"].layout == key.layout for key, state in resumed.optimizer.state.items())


def test_experts_resume_from_files_that_hold_them_one_by_one(tmp_path):
    import transformers

    def mixtral(**changes):
        torch.manual_seed(0)
        return transformers.MixtralForCausalLM(
            transformers.MixtralConfig(**SIZES | changes, num_key_value_heads=1, num_local_experts=3, head_dim=4)
        )

    expected = outcome(trainer(tmp_path, model=mixtral(), max_steps=2))
    trainer(tmp_path, {"ep": 2}, model=mixtral(), max_steps=2, **SAVING).train()
    first = str(tmp_path / "checkpoint-1")
    resumed = trainer(tmp_path, {"dp": 2}, model=mixtral(), max_steps=2)
    assert_same(outcome(resumed, resume_from_checkpoint=first), expected)
    with pytest.raises(hp.CheckpointError, match=r"differs from the model in 'lm_head\.weight'"):
        trainer(tmp_path, {"dp": 1}, model=mixtral(vocab_size=12)).train(first)


@pytest.mark.skipif(not EXHAUSTIVE, reason="slow")
def test_it_combines_with_another_subclass(tmp_path):
    import transformers

    class Generating(hp.hf.Trainer, transformers.Seq2SeqTrainer):
        pass

    def generated(kind, model):
        model.config.pad_token_id = 0
        limit = transformers.GenerationConfig(max_new_tokens=2, pad_token_id=0)
        options = {"predict_with_generate": True, "generation_config": limit}
        args = transformers.Seq2SeqTrainingArguments(str(tmp_path), use_cpu=True, **options)
        return kind(model, args, padded).predict(rows(3)).predictions

    expected = generated(transformers.Seq2SeqTrainer, llama())
    np.testing.assert_array_equal(generated(Generating, sharded(llama(), dp=2)), expected)


def test_a_module_of_ones_own_is_saved_as_one_safetensors_file(tmp_path):
    from safetensors.numpy import load_file

    made = trainer(tmp_path, {"dp": 2}, model=torch.nn.Linear(3, 5))
    (tmp_path / "shards").mkdir()  # the user's
    made.save_model()
    assert_same(load_file(tmp_path / "model.safetensors"), {k: to_numpy(v) for k, v in made.model.state_dict().items()})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.safetensors", "shards", "training_args.bin"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fsdp": True}, "with fsdp in .* fully_shard="),
        ({"auto_find_batch_size": True}, "with auto_find_batch_size"),
        ({"optim": "adamw_8bit"}, 'optim="adamw_8bit".* Use "adamw_torch"'),
        ({"train_sampling_strategy": "batch_rebalance"}, "group_by_length"),
        ({"given": {"data_axis": "rows"}}, "rows"),
    ],
)
def test_what_cannot_work_raises_with_the_remedy(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        trainer(tmp_path, {"dp": 2}, **settings)


def test_each_trainer_refuses_the_other_kind_of_model(tmp_path):
    with pytest.raises(hp.LayoutError, match=r"own Trainer cannot take a LlamaForCausalLM .* Use hp\.hf\.Trainer"):
        trainer(tmp_path, model=sharded(llama(), dp=2))
    with pytest.raises(hp.LayoutError, match=r"this LlamaForCausalLM is plain\. Load it with hp\.hf\.from_pretrained"):
        hp.hf.Trainer(llama(), trainer(tmp_path).args)


def stopped_and_resumed(lora):
    """Three steps on dp=2, and the last on tp=2. Returns the outcome, and how many losses this rank printed."""
    with tempfile.TemporaryDirectory() as own, contextlib.redirect_stdout(io.StringIO()) as printed:
        folder = Path(share_values((0, 1), own, Why("test", "ranks share a folder"))[0])
        trainer(folder, {"dp": 2}, lora=lora, save_strategy="steps", save_steps=3).train()
        assert json.loads((folder / "checkpoint-3" / "trainer_state.json").read_text())["global_step"] == 3
        resumed = trainer(folder, {"tp": 2}, lora=lora)
        return outcome(resumed, resume_from_checkpoint=str(folder / "checkpoint-3")), printed.getvalue().count("'loss'")


MPI, GLOO = Ranks(2), Ranks(2, "torchrun")
RUNS = {"LoRA on MPI": (True, MPI)}
if EXHAUSTIVE:
    RUNS |= {"full on MPI": (False, MPI), "LoRA on gloo": (True, GLOO), "full on gloo": (False, GLOO)}
ON_RANKS = {name: ranks.add(stopped_and_resumed, lora) for name, (lora, ranks) in RUNS.items()}


@pytest.mark.processes
@pytest.mark.parametrize("name", RUNS)
def test_two_processes_end_with_the_weights_of_one_device(name):
    results = ON_RANKS[name]()
    for actual, _ in results:
        assert_same(actual, one_device(lora=True) if RUNS[name][0] else one_device())
    assert [printed for _, printed in results] == [5, 0]
