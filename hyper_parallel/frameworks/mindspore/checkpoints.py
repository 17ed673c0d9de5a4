"""Reads a ``.ckpt`` file. It is one protobuf message, so MindSpore's reader takes it whole."""

from pathlib import Path

import mindspore as ms

from hyper_parallel.base.checkpoints import ForeignTensor, Unreadable
from hyper_parallel.frameworks.mindspore.primitives import DTYPES

_CRC_MARK, _CRC_BYTES = b"crc_num", 10  # how a file that was saved with crc_check=True ends


def read_checkpoint(path: Path) -> dict[str, ForeignTensor | Unreadable | str]:
    with open(path, "rb") as file:
        file.seek(max(path.stat().st_size - len(_CRC_MARK) - _CRC_BYTES, 0))
        has_crc = file.read().startswith(_CRC_MARK)  # asking to check one that is not there logs a warning
    return {name: _node(value, path) for name, value in ms.load_checkpoint(str(path), crc_check=has_crc).items()}


def _node(value: object, path: Path) -> ForeignTensor | Unreadable | str:
    if isinstance(value, str):
        return value
    if isinstance(value, ms.Tensor) and value.dtype in DTYPES:
        return ForeignTensor.of(value, path)
    return Unreadable(f"hp.load does not know its type, {getattr(value, 'dtype', 'MapParameter')}")
