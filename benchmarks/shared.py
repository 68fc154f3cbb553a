"""The shared tier on real stores: beside LMCache, beside raw reads, and on a slow link."""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from pendra_vllm.ipc import protocol as p
from pendra_vllm.keeper.server import THREADS
from pendra_vllm.rules.addresses import Address
from pendra_vllm.rules.units import GB
from pendra_vllm.tiers.shared.link import open_backend
from tests.support.host import Host, eventually
from tests.support.models import CHAT_MODEL, ROOT, model
from tests.support.server import Server, prompt
from tests.support.stores import Mooncake, Store, Valkey

from . import measure, report, workloads
from .contenders import Contender, LmCache, Pendra
from .disk import Prompt, Worker, add_folder_option
from .measure import BLOCK_BYTES, require
from .serving import LONG, POOL_TOKENS, SHORT, STEADY_MALLOC, pool_flags, start_all
from .workloads import FirstTokens, Samples

SLOW_LINK = 125e6  # Bytes a second: 1 Gbit/s.


def join(host: Host, url: str, has_key: bool) -> Host:
    (key := host.folder / "key").write_text("k" * 32)
    host.home.write_setting("key_file", str(key) if has_key else "none")
    host.home.write_setting("shared", url)
    return host


def first_tokens(folder: Path, rounds: int) -> None:
    """Each prompt is computed on one host, and then sent once to a fresh one."""

    @contextlib.contextmanager
    def hosts(name: str) -> Iterator[list[Contender]]:
        flags = ["--max-model-len", "8192", *pool_flags(POOL_TOKENS)]
        plain, keyed, peer = (
            kind(folder / name / str(number), model("wide"), flags, 3)
            for number, kind in enumerate((Pendra, Pendra, LmCache))
        )
        join(plain.host, store.direct_url, False), join(keyed.host, store.direct_url, True)
        keyed.name = "Pendra, with a key"
        peer.store = {"type": "resp", "host": "127.0.0.1", "port": store.port}
        peer.store["password"] = store.PASSWORD
        with contextlib.ExitStack() as stack:
            for contender in (contenders := [plain, keyed, peer]):
                stack.callback(contender.stop)
            start_all(contenders)
            yield contenders

    samples: Samples = {}
    parts = FirstTokens(samples, SHORT, rounds), FirstTokens(samples, LONG, 1)
    with Valkey(folder) as store:
        with hosts("first") as contenders:
            for contender in contenders:
                for part in parts:
                    part.use_again(contender)
                contender.rest(), contender.finish_writes()
        with hosts("fresh") as contenders:
            for contender in contenders:  # A CPU's pool gets pages at first use.
                workloads.fill(contender, POOL_TOKENS)
            for part in parts:
                part.after_a_restart(contenders, "on a fresh host")
    print(report.table([samples]))


@contextlib.contextmanager
def _worker(folder: Path, store: Store, prompt: Prompt, has_key: bool) -> Iterator[Worker]:
    with tempfile.TemporaryDirectory(dir=folder) as scratch, Host(scratch) as host:
        join(host, store.direct_url, has_key)
        with store.network:
            host.start_keeper()
        with contextlib.closing(Worker(host.home, prompt, to_pool=True)) as worker:
            eventually(lambda: worker.look_up(prompt).shared, what="the store")
            yield worker


def _raw_reader(store: Store, stack: contextlib.ExitStack) -> Callable[[], object]:
    """That client alone, with as many threads and blocks at once as the keeper has."""
    names, inside = store.names(), store.network.__enter__
    threads = stack.enter_context(ThreadPoolExecutor(THREADS["shared-read"], initializer=inside))
    client = stack.enter_context(contextlib.closing(open_backend(Address(store.direct_url))))
    threads.submit(client.connect).result()
    read = partial(client.get, most_bytes=BLOCK_BYTES + 64, take=lambda *_: None, ttl=3600)
    return lambda: list(threads.map(read, (names[at : at + 4] for at in range(0, len(names), 4))))


def reads(folder: Path, rounds: int) -> None:
    prompt, rows = Prompt(128), [["store to pool", "Pendra, GB/s", "raw, GB/s", "ratio"]]
    digests = prompt.pool.sum(axis=2)
    for kind, has_key in ((x, y) for x in (Valkey, partial(Mooncake, size="1GB")) for y in (0, 1)):
        with kind(folder) as store, contextlib.ExitStack() as stack:
            with _worker(folder, store, prompt, bool(has_key)) as worker:
                worker.store(prompt, prompt.keys, "shared_written_bytes")
            raw, comparison = _raw_reader(store, stack), measure.Comparison(prompt.size)
            raw()
            for _ in range(2 * rounds):
                with _worker(folder, store, prompt, bool(has_key)) as worker:
                    prompt.pool.fill(0), worker.look_up(prompt), worker.rest()
                    comparison.run(partial(worker.load, prompt, p.Tier.SHARED), raw)
                require((prompt.pool.sum(axis=2) == digests).all(), "the bytes changed")
            rows.append([type(store).__name__ + ", with a key" * has_key, *comparison.cells()])
    measure.print_table(*rows)


def slow_link(folder: Path, rounds: int) -> None:
    """A real model's KV in bf16. Each hit is checked by AES-GCM, and by its answer."""

    def serve(name: str) -> Server:
        host = stack.enter_context(join(Host(folder / name), store.url, True))
        return Server(host, CHAT_MODEL, "--dtype", "bfloat16")

    text = (ROOT / "docs" / "architecture.md").read_text()
    with Valkey(folder) as store, contextlib.ExitStack() as stack:
        store.links[0].rate, (first, fresh) = SLOW_LINK, map(serve, ("a", "b"))
        tokens = first.post("/tokenize", {"prompt": text}).json()["tokens"]
        first.complete(tokens[-1030:]), first.host.settle()  # By which it measures the link.
        store.empty()
        for own in (tokens[number * 1000 :][:1030] for number in range(rounds)):
            before = store.links[0].carried_bytes
            first.complete(own), first.host.settle()
            sent = store.links[0].carried_bytes - before
            answer, tiers = fresh.complete_from(own)
            require(tiers == {"shared": 1024}, f"the fresh host reused {tiers}")
            require(answer == first.complete(own), "its answer isn't a pool hit's, bit for bit")
        stored = sum(map(len, store.objects().values()))
        raw = fresh.host.status().tiers["ram"].held_bytes
        print(
            f"\n{CHAT_MODEL} at {SLOW_LINK / GB} GB/s. Of {raw:,} raw bytes, it stored "
            f"{stored / raw:.3f}. Of the last prompt's, it sent {sent / raw * rounds:.3f}."
        )


def faults(folder: Path, rounds: int) -> None:
    """What a store in trouble costs the requests that gain nothing from it."""

    def first_token(tokens: list[int]) -> float:
        return 1000 * workloads.stream(ours, tokens).arrivals[0]

    rows, ours = [["store", "RAM hit, ms", "miss, ms"]], Pendra(folder, model("llama"), [])
    with Valkey(folder) as store, contextlib.ExitStack() as stack:
        join(ours.host, store.url, True), stack.callback(ours.stop), ours.start()
        workloads.fill(ours, 2048), first_token(held := prompt("held"))
        for fault in ("well", "killed", "frozen", "full", "delayed"):
            with getattr(store, fault, contextlib.nullcontext)():
                time.sleep(1)
                hits, misses = [], []
                for number in range(7 * rounds):
                    ours.server.reset_pool(), hits.append(first_token(held))
                    misses.append(first_token(prompt((fault, number), 130)))
            rows.append([fault, measure.spread(hits, ".1f"), measure.spread(misses, ".1f")])
            time.sleep(4)
    measure.print_table(*rows)


def main() -> None:
    parts = {part.__name__: part for part in (first_tokens, reads, slow_link, faults)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=measure.positive, default=3)
    add_folder_option(parser)
    options = parser.parse_args()
    if "GLIBC_TUNABLES" not in os.environ:  # For this process too, whose reads are the raw ones.
        os.environ["GLIBC_TUNABLES"] = ":".join(f"glibc.malloc.{x}" for x in STEADY_MALLOC)
        os.execv(sys.executable, sys.orig_argv)
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.parts:
        with tempfile.TemporaryDirectory(dir=options.folder.resolve()) as folder:
            parts[name](Path(folder), options.rounds)
    print(f"\n{measure.machine()}.")


if __name__ == "__main__":
    main()
