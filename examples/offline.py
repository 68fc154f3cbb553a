"""Pendra under vLLM's offline `LLM`: offline.py [MODEL [JSON of more LLM options]]"""

import json
import sys

from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig


def main() -> None:
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    options = json.loads(sys.argv[2]) if len(sys.argv) > 2 else {}
    pendra = KVTransferConfig(kv_connector="pendra", kv_role="kv_both")
    llm = LLM(model, kv_transfer_config=pendra, max_model_len=4096, **options)

    for kind, marker in (("public", None), ("private", {"pendra_private": True})):
        document = f"A {kind} report. " + "The tide came in, and the tide went out. " * 100
        params = SamplingParams(max_tokens=4, extra_args={"kv_transfer_params": marker})
        for source in ("cold", "from RAM"):
            llm.reset_prefix_cache()  # Empties vLLM's own pool, as other traffic would.
            (output,) = llm.generate(document, params, use_tqdm=False)
            print(f"{kind}, {source}: {output.num_cached_tokens} tokens reused")


if __name__ == "__main__":
    main()
