"""The part with real servers. `python -m benchmarks.gpu` runs it, and holds it to its deadline."""

import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from pendra_vllm.rules.units import GIB, KIB
from tests.support.host import eventually

from .. import measure, workloads
from ..contenders import Contender, OwnDisk, Pendra
from . import decoding, fleet, sizes
from .first_tokens import FirstTokens

KINDS = (Pendra, Contender, OwnDisk)
LEAST_MEASURING_SECONDS, STOP_SECONDS = 45, 20


def _contenders(folder: Path, size: sizes.Size, more_flags: Sequence[str]) -> list[Contender]:
    # With the pool's size fixed, the share only sets how much must be free at the start.
    flags = (
        f"--kv-cache-memory-bytes {size.pool_bytes} --gpu-memory-utilization 0.05 "
        f"--max-model-len {size.prompt_tokens + 32} --max-num-seqs {size.streams} "
        "--skip-tokenizer-init"
    ).split()
    model, rig = folder / "model", not torch.cuda.is_available()
    size.model.write(model)
    contenders = [kind(folder, model, [*flags, *more_flags], size.ram_gib, rig) for kind in KINDS]
    contenders[0].disk_cap = "8GB"
    for contender in contenders:
        contender.host.env |= {
            "VLLM_CACHE_ROOT": str(contender.host.folder / "vllm"),  # They compile at once.
            "VLLM_USE_FLASHINFER_SAMPLER": "0",  # It may compile for minutes, and goes unused.
        }
    return contenders


def _warm_up(contender: Contender, size: sizes.Size) -> None:
    # Pendra keeps nothing until it has hashed the weights.
    what = f"{contender.name}'s first hit in RAM"
    eventually(lambda: workloads.warm_up(contender).reused or not contender.has_ram, 60, what)
    decoding.decode(contender, size, -1)  # On a card, this fills the RAM tier too.


def _measure(contenders: Sequence[Contender], size: sizes.Size, deadline: float) -> bool:
    """Whether every hit was right."""
    for contender in contenders:
        _warm_up(contender, size)
    first_tokens = FirstTokens(contenders, size.prompt_tokens)
    try:
        first_tokens.from_memory()
        first_tokens.from_disk()
    finally:
        first_tokens.show()
    rounds = decoding.Decoding(contenders, size)
    try:
        for contender in contenders:
            if contender.has_ram:
                decoding.decode(contender, size, -2)  # RAM was emptied, so fill it again.
        rounds.run(deadline - STOP_SECONDS)
    finally:
        rounds.show()
    return not first_tokens.problems


def main(deadline: float, folder: Path, logs: Path, flags: Sequence[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    size = sizes.choose(len(KINDS), folder)
    print(
        f"A random Llama of {size.model.weight_bytes / GIB:.1f} GiB, with {size.model.layers} "
        f"layers and {size.token_bytes // KIB} KiB of KV a token. RAM tiers of {size.ram_gib} GiB."
    )
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        contenders = _contenders(Path(scratch), size, flags)
        seconds = deadline - LEAST_MEASURING_SECONDS - time.time()
        with fleet.serving(contenders, seconds, logs) as started:
            measure.require(started, "no server started")
            right = _measure(started, size, deadline)
    sys.exit(not right or started != contenders)


if __name__ == "__main__":
    main(float(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:])
