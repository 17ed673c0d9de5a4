import os

import pytest

from hyper_parallel.launch.accelerate import hide_mpi


@pytest.mark.parametrize(("address", "size_seen"), [(None, None), ("127.0.0.1", "2")])
def test_mpi_is_hidden_only_where_no_group_could_start(address, size_seen, monkeypatch):
    from accelerate import state

    seen = []
    monkeypatch.setattr(state.PartialState, "__init__", lambda self: seen.append(os.environ.get("PMI_SIZE")))
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setenv("MASTER_ADDR", address) if address else monkeypatch.delenv("MASTER_ADDR", raising=False)
    hide_mpi(state)
    state.PartialState()
    assert seen == [size_seen] and os.environ["PMI_SIZE"] == "2"
