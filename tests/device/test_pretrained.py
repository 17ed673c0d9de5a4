"""A pretrained model lands on the mesh's device, and is saved from there."""

import pytest
import torch

import hyper_parallel as hp
from tests.device.support import devices_of

transformers = pytest.importorskip("transformers")

from tests.hf.test_pretrained import assert_saves_alike, one_device  # noqa: E402

pytestmark = pytest.mark.unmeasured


def test_loading_and_saving(layout, device, tmp_path):
    one_device("mixtral").save_pretrained(tmp_path / "start")
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "start")
    model = hp.hf.from_pretrained(tmp_path / "start", layout.mesh, tp="tp", fully_shard="dp")
    assert all(each == {device} for each in devices_of([*model.parameters(), *model.buffers()]))
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter.full_tensor().cpu(), expected.get_parameter(name))
    assert_saves_alike(model, expected, tmp_path)
