import pytest

from pendra_vllm.keeper.cache import leases
from pendra_vllm.keeper.cache.peer import Peer
from pendra_vllm.tiers.disk import folder, runfile
from pendra_vllm.tiers.disk import index as disk
from pendra_vllm.tiers.ram import tier as ram

from .world import simulate


@pytest.mark.parametrize("seed", [*range(6), 17, 27])  # In 27, a write follows a lowered cap.
def test_the_invariants_hold(seed):
    counts = simulate(seed)
    assert min(counts[name] for name in ("blocks stored", "blocks loaded", "blocks written")) > 50
    assert counts["spills"] > 50
    assert counts["files encrypted later"] or seed not in (5, 17)
    assert counts["files at rest in kvcache2"] or seed not in (2, 5)


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (Peer, "reach", lambda peer, of_request: peer.policy.reach),
        (leases, "GRACE_SECONDS", 0),
        (runfile, "xxh3_64_digest", lambda data: bytes(8)),
        (ram.RamTier, "_evictable", lambda *_: iter(())),
        (disk, "is_lost", lambda error: True),
        (folder, "is_lost", lambda error: True),
        (leases.Leases, "ban", lambda leases, tags: None),
    ],
    ids=[
        "private saved",
        "dead worker's slots reused",
        "no checksums",
        "no eviction",
        "a read error deletes",
        "a scan error deletes",
        "erased requests store on",
    ],
)
def test_a_planted_fault_is_caught_and_names_its_seed(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError) as caught:
        for seed in range(20):
            simulate(seed)
    assert "Replay: python -m tests.simulation.world 5000" in caught.value.__notes__[0]
