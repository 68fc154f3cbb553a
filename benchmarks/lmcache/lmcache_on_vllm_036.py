"""Restores three names that LMCache 0.5.7 expects of vLLM. Right for full attention only."""

from importlib import import_module

from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.sched.output import CachedRequestData

specs.get_kv_cache_spec_kind = lambda _: specs.KVCacheSpecKind.FULL_ATTENTION
specs.KVCacheGroup.kv_cache_spec = property(lambda group: next(iter(group.kv_cache_specs.values())))
CachedRequestData.resumed_req_ids = frozenset()

LMCacheMPConnector = import_module(
    "lmcache.integration.vllm.lmcache_mp_connector"
).LMCacheMPConnector
