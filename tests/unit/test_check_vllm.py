"""The command that lists what has moved in a vLLM: on a small fake one, and on the real one."""

import re
import sys

import pytest

from tools.check_vllm import __main__ as command
from tools.check_vllm import surface, target
from tools.check_vllm.library import Library, lineage
from tools.check_vllm.reliance import Reliance
from tools.check_vllm.uses import uses_in

VLLM = {
    "__init__.py": "from ._version import __version__",
    "_version.py": "__version__ = '0.36.0'",
    "envs.py": 'environment_variables: dict = {"VLLM_OLD": lambda: 1}',
    "config/__init__.py": "from .whole import *",
    "config/whole.py": """
@config
class CacheConfig:
    block_size: int = 16
    cache_dtype: str = "auto"
@config
class VllmConfig:
    cache_config: CacheConfig | None
""",
    "base.py": """
class Trigger(Enum):
    ON_COMPUTE = 1
@dataclass
class Result:
    job: int
    ok: bool
class Root:
    def inherited(self, key): ...
    def optional(self): ...
class Manager(Root):
    def lookup(self, key, *, probe=None):
        "Looks it up."
        return 1
    def unused(self): ...
class Context: ...
def helper(size: int): ...
""",
    "pool.py": """
class Queue:
    def popleft_n(self, n): ...
class Pool:
    def __init__(self):
        self.queue = Queue()
    def start(self):
        self.null_block = None
""",
    "elsewhere.py": "",
    "runner.py": "def run_one(line): ...",
    "scheduler.py": """
class Scheduler:
    def __init__(self):
        self.publisher = None
""",
    "v1/request.py": """
class Request:
    def __init__(self):
        self.cache_salt = None
""",
    "v1/engine/core.py": """
from vllm.v1.request import Request
class EngineCore:
    def sleep(self, level=1):
        self.executor.collective_rpc("sleep")
    def add(self, request: Request): ...
""",
    "v1/core/kv_cache_utils.py": """
def _extra_keys(request):
    return request.cache_salt
def get_request_block_hasher():
    return _extra_keys
""",
    "entrypoints/chat.py": """
class Common(BaseModel):
    kv_transfer_params: dict
class ChatRequest(Common):
    messages: list
@router.post(
    "/v1/chat",
)
async def chat(request: Annotated[ChatRequest, Form()]): ...
""",
}
OURS = {
    "__init__.py": "",
    "engine/manager.py": """
from vllm import __version__, base
class Middle(base.Manager):
    def call(self, context: "base.Context"):
        return self.inherited(base.Trigger.ON_COMPUTE), base.Result(1, True)
""",
    "engine/compat.py": """
from vllm.config import VllmConfig
from vllm.pool import Pool
from .manager import Middle
_KEYED = "cache_dtype only_in_older"
class Ours(Middle):
    def lookup(self, key, *, probe): ...
    def old_hook(self): ...
def watch(pool: Pool, config: VllmConfig, anything):
    from vllm.base import helper, only_in_older
    from vllm.v1.engine.core import EngineCore
    require(pool, "null_block")
    require(anything, "publisher")
    wrap(pool.queue, "popleft_n")(print)
    wrap(sys.modules.get("vllm.runner"), "run_one")(print)
    for name in ("sleep", "add"):
        wrap(EngineCore, name)(print)
    return anything.cache_salt, anything.block_size, config.cache_config
""",
}
HOOK = "def unused(self): ..."
# A change to the fake's text, the start of a section's title, and a line that it must have.
MUTATIONS = [
    ("def helper", "def other", "Missing", "vllm.base.helper: is gone"),
    ("class Trigger", "class Other", "Missing", "vllm.base.Trigger: is gone"),
    ("class Context", "class Other", "Missing", "vllm.base.Context: is gone"),
    ("ON_COMPUTE", "ON_OTHER", "Missing", "Trigger.ON_COMPUTE: is gone"),
    ("def lookup", "def other", "Missing", "Manager.lookup: is gone"),
    ("def inherited", "def other", "Missing", "Root.inherited: is gone"),
    ("self.null_block", "self.other", "Missing", "Pool.null_block: is gone"),
    ("self.publisher", "self.other", "Missing", "Scheduler.publisher?: is gone"),
    ("def popleft_n", "def other", "Missing", "Queue.popleft_n: is gone"),
    ("def run_one", "def other", "Missing", "vllm.runner.run_one?: is gone"),
    ("def add", "def other", "Missing", "EngineCore.add: is gone"),
    ("cache_dtype", "other", "Missing", "CacheConfig.cache_dtype?: is gone"),
    ("self.cache_salt", "self.other", "Missing", "Request.cache_salt?: is gone"),
    ("environment_variables", "other", "Missing", "environment_variables: is gone, and this tool"),
    ("size: int)", "size: int, pin)", "Changed", "helper: +pin"),
    ("level=1", "level=2", "Changed", "EngineCore.sleep: -level = 1, +level = 2"),
    ("key, *, probe", "key, probe", "Changed", "Manager.lookup: -*"),
    ("def run_one", "async def run_one", "Changed", "run_one?: +async"),
    ("block_size: int", "block_size: list", "Changed", "CacheConfig.block_size?: -int, +list"),
    ("ok: bool", "ok: bool\n    fatal: bool", "Fields of records", "Result: +fatal"),
    ("job: int\n    ok: bool", "ok: bool\n    job: int", "Fields of records", "in another order"),
    (HOOK, f"{HOOK}\n    def on_step(self): ...", "New methods", "Manager.on_step: is new"),
    (HOOK, "def old_hook(self): ...", "New methods", "old_hook: is new, and we define it"),
    ("def optional", "@abc.abstractmethod\n    def optional", "New", "Root.optional: is abstract"),
    ("def add", "def swap(self): ...\n    def add", "Engine calls", "EngineCore: +swap"),
    ('rpc("sleep")', 'rpc("nap")', "Engine calls", "collective_rpc: -sleep, +nap"),
    ("/v1/chat", "/v2/chat", "Routes", "POST /v2/chat: is new"),
    ("/v1/chat", "/v2/chat", "Routes", "POST /v1/chat: is gone"),
    ("kv_transfer_params", "kv", "Fields of HTTP", "ChatRequest: -kv_transfer_params, +kv"),
    ("= 16", "= 16\n    scale: float = 1", "Config", "CacheConfig: +scale"),
    ("self.cache_salt =", "self.cache_salt = self.shift =", "Config", "Request: +shift"),
    ("VLLM_OLD", "VLLM_NEW", "Variables", "VLLM_NEW: is new"),
    ("return 1", "return 2", "Reread", "Manager.lookup: differs in 2 lines, at vllm/base.py:12"),
    ("return request.cache_salt", "return None", "Reread", "_extra_keys: differs"),
]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def mutated(old, new):
    assert sum(text.count(old) for text in VLLM.values()) == 1
    return {name: text.replace(old, new) for name, text in VLLM.items()}


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Runs the command in a fake project. It takes a target, or the files of a checkout."""
    write(tmp_path / "pendra_vllm", OURS)
    monkeypatch.setattr(command, "ROOT", tmp_path)
    monkeypatch.setattr(target, "installed", lambda: write(tmp_path / "site/vllm", VLLM))

    def run(other, *options):
        if isinstance(other, dict):
            other = write(tmp_path / "checkout/vllm", other).parent
        status = command.main([str(other), *options])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(("old", "new", "title", "line"), MUTATIONS, ids=[x[3] for x in MUTATIONS])
def test_each_kind_of_move_is_listed(check, old, new, title, line):
    status, output = check(mutated(old, new))
    assert status == 1
    assert any(part.startswith(title) and line in part for part in output.split("\n\n")), output


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return 1", "return (1)  # As before."),
        ("Looks it up.", "Finds it."),
        (HOOK, "def _private(self, other): ..."),
        ("from .whole import *", "from vllm.config.whole import VllmConfig"),
    ],
)
def test_what_we_dont_rely_on_is_not_listed(check, old, new):
    status, output = check(mutated(old, new))
    assert (status, output.splitlines()[-1]) == (0, "Nothing that we rely on has moved.")


def test_a_checkout_needs_no_build(check):
    assert check({name: text for name, text in VLLM.items() if name != "_version.py"})[0] == 0


def test_a_class_is_followed_to_its_new_module(check):
    files = mutated("def popleft_n(self, n)", "def popleft_n(self, count)")
    _, output = check(files | {"elsewhere.py": files["pool.py"], "pool.py": ""}, "--full")
    assert "vllm.pool.Pool: is in vllm.elsewhere\n      pendra_vllm/engine/compat.py:3\n" in output
    assert "Queue.popleft_n: -n, +count\n      pendra_vllm/engine/compat.py:14\n" in output
    assert "+def popleft_n(self, count):" in output
    assert "is gone" not in output


def test_imports_in_a_circle_lead_nowhere(check):
    circle = {"pool.py": "from .elsewhere import *", "elsewhere.py": "from .pool import Pool"}
    assert "vllm.pool.Pool: is gone" in check(VLLM | circle)[1]


def test_a_bad_target_is_an_error(check, tmp_path):
    for other, message in (
        ("latest", "neither a version"),
        (tmp_path / "pendra_vllm", "holds no vLLM"),
        (VLLM | {"base.py": "def ("}, "base.py"),
    ):
        status, output = check(other)
        assert status == 2
        assert message in output


def test_a_release_is_fetched_once_and_only_whole(check, tmp_path, monkeypatch):
    source = write(tmp_path / "index/vllm", VLLM)
    script = f"""#!/bin/sh
        while [ "$1" != --target ]; do shift; done
        mkdir "$2" && cp -r {source} "$2"
        [ "$3" = vllm==0.37.0 ] || {{ echo no such release >&2; exit 1; }}"""
    (uv := write(tmp_path / "bin", {"uv": script}) / "uv").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(uv.with_name("python")))
    status, output = check("0.99.0")
    assert (status, "no such release" in output) == (2, True)
    assert list((tmp_path / "build/check-vllm").iterdir()) == []
    assert check("0.37.0")[0] == 0
    uv.write_text("#!/bin/sh\nexit 1")
    assert check("0.37.0")[0] == 0


@pytest.fixture(scope="module")
def real():
    return Library(target.installed(), command.ROOT / "pendra_vllm")


def test_every_wrap_of_ours_is_found_in_the_installed_vllm(real):
    ours = real.folders["pendra_vllm"]
    reliance = Reliance(uses_in(ours), real)
    wraps = {use for use in reliance.uses if use.how == "wrap"}
    written = {
        (file.relative_to(ours.parent), number)
        for file in ours.rglob("*.py")
        for number, line in enumerate(file.read_text().splitlines(), 1)
        if re.search(r"(?<!def )\bwrap\(", line)
    }
    assert {(use.file, use.line) for use in wraps} == written
    for use in wraps.difference(*(x.uses | x.guesses for x in reliance.needs.values())):
        # Then it must be for another release.
        if (owner := real.find(use.owner)) and not owner.is_attribute:
            texts = (kind.filepath.read_text() for kind in lineage(owner))
            assert not any(f"def {use.name}(" in text for text in texts), use
        else:
            assert not real.search(use.name, "def ", r"\("), use


def test_the_installed_vllms_surface_is_seen(real):
    assert [root for root in surface.ROOTS if not real.find(root)] == []
    routes, models = surface.routes(real)
    assert {"POST /v1/chat/completions", "WEBSOCKET /v1/realtime"} <= set(routes)
    assert "kv_transfer_params" in surface.fields(models["ChatCompletionRequest"])
    records = surface.records(real, surface.CONFIG, *surface.REQUESTS)
    assert {"CacheConfig", "MultiModalConfig", "SamplingParams"} <= records.keys()
    assert "cache_dtype" in surface.fields(records["CacheConfig"])
    assert "cache_salt" in surface.fields(records["Request"])
    assert "VLLM_USE_DEEP_GEMM" in surface.variables(real)
    assert "update_weights" in surface.worker_calls(real)
    assert {"hash_block_tokens", "sha256"} <= {x.name for x in surface.hashing(real)}
