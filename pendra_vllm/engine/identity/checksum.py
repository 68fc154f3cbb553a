"""Checksums of loaded weights, taken on their own device. For the model's thread.

Each 64-bit word is scrambled under keys for its row and its column of a chunk, and only the sums
of the rows and the columns go to the host. An edit shows unless it cancels in all of these, which
takes four words and three coincidences of about 64 bits. It is no defence against forgery.
"""

import hashlib
import itertools
import re
import weakref
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

import torch
import xxhash
from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO
from vllm.model_executor.parameter import SharedWeightParameter

from ...faults import Contained
from ...rules.units import MIB

SIDE = 2048  # In words. A chunk is 32 MiB, and that is all the device memory that is taken.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Of what isn't in a state dict. A name that is missing here causes misses, never a wrong hit.
_SCRATCH = re.compile(r"cache|buf|workspace|scratch|lora|topk|dummy", re.I)
# Kernels' own formats keep weights and scales in plain objects, this far below a layer.
_HOLDER, _DEPTH = re.compile(r"quant_method|weight|scale|precision"), 5
# Models also keep activations in tensors that aren't in a state dict. These never hold any.
_CONSTANT = re.compile(rf"{_HOLDER.pattern}|bias|cos_sin|inv_freq|^W_")
_ADAPTER = re.compile(r"lora_[ab]_stacked$")
_BATCH_WORDS = 2**20  # Of sums, between two waits for the device.


def checksum(models: Iterable[torch.nn.Module]) -> str:
    """The same in any process, since saved copies are found by it. Raises if it can't be sure."""
    digest, summer = hashlib.sha256(), _Summer()
    for prefix, layer in _layers(models):
        state, others = _attributes(layer)
        others = {name: value for name, value in others.items() if not _SCRATCH.search(name)}
        if not _add(digest, summer, prefix, layer, state | others):
            raise OSError(f"the weights of {prefix} are out of sight")
    return hashlib.sha256(digest.digest() + summer.digest()).hexdigest()[:32]


class Fingerprinter:
    def __init__(self) -> None:
        self._serials: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._next_serial = itertools.count()
        self._constants: dict[str, list[str]] = {}  # Tables that are built on first use aren't any.

    def measure(self, models: list[torch.nn.Module]) -> str:
        """Changes with their weights, constants, layers, hooks and adapters, not as they run."""
        digest, summer = hashlib.sha256(), _Summer(hashes_on_cpu=True)
        for prefix, layer in _layers(models):
            state, others = _attributes(layer)
            if prefix not in self._constants:
                present = (name for name, value in others.items() if value is not None)
                self._constants[prefix] = list(filter(_CONSTANT.search, present))
            constants = {name: others.get(name) for name in self._constants[prefix]}
            floats = {name: value for name, value in others.items() if isinstance(value, float)}
            code = [others["forward"]] if "forward" in others else []
            if not _add(digest, summer, prefix, layer, state | constants):
                # A CPU kernel's packed weights live in a function, made anew when they load.
                if not (packed := [x for x in others.values() if isinstance(x, FunctionType)]):
                    raise OSError(f"the weights of {prefix} are out of sight")
                code += packed
            serials = [self._serials.setdefault(each, next(self._next_serial)) for each in code]
            hooks = [*layer._forward_pre_hooks, *layer._forward_hooks]
            digest.update(repr([type(layer), floats, serials, hooks]).encode())
            if noted := others.get("pendra_lora"):
                digest.update(noted.edits())
        return hashlib.sha256(digest.digest() + summer.digest()).hexdigest()[:32]


class _Adapters:
    """What each adapter in a slot of vLLM's LoRA manager held as it was loaded."""

    def __init__(self, manager: Any) -> None:
        self.manager, self.sums = weakref.proxy(manager), dict[int, bytes]()

    def edits(self) -> bytes:
        """Swapping adapters is none."""
        ids = sorted(filter(None, self.manager.lora_index_to_id))
        sums = {id: _adapter_sum(self.manager, id) for id in ids}
        return b"".join(now for id, now in sums.items() if now != self.sums.get(id))


def note_adapter(manager: Any, id: int) -> None:
    """Call once the manager has put it into its slot."""
    noted = vars(manager.model).setdefault("pendra_lora", _Adapters(manager))
    noted.sums.pop(id, None)
    with Contained("measure an adapter"):
        noted.sums[id] = _adapter_sum(manager, id)


def _adapter_sum(manager: Any, id: int) -> bytes:
    slot, summer, parts = manager.lora_index_to_id.index(id), _Summer(hashes_on_cpu=True), []
    for layer in manager.modules.values():
        for name, value in vars(layer).items():
            if _ADAPTER.search(name) and not isinstance(value, list):  # A list has only views.
                stacks = value if isinstance(value, tuple) else [value]
                parts += [stack[slot].detach().reshape(-1).view(torch.int8) for stack in stacks]
    small = [part for part in parts if part.nbytes < MIB]  # Joined, to launch few kernels.
    joined = (torch.cat(small[start : start + 32]) for start in range(0, len(small), 32))
    for part in itertools.chain(joined, (part for part in parts if part.nbytes >= MIB)):
        for piece in _pieces(part):
            summer.add(piece)
    return summer.digest()


def _layers(models: Iterable[torch.nn.Module]) -> Iterator[tuple[str, torch.nn.Module]]:
    for number, model in enumerate(models):
        for prefix, layer in model.named_modules():
            yield f"{number} {prefix}", layer


def _attributes(layer: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of its state dict, and the others."""
    left_out = layer._non_persistent_buffers_set
    state = layer._parameters | {k: v for k, v in layer._buffers.items() if k not in left_out}
    everything = vars(layer) | layer._buffers
    return state, {k: v for k, v in everything.items() if k not in state and k != "_parameters"}


def _add(
    digest: Any, summer: "_Summer", prefix: str, layer: torch.nn.Module, values: dict[str, Any]
) -> bool:
    """Returns whether these can be all of the layer's weights."""
    seen = 0
    for attribute in sorted(values):
        for name, value in _inside(attribute, values[attribute], _DEPTH):
            digest.update(f"\n{prefix} {name} ".encode())
            if isinstance(value, float):
                digest.update(value.hex().encode())
                continue
            digest.update(f"{value.dtype} {list(value.shape)}".encode())
            for piece in _pieces(value.detach().view(_INTEGERS[value.element_size()])):
                summer.add(piece)
            seen += value.nbytes
    # No format takes under two bits a weight. Some kernels keep them where we can't look.
    built = info.restore_metadata[0] if (info := LAYERWISE_INFO.get(layer)) else {}
    return seen * 4 >= sum(weight.numel() for weight in built.values() if weight.dim() > 1)


def _inside(path: str, value: Any, depth: int) -> Iterator[tuple[str, torch.Tensor | float]]:
    if isinstance(value, SharedWeightParameter):
        for number, part in value.partitions.items():
            yield from _inside(f"{path}.{number}", part, depth)
    elif isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__"):  # TorchAO's.
        for name in value.__tensor_flatten__()[0]:
            yield from _inside(f"{path}.{name}", getattr(value, name), depth)
    elif isinstance(value, torch.Tensor) or (isinstance(value, float) and "scale" in path):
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
    def __init__(self, hashes_on_cpu: bool = False) -> None:
        """On a CPU, a plain hash is many times quicker, and needs no memory."""
        self._hashes_on_cpu = hashes_on_cpu
        self._rooms: dict[torch.device, tuple[torch.Tensor, torch.Tensor]] = {}
        self._digest = xxhash.xxh3_128()
        self._unread: list[torch.Tensor] = []

    def add(self, piece: torch.Tensor) -> None:
        if self._hashes_on_cpu and piece.is_cpu:
            self._digest.update(piece.contiguous().numpy().data)
            return
        if self._unread and (
            self._unread[0].device != piece.device or len(self._unread) * SIDE > _BATCH_WORDS
        ):
            self.digest()
        self._unread += self._sums(piece)

    def digest(self) -> bytes:
        if self._unread:
            self._digest.update(torch.cat(self._unread).cpu().numpy().data)
        self._unread = []
        return self._digest.digest()

    def _sums(self, piece: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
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
        return words.sum(0), words.sum(1)
