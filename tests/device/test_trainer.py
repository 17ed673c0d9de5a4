"""`hp.hf.Trainer` follows the mesh to its device, and gives what it does on the host."""

import pytest
import torch

import hyper_parallel as hp
from tests.device.support import TAKES_ALL, devices_of, whole
from tests.hf.test_trainer import llama, padded, rows

pytestmark = pytest.mark.unmeasured


@pytest.mark.skipif(not TAKES_ALL, reason="slow on the stand-in")
def test_training_resuming_and_predicting(device, tmp_path):
    import transformers

    def run(device, resumed=None):
        mesh, model = hp.init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp")), llama()
        hp.fully_shard(model, mesh, "dp", plan=hp.hf.plan(model, tp="tp"))
        steps = {
            "max_steps": 2,
            "save_steps": 1,
            "optim": "sgd",
            "learning_rate": 0.1,
            "per_device_train_batch_size": 2,
        }
        args = transformers.TrainingArguments(str(tmp_path / device), use_cpu=device != "cuda", **steps)
        trainer = hp.hf.Trainer(model, args, padded, rows(7))
        trainer.train(resumed)
        assert all(types == {device} for types in devices_of(list(model.parameters())))
        return whole(dict(model.state_dict())), trainer.predict(rows(3)).predictions

    expected = run("cpu")
    torch.testing.assert_close(run(device, str(tmp_path / "cpu" / "checkpoint-1")), expected, rtol=1e-4, atol=1e-4)
