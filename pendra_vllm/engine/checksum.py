"""A checksum of loaded weights, taken on their own device. Saved copies are found by it.

Each 64-bit word is scrambled under keys for its row and its column of a chunk, and only the sums
of the rows and the columns go to the host. An edit shows unless it cancels in all of these, which
takes four words and three coincidences of about 64 bits. It is no defence against forgery.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO
from vllm.model_executor.model_loader.weight_checksum import _tensors as inner_tensors

SIDE = 2048  # In words. A chunk is 32 MiB, and that is all the device memory that is taken.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Of what isn't in a state dict. A name that is missing here causes misses, never a wrong hit.
_SCRATCH = re.compile(r"cache|buf|workspace|scratch|lora|topk|dummy", re.I)
# Kernels' own formats keep weights and scales in plain objects, this far below a layer.
_HOLDER, _DEPTH = re.compile(r"quant_method|weight|scale|precision"), 5


def checksum(models: Iterable[torch.nn.Module]) -> str:
    """Of all that this process holds of them, which must be awake. Raises if it can't be sure."""
    digest, summer = hashlib.sha256(), _Summer()
    for number, model in enumerate(models):
        for prefix, layer in model.named_modules():
            seen = 0
            for name, value in _values(layer):
                digest.update(f"\n{number} {prefix} {name} ".encode())
                if isinstance(value, float):
                    digest.update(value.hex().encode())
                    continue
                digest.update(f"{value.dtype} {list(value.shape)}".encode())
                for piece in _pieces(value.detach().view(_INTEGERS[value.element_size()])):
                    digest.update(summer.sums(piece))
                seen += value.nbytes
            # No format takes under two bits a weight. Some kernels keep them where we can't look.
            built = info.restore_metadata[0] if (info := LAYERWISE_INFO.get(layer)) else {}
            if seen * 4 < sum(weight.numel() for weight in built.values() if weight.dim() > 1):
                raise OSError(f"the weights of {prefix} are out of sight")
    return digest.hexdigest()[:32]


def _values(layer: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor | float]]:
    state = layer._parameters | {
        name: buffer
        for name, buffer in layer._buffers.items()
        if name not in layer._non_persistent_buffers_set
    }
    others = {
        name: value
        for name, value in (vars(layer) | layer._buffers).items()
        if name not in (*state, "_parameters") and not _SCRATCH.search(name)
    }
    for name, value in sorted((state | others).items()):
        yield from _inside(name, value, _DEPTH)


def _inside(path: str, value: Any, depth: int) -> Iterator[tuple[str, torch.Tensor | float]]:
    if isinstance(value, torch.Tensor):
        yield from inner_tensors(path, value)
    elif isinstance(value, float) and "scale" in path:
        yield path, value
    elif depth and not isinstance(value, torch.nn.Module | type):
        if isinstance(value, list | tuple):
            value = dict(enumerate(value))
        elif not isinstance(value, dict):
            value = getattr(value, "__dict__", {}) if _HOLDER.search(path) else {}
        parts = {str(key): part for key, part in value.items() if isinstance(key, str | int)}
        for name in sorted(parts):
            if not _SCRATCH.search(name):
                yield from _inside(f"{path}.{name}", parts[name], depth - 1)


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views that each fit a chunk. They depend on its shape, and not on its strides."""
    if tensor.nbytes > 8 * SIDE**2:
        rows = 8 * SIDE**2 // tensor[0].nbytes
        for part in tensor.split(rows) if rows else tensor.unbind():
            yield from _pieces(part)
    elif tensor.nbytes:
        yield tensor


class _Summer:
    def __init__(self) -> None:
        self._rooms: dict[torch.device, tuple[torch.Tensor, torch.Tensor]] = {}

    def sums(self, piece: torch.Tensor) -> bytes:
        if (device := piece.device) not in self._rooms:
            noise = bytearray(hashlib.shake_128(b"pendra").digest(3 * 8 * SIDE))
            self._rooms[device] = (
                torch.empty(SIDE, SIDE, dtype=torch.int64, device=device),
                # Odd, so that multiplying by them loses nothing.
                torch.frombuffer(noise, dtype=torch.int64).view(3, SIDE).to(device) | 1,
            )
        chunk, keys = self._rooms[device]
        words = chunk[: -(-piece.nbytes // (8 * SIDE))]
        words[-1].zero_()
        words.view(-1).view(piece.dtype)[: piece.numel()].view(piece.shape).copy_(piece)
        low, high = words.view(-1).view(torch.int32).view(-1, 2).unbind(1)
        for key in (keys[0], keys[1, : len(words), None]):
            words *= key
            low ^= high  # A product carries a change only upwards.
        words *= keys[2]
        return torch.cat([words.sum(0), words.sum(1)]).cpu().numpy().tobytes()
