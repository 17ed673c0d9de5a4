import dataclasses
import json

import pytest

import hyper_parallel as hp

NODES = hp.Machine({"within_node": 100, "between_nodes": 10}, {"within_node": 1, "between_nodes": 4}, per_node=4)


def test_a_collective_pays_the_latency_of_its_rounds_and_goes_at_the_slowest_pace():
    machine = hp.Machine({"dp": 10, "tp": 100}, {"dp": 2, "tp": 1}, bandwidth_of={"all_to_all": 5})
    seconds = machine.collective_seconds
    assert seconds("all_gather", ["tp"], 8, 700) == seconds("broadcast", ["tp"], 5, 700) == 3 + 7
    assert seconds("all_reduce", ["tp"], 8, 700) == 6 + 7
    assert seconds("permute", ["tp"], 8, 700) == 1 + 7
    assert seconds("all_to_all", ["tp"], 2, 700) == seconds("scatter", ["tp"], 2, 700) == 1 + 140
    assert seconds("all_gather", ["tp", "dp"], 16, 700) == seconds("all_gather", ["other"], 16, 700) == 8 + 70
    assert seconds("all_reduce", ["tp"], 1, 700) == 0


def test_axes_together_may_be_named_in_any_order():
    assert hp.Machine({"dp": 1, "tp": 9, "tp+dp": 4}).bandwidth_along("all_gather", ["dp", "tp"]) == 4


def test_a_queue_hides_the_hosts_time():
    host = hp.Machine(flops=10, memory_bandwidth=2, kernel_overhead=5, asynchronous=False)
    device = dataclasses.replace(host, asynchronous=True)
    assert [host.kernel_seconds(*work) for work in ((10, 2), (100, 20))] == [7, 25]
    assert [device.kernel_seconds(*work) for work in ((10, 2), (100, 20))] == [5, 20]
    on_host, queued = (each.collective_seconds("all_gather", ["dp"], 2, 8) for each in (host, device))
    assert on_host - queued == pytest.approx(host.collective_overhead)


@pytest.mark.parametrize(
    ("mesh", "per_node", "bandwidth", "exchange", "latency"),
    [
        ({"dp": 2, "tp": 4}, None, {"dp": 10, "tp": 100, "dp+tp": 40}, {"dp": 10, "tp": 100}, {"dp": 4, "tp": 1}),
        ({"tp": 4, "dp": 2}, None, {"tp": 20, "dp": 100, "dp+tp": 40}, {"tp": 10, "dp": 100}, {"tp": 4, "dp": 1}),
        ({"dp": 2, "tp": 3}, None, {"dp": 10, "tp": 10, "dp+tp": 30}, {"dp": 10, "tp": 10}, {"dp": 4, "tp": 4}),
        ({"dp": 64, "tp": 1}, 16, {"dp": 100}, {"dp": 10}, {"dp": 4}),
        (hp.DeviceMesh((2,), ("dp",), [5, 6]), None, {"dp": 100}, {"dp": 100}, {"dp": 1}),
    ],
)
def test_the_axes_of_a_mesh_get_the_links_that_they_cross(mesh, per_node, bandwidth, exchange, latency):
    """A ring between nodes has the links of all its ranks on a node, and an exchange has not."""
    machine = NODES.on(mesh, per_node)
    assert (machine.bandwidth, machine.latency) == (bandwidth, latency)
    assert machine.bandwidth_of.get("all_to_all", bandwidth) == exchange
    assert machine.on(mesh) == machine


def test_a_link_that_was_not_measured_is_not_made_up():
    machine = hp.Machine({"within_node": 100}, {"within_node": 1}, per_node=2)
    with pytest.raises(ValueError, match=r"dp of .* needs the bandwidth 'between_nodes'"):
        machine.on({"dp": 4})
    assert machine.overridden(bandwidth=7).on({"dp": 4}).collective_seconds("all_gather", ["dp"], 4, 7) == 3
    with pytest.raises(ValueError, match=r"also needs one for \['tp'\]"):
        hp.Machine({"dp": 1}).on({"tp": 2})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it(tmp_path, encoding):
    machine, path = hp.Machine(per_node=4).on({"dp": 2, "tp": 4}), tmp_path / "machine.json"
    text = machine.to_json(path)
    assert hp.Machine.load(path) == hp.Machine.from_json("\ufeff" + text) == machine
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert {hp.Machine.load(str(path))} == {machine}
    assert hp.Machine.from_json('{"flops": 1e12, "per_node": 4.0}') == hp.Machine(flops=1e12, per_node=4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "does not describe a machine: Expecting"),
        ([], "one JSON object"),
        ({"Bandwith": 1}, "Use 'bandwidth'"),
        ({"model_type": "gpt2"}, "Use some of"),
        ({"bandwidth": "25 GB/s"}, "bandwidth must be a positive number, such as 50e9, but is '25 GB/s'"),
        ({"bandwidth": {"dp": 25, "tp": 3e11}}, "25 bytes a second. For 25 GB/s, write 25e9"),
        ({"bandwidth_of": {"permute": 2.5}}, "permute bandwidth is 2.5 bytes"),
        ({"flops": 989}, "For 989 TFLOP/s, write 989e12"),
        ({"latency": {"within-node": 1e-6}}, "Write 'within_node'"),
        ({"format": 2, "links": 1}, "Upgrade"),
        ('{"flops": 1e12, "flops": 2e12}', "names 'flops' twice"),
        ({"bandwidth": {}}, "positive number"),
        ({"bandwidth": {"dp": 1, "within_node": 2}}, "Name either mesh axes"),
        ({"latency": {"dp": -1}}, "latency of dp must be a number of seconds"),
        ({"flops": {"dp": 1}}, "flops must be a positive number"),
        ({"flops": float("nan")}, "flops must be a positive number"),
        ({"overlap": 90}, "a share from 0 to 1"),
        ({"per_node": 2.5}, "whole number"),
        ({"per_node": True}, "whole number"),
        ({"asynchronous": "no"}, "true or false"),
        ({"bandwidth_of": {"allreduce": 1}}, "for some of"),
        ({"bandwidth_of": {"all_reduce": 0}}, "all_reduce bandwidth must be"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    path = tmp_path / "mine.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(ValueError, match=f"mine.json.*{message}" if isinstance(content, dict) else message):
        hp.Machine.load(path)
