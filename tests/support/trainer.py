"""Edits the weights of an `LLM` in its own process, and prints what each prompt then reused."""

import json
import sys
from pathlib import Path

import torch
from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig
from vllm.lora.request import LoRARequest

from pendra_vllm.admin.control import fetch_status
from pendra_vllm.ipc.home import Home

from .host import eventually
from .models import model
from .server import prompt


def main(folder, dtype):
    def reused(name, adapter=None):
        given = {"prompt_token_ids": prompt(name)}
        (output,) = llm.generate(given, params, use_tqdm=False, lora_request=adapter)
        return output.num_cached_tokens

    def settle():
        llm.generate({"prompt_token_ids": [5]}, params, use_tqdm=False)  # Stores go with a step.
        eventually(lambda: not fetch_status(home).pending_writes)
        return set(Path(home.path).rglob("*.kv"))

    def reset():
        eventually(llm.reset_prefix_cache)

    llm = LLM(
        folder,
        dtype=dtype,
        enforce_eager=True,
        block_size=32,
        max_model_len=2048,
        kv_cache_memory_bytes=2**27,
        enable_lora=dtype == "float32",
        kv_transfer_config=KVTransferConfig(kv_connector="pendra", kv_role="kv_both"),
    )
    home, params = Home.from_environ(), SamplingParams(max_tokens=4, temperature=0)
    eventually(lambda: (status := fetch_status(home)) and status.engines)
    (layer,) = llm.apply_model(lambda model: model.model.layers[0])
    weight = layer.input_layernorm.weight
    loaded = weight.data.clone()
    found = {"cold": reused("first")}
    files = settle()
    llm.apply_model(lambda model: 1)
    llm.collective_rpc(lambda worker: torch.get_num_threads())
    found["from the pool, after calls that only read"] = reused("first")
    reset()
    found["from RAM, after a reset"] = reused("first")

    weight.data.mul_(1.01)
    reset()
    found["after an edit and a reset"] = reused("first") + reused("second")
    reset()
    found["again, under the edited weights"] = reused("first")
    weight.data[7] += 1
    found["after an edit with no reset"] = reused("first") + reused("third")
    found["files of the edited weights"] = len(settle() - files)

    weight.data.copy_(loaded)
    reset()
    found["first prompt, under the loaded weights"] = reused("first")
    found["prompts of the edited weights, under the loaded ones"] = reused("second") + reused(
        "third"
    )
    hook = layer.mlp.register_forward_hook(lambda module, inputs, output: output * 2)
    found["under a hook"] = reused("first")
    hook.remove()

    engine = llm.llm_engine
    engine.add_request("by hand", {"prompt_token_ids": prompt("fourth")}, params)
    weight.data.mul_(1.01)
    while engine.has_unfinished_requests():
        engine.step()
    settle()
    weight.data.copy_(loaded)
    found["after an edit in mid-request"] = reused("fourth")

    engine.add_request("masked", {"prompt_token_ids": prompt("fifth")}, params)
    weight.data.mul_(1.01)
    engine.step(), engine.step(), llm.apply_model(lambda model: 1)
    while engine.has_unfinished_requests():
        engine.step()
    settle()
    weight.data.copy_(loaded)
    found["after an edit, a step, and then a call that only reads"] = reused("fifth")

    if dtype == "float32":
        adapters = [LoRARequest(f"{n}", n, str(model(f"lora{n}"))) for n in (1, 2)]
        for adapter in adapters * 2:  # They take turns in one slot.
            reset()
            found["with an adapter that was swapped out and in"] = reused("sixth", adapter)
        layer.self_attn.qkv_proj.lora_b_stacked[1].data.mul_(4)  # The keys'.
        reset()
        found["after an edit of the adapter"] = reused("sixth", adapter)
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
