"""What keys are made from, where that differs between vLLM's releases. `compat` fills it in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from vllm.config import LoadConfig, VllmConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.sampling_params import SamplingParams


@dataclass(frozen=True)
class Traits:
    lacks: frozenset[str]  # The config fields and variables in our keys that came after it.
    layer_specs: Callable[[Any], Mapping[str, Any]]  # Of a KV cache group, by layer.
    loader_class: Callable[[LoadConfig], type]
    position_shift: Callable[[VllmConfig, SamplingParams | None], int | None]  # For M-RoPE.
    came_processed: Callable[[MultiModalFeatureSpec], bool]  # From a client, with its own hash.

    def known(self, names: str) -> str:
        return " ".join(name for name in names.split() if name not in self.lacks)
