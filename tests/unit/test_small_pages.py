"""The GPU's copy kernel, as far as it can be checked without one. tests/gpu runs it."""

import re

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from pendra_vllm.transfer.kernels import small_pages


def test_the_kernel_compiles_for_an_h100_and_moves_16_bytes_at_a_time():
    types = dict(sources="*i64", targets="*i64", sizes="*i64", count="i32", chunk="constexpr")
    source = ASTSource(small_pages.kernel, types, {"chunk": small_pages.CHUNK_WORDS})
    code = triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ptx"]
    assert set(re.findall(r"st\.global\S*", code)) == {"st.global.v2.b64"}
