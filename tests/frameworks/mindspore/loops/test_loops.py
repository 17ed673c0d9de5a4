"""MindSpore's own loops, loss scaling and checkpoints give on sharded cells what they give on one device."""

import contextlib
import importlib
import os
import tempfile
import types
from unittest import mock

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.tensor import Why, share_values
from tests.support.frameworks import Lazy, floats, integers, ms, nn, ops
from tests.support.processes import Ranks
from tests.support.sweeps import EXHAUSTIVE

RANKS = Ranks(4)
LAYOUT = hp.Layout((2, 2), ("dp", "tp"))
PLAN = {"0.weight": ("tp", "None"), "0.bias": ("tp",), "3.weight": ("None", "tp")}
SHARDINGS = {
    "shard_module": lambda net: hp.shard_module(net, LAYOUT, PLAN),
    "fully_shard": lambda net: hp.fully_shard(net, LAYOUT, plan=PLAN),
}
X, Y = floats(7, 3), integers(7, high=2, dtype=np.int32)
amp, train, ds = Lazy("mindspore.amp"), Lazy("mindspore.train"), Lazy("mindspore.dataset")


def network(shard=None, seed=0):
    """Its running statistics show a forward pass that ran twice."""
    net = nn.SequentialCell(nn.Dense(3, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Dense(5, 2))
    for number, parameter in enumerate(net.trainable_params()):
        parameter.set_data(ms.Tensor(floats(*parameter.shape, seed=seed + number)))
    return shard(net) if shard else net


def batch(shard=None):
    tensors = ms.Tensor(X), ms.Tensor(Y)
    return [hp.distribute_tensor(x, LAYOUT("dp", *["None"] * (x.ndim - 1))) for x in tensors] if shard else tensors


def dataset(shard=None):
    plain = ds.NumpySlicesDataset((X, Y), ["x", "y"], shuffle=False, num_parallel_workers=1).batch(4)
    return hp.shard_loader(plain, LAYOUT.mesh, "dp") if shard else plain


def optimizer(net):
    """It runs uncompiled, since compiling it for each reference would take most of the time."""
    momentum = nn.Momentum(net.trainable_params(), 0.1, 0.9)
    momentum.construct = types.MethodType(nn.Momentum.construct.__wrapped__, momentum)
    return momentum


def with_loss(net):
    return nn.WithLossCell(net, nn.CrossEntropyLoss()).set_train()


def model_of(net, **settings):
    return train.Model(net, nn.CrossEntropyLoss(), optimizer(net), {"accuracy", "loss"}, **settings)


def values(source):
    named = source.parameters_dict() if isinstance(source, nn.Cell) else source
    return {name: value if isinstance(value, str) else value.asnumpy() for name, value in named.items()}


def assert_close(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, tolerance, tolerance, err_msg=name)


def from_all(value):
    return share_values(LAYOUT.rank_list, value, Why("test", "ranks compare"))


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        yield from_all(own)[0]
        from_all(None)


@contextlib.contextmanager
def noted_writes():
    """The names of the files that this process writes."""
    serialization, names = importlib.import_module("mindspore.train.serialization"), []
    write = serialization._exec_save

    def noting(path, *rest):
        names.append(os.path.basename(path))
        write(path, *rest)

    with mock.patch.object(serialization, "_exec_save", noting):
        yield names


@RANKS.everywhere
def test_model_trains_evaluates_and_saves_as_on_one_device():
    def run(shard, folder):
        model = model_of(network(shard))
        saver = train.ModelCheckpoint("net", folder, train.CheckpointConfig(1, keep_checkpoint_max=2))
        callbacks = [train.LossMonitor(), train.TimeMonitor(), saver]
        model.train(2, dataset(shard), callbacks, dataset_sink_mode=True)
        results = model.eval(dataset(shard), dataset_sink_mode=True)
        results["prediction"] = model.predict(batch(shard)[0]).asnumpy()
        saved = values(ms.load_checkpoint(saver.latest_ckpt_file_name))
        return values(model.train_network), results, saved, sorted(os.listdir(folder))

    with tempfile.TemporaryDirectory() as folder:
        *expected, expected_files = run(None, folder)
    for shard in SHARDINGS.values() if EXHAUSTIVE else [SHARDINGS["fully_shard"]]:
        with shared_folder() as folder, noted_writes() as names:
            *found, files = run(shard, folder)
        for each, wanted in zip(found, expected):
            assert_close(each, wanted)
        assert files == expected_files == ["net-2_1.ckpt", "net-2_2.ckpt"]
        assert len(names) == (0 if hp.current_rank() else 4)


def test_fit_stops_early_and_restores_the_best_weights():
    def run(shard):
        model, stopper = model_of(network(shard)), train.EarlyStopping("loss", 10, 1, restore_best_weights=True)
        model.fit(5, dataset(), dataset(shard), callbacks=stopper)
        assert stopper.stopped_epoch == 2
        return values(model.train_network)

    assert_close(run(SHARDINGS["fully_shard"]), run(None))


@pytest.mark.skipif(not EXHAUSTIVE, reason="it starts processes that write")
def test_a_summary_is_collected(tmp_path):
    net, plain = network(SHARDINGS["fully_shard"]), network()
    model_of(net).train(1, dataset(True), train.SummaryCollector(str(tmp_path), collect_freq=1))
    model_of(plain).train(1, dataset())
    assert_close(values(net), values(plain))
    assert any(b"0.weight" in path.read_bytes() for path in tmp_path.glob("*_MS"))


def test_a_device_is_fed_from_the_host_in_sink_mode():
    """`Model` sinks only where the target is not the CPU."""
    module = importlib.import_module("mindspore.train.model")
    context = types.SimpleNamespace(**vars(ms.context))
    context.get_context = lambda key: "GPU" if key == "device_target" else ms.get_context(key)
    expected, model = model_of(network()), model_of(network(SHARDINGS["shard_module"]))
    expected.train(1, dataset())
    with mock.patch.object(module, "context", context):
        model.train(1, dataset(True), dataset_sink_mode=True)
        results = model.eval(dataset(True), dataset_sink_mode=True)
        with pytest.raises(hp.LayoutError, match=r"sink_size is 1.*epochs of 2 batches"):
            model.train(1, dataset(True), dataset_sink_mode=True, sink_size=1)
    assert_close(results, expected.eval(dataset()))


def clipping_step(net, optimizer):
    class Clipping(nn.TrainOneStepCell):
        def construct(self, *inputs):
            loss = self.network(*inputs)
            gradients = self.grad(self.network, self.weights)(*inputs, ops.ones_like(loss))
            self.optimizer(ops.clip_by_global_norm(gradients, 0.1))
            return loss

    return Clipping(net, optimizer)


STEPS = {
    "sens": lambda net, optimizer: nn.TrainOneStepCell(net, optimizer, sens=0.5),
    "subclass": clipping_step,
}


@pytest.mark.parametrize(
    ("kind", "sharding"), [("sens", "shard_module"), ("subclass", "fully_shard"), ("sens", "the batch alone")]
)
def test_a_train_step_runs_one_forward_pass(kind, sharding):
    def run(shard):
        net = network(shard)
        step = STEPS[kind](with_loss(net), optimizer(net))
        losses = [step(*batch(shard)) for _ in range(2)]
        assert not any(isinstance(loss, hp.DTensor) for loss in losses)
        return values(step) | {"losses": [loss.item() for loss in losses]}

    assert_close(run(SHARDINGS.get(sharding, lambda net: net)), run(None))


def test_a_step_that_would_reduce_gradients_again_raises():
    net = network(SHARDINGS["shard_module"])
    ms.set_auto_parallel_context(parallel_mode="data_parallel")
    try:
        step = nn.TrainOneStepCell(with_loss(net), optimizer(net))
    finally:
        ms.reset_auto_parallel_context()
    with pytest.raises(hp.LayoutError, match="Leave parallel_mode unset"):
        step(*batch(True))


def test_a_step_of_adam_logs_nothing():
    net = network(SHARDINGS["shard_module"])
    step = nn.TrainOneStepCell(with_loss(net), nn.Adam(net.trainable_params()))
    with mock.patch("mindspore.log.warning") as warning:
        step(*batch(True))
    warning.assert_not_called()


def test_a_recording_serves_only_its_own_inputs_and_only_weights():
    def run(shard):
        net, (x, _) = network(shard), batch(shard)
        net.set_grad()
        net(x)
        return net, x, ops.GradOperation(get_by_list=True)(net, net.trainable_params())(x * 2)[0].asnumpy()

    net, x, found = run(SHARDINGS["shard_module"])
    np.testing.assert_allclose(found, run(None)[2], 1e-5, 1e-5)
    with pytest.raises(hp.LayoutError, match=r"weights only.*set_grad\(False\)"):
        ms.grad(net)(x)


@RANKS.everywhere
def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks():
    class OnCpu(nn.TrainOneStepWithLossScaleCell):
        """MindSpore's own check has no CPU kernel."""

        def get_overflow_status(self, status, gradients):
            return ms.Tensor(not all(np.isfinite(gradient.asnumpy()).all() for gradient in gradients))

    class Loss(nn.Cell):
        def __init__(self, net):
            super().__init__(auto_prefix=False)
            self.inner, self.net = with_loss(net), net

        def construct(self, x, y, penalty):
            return self.inner(x, y) + (self.net[0].bias * penalty).sum()

    def run(shard, kind):
        net, history = network(shard), []
        step = kind(Loss(net), optimizer(net), nn.DynamicLossScaleUpdateCell(1024.0, 2, 2))
        for last in (0, 1e36, 0, 0):
            _, overflow, scale = step(*batch(shard), ms.Tensor([0, 0, 0, 0, last], ms.float32))
            history.append((overflow.item(), scale.item()))
        return history, values(step)

    history, expected = run(None, OnCpu)
    assert [overflow for overflow, _ in history] == [False, True, False, False]
    found = run(SHARDINGS["fully_shard"], nn.TrainOneStepWithLossScaleCell)
    assert found[0] == history
    assert_close(found[1], expected)


def test_all_finite_takes_one_collective_and_drives_a_scaler():
    scaler = amp.DynamicLossScaler(8.0, 2, 5)
    for bad, scale in ((1.0, 8), (np.nan, 4)):
        arrays = floats(1, 3), np.float32([[0], [0], [bad]])
        gradients = scaler.unscale(tuple(hp.distribute_tensor(ms.Tensor(a), LAYOUT("tp", "None")) for a in arrays))
        np.testing.assert_array_equal(gradients[0].asnumpy(), arrays[0] / 8)
        with hp.trace() as traced:
            is_finite = amp.all_finite(gradients)
        scaler.adjust(is_finite)
        assert (len(traced.collectives), scaler.scale_value.item()) == (1, scale)
    assert not amp.all_finite((ms.Tensor([np.inf], ms.float32),))


@pytest.mark.parametrize("level", ["O1", "O2", "O3", "auto"] if EXHAUSTIVE else ["O1", "O2"])
def test_mixed_precision_casts_as_on_one_device(level, tmp_path, monkeypatch):
    """Splitting only the batch leaves every rounding of the forward pass as it is."""
    monkeypatch.chdir(tmp_path)  # O1 writes the rewritten network there

    def run(shard):
        net = nn.SequentialCell(network()[0], nn.Tanh(), network()[3])
        net = shard(net) if shard else net
        manager = amp.FixedLossScaleManager(1.0, drop_overflow_update=False)
        model = model_of(net, amp_level=level, loss_scale_manager=manager)
        return model.train_network(*batch(shard)).item(), values(net)

    (loss, found), (expected_loss, expected) = run(lambda net: hp.fully_shard(net, LAYOUT)), run(None)
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    assert_close(found, expected, 2e-3)


def test_a_checkpoint_resumes_training_on_any_sharding():
    def step_of(shard, seed):
        net = network(shard, seed)
        return nn.TrainOneStepCell(with_loss(net), optimizer(net))

    first, plain, second = (
        step_of(SHARDINGS["fully_shard"], 0),
        step_of(None, 10),
        step_of(SHARDINGS["shard_module"], 20),
    )
    first(*batch(True))
    with shared_folder() as folder:
        ms.save_checkpoint(first, f"{folder}/step")
        ms.load_checkpoint(f"{folder}/step.ckpt", net=plain)
        assert ms.load_param_into_net(second, ms.load_checkpoint(f"{folder}/step.ckpt")) == ([], [])
    first(*batch(True)), plain(*batch()), second(*batch(True))
    assert_close(values(first), values(plain))
    assert_close(values(second), values(plain))
    assert second.weights[0].layout.alias_tensor_map == ("tp", "None")


@RANKS.everywhere
def test_each_form_of_save_checkpoint_writes_whole_values():
    net, whole = network(SHARDINGS["shard_module"]), values(network())
    weight, rank = net[0].weight, hp.current_rank() or 0
    forms = [
        (net, {"choice_func": lambda name: name == "0.weight", "format": "safetensors"}, {"0.weight": "0.weight"}),
        ([weight], {"append_dict": {"extra": net[0].bias}}, {"0.weight": "0.weight", "extra": "0.bias"}),
        ([{"name": "w", "data": weight * 1}], {}, {"w": "0.weight"}),
        ({"w": weight}, {}, {"w": "0.weight"}),
    ]
    with shared_folder() as folder:
        for saved, settings, sources in forms:
            kind = settings.get("format", "ckpt")
            with noted_writes() as names:
                ms.save_checkpoint(saved, f"{folder}/half{rank // 2}", **settings)
            found = values(ms.load_checkpoint(f"{folder}/half{rank // 2}.{kind}", format=kind))
            assert_close(found, {name: whole[source] for name, source in sources.items()}, 0)
            assert len(names) == (rank % 2 == 0)
        with pytest.raises(Exception, match="missing"):
            ms.save_checkpoint(net, f"{folder}/missing/net")


@RANKS.everywhere
def test_one_rank_may_save_replicas_alone():
    net = hp.shard_module(network(), LAYOUT, {})
    if hp.current_rank() in (None, 1):
        with tempfile.TemporaryDirectory() as folder:
            ms.save_checkpoint(net, f"{folder}/net.ckpt")
            assert os.listdir(folder) == ["net.ckpt"]
            assert_close(values(ms.load_checkpoint(f"{folder}/net.ckpt")), values(network()), 0)


@RANKS.everywhere
def test_saves_by_time_follow_the_first_rank():
    model = model_of(network(SHARDINGS["shard_module"]))
    with shared_folder() as folder:
        saver = train.ModelCheckpoint("net", folder, train.CheckpointConfig(0, 1000, async_save="thread"))
        saver._last_time -= 0 if hp.current_rank() else 2000
        model.train(2, dataset(True), saver)
        assert sorted(os.listdir(folder)) == ["net-1_1.ckpt", "net-2_2.ckpt"]


@RANKS.test
def test_a_checkpoint_callback_on_one_rank_raises_on_all():
    model = model_of(network(SHARDINGS["shard_module"]))
    with shared_folder() as folder, pytest.raises(hp.LayoutError, match=r"have \[1, 0, 0, 0\] ModelCheckpoint"):
        model.train(1, dataset(True), None if hp.current_rank() else train.ModelCheckpoint("net", folder))


@pytest.mark.parametrize("setting", ["exception_save", "remove_redundancy"])
def test_settings_that_save_alone_are_refused(setting, tmp_path):
    saver = train.ModelCheckpoint("net", str(tmp_path), train.CheckpointConfig(**{setting: True}))
    with pytest.raises(hp.LayoutError, match=f"{setting}=True.*hp.save"):
        model_of(network(SHARDINGS["shard_module"])).train(1, dataset(True), saver)
