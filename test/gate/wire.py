"""Messages between processes. torch's own pickling is slow, and fails for the newer dtypes."""

import ctypes
import io
import pickle

import torch


def _tensor(data, dtype, shape, strides, offset):
    raw = torch.empty(len(data), dtype=torch.uint8)
    if data:
        ctypes.memmove(raw.data_ptr(), data, len(data))
    return torch.empty(0, dtype=dtype).set_(raw.untyped_storage(), offset, shape, strides)


def _constant(name):
    return getattr(torch, name)


class _Pickler(pickle.Pickler):
    def reducer_override(self, x):
        if isinstance(x, torch.memory_format):
            return _constant, (str(x).removeprefix("torch."),)
        if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
            return NotImplemented
        x = x.resolve_conj().resolve_neg()
        storage = x.untyped_storage()
        data = ctypes.string_at(storage.data_ptr(), storage.nbytes())
        return _tensor, (data, x.dtype, tuple(x.shape), x.stride(), x.storage_offset())


def send(connection, message):
    buffer = io.BytesIO()
    _Pickler(buffer).dump(message)
    connection.send_bytes(buffer.getbuffer())


def receive(connection):
    return pickle.loads(connection.recv_bytes())
