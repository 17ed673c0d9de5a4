"""The transport that this process uses."""

from hyper_parallel.layout.acting import set_process_rank_source
from hyper_parallel.transport.base import Transport
from hyper_parallel.transport.simulated import SimulatedTransport

_SIMULATED = SimulatedTransport()


def current_transport() -> Transport:
    return _SIMULATED


set_process_rank_source(lambda: current_transport().rank)
