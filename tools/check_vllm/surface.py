"""What a vLLM offers, used by us or not: an addition there can break a promise of ours."""

import ast
from collections.abc import Iterator

import griffe

from .library import Library, lineage, members, syntax

# Where each search starts. If one of these moves, that is listed too.
CONFIG = "vllm.config.VllmConfig"
REQUESTS = "vllm.v1.request.Request", "vllm.v1.engine.EngineCoreRequest"
VARIABLES = "vllm.envs.environment_variables"
CORE = "vllm.v1.engine.core.EngineCore"
HASHING = (
    "vllm.v1.core.kv_cache_utils.get_request_block_hasher",
    "vllm.v1.core.kv_cache_utils.init_none_hash",
    "vllm.v1.request.Request.update_block_hashes",
    "vllm.utils.hashing.get_hash_fn_by_name",
    "vllm.multimodal.hasher.MultiModalHasher.hash_kwargs",
    "vllm.multimodal.processing.inputs.ProcessorInputs.get_mm_hashes",
    "vllm.v1.engine.input_processor.InputProcessor._get_mm_identifier",
)
ROOTS = CONFIG, *REQUESTS, VARIABLES, CORE, *HASHING

_VERBS = "get post put patch delete head options websocket route api_route add_api_route".split()
_RECORDS = {
    "dataclass",
    "config",
    "Struct",
    "NamedTuple",
    "TypedDict",
    "BaseModel",
    "Enum",
    "IntEnum",
}


def is_record(obj: griffe.Object) -> bool:
    kinds = (kind for kind in lineage(obj) if isinstance(kind, griffe.Class))
    marks = (x for kind in kinds for x in (*kind.bases, *(d.value for d in kind.decorators)))
    return any(str(mark).partition("(")[0].rpartition(".")[2] in _RECORDS for mark in marks)


def fields(kind: griffe.Object) -> dict[str, griffe.Object]:
    """In order. Those of a plain class are the attributes that it sets."""
    label = {"instance-attribute"} if is_record(kind) else set()
    return {
        name: member
        for name, member in members(kind).items()
        if member.is_attribute and "property" not in member.labels and label <= member.labels
    }


def records(library: Library, *roots: str) -> dict[str, griffe.Object]:
    """These classes and the records in their fields, at any depth."""
    found: dict[str, griffe.Object] = {}
    left = list(filter(None, map(library.find, roots)))
    while left:
        if found.setdefault((kind := left.pop()).name, kind) is kind and is_record(kind):
            nested = (x for field in fields(kind).values() for x in library.types_of(field))
            left += [x for x in nested if is_record(x) and x.name not in found]
    return found


def variables(library: Library) -> list[str]:
    table = library.find(VARIABLES)
    match table and syntax(table):
        case ast.Assign(value=ast.Dict(keys)) | ast.AnnAssign(value=ast.Dict(keys)):
            return [str(key.value) for key in keys if isinstance(key, ast.Constant)]
    return []


def _nodes(library: Library, paths: list[str]) -> Iterator[tuple[str, ast.AST]]:
    for module in filter(None, map(library.find, paths)):
        yield from ((module.path, node) for node in ast.walk(syntax(module)))


def worker_calls(library: Library) -> list[str]:
    """The methods that vLLM itself calls on its workers, by name."""
    found = []
    for _, node in _nodes(library, library.search("collective_rpc", after=r"\w*\(\s*(method=)?\"")):
        match node:
            case ast.Call(ast.Attribute(attr=name), args, keywords) if "collective_rpc" in name:
                given = [*args[:1], *(x.value for x in keywords if x.arg == "method")]
                found += [str(x.value) for x in given if isinstance(x, ast.Constant)]
    return sorted(set(found))


def _route(node: ast.AST) -> str | None:
    match node:
        case ast.Call(ast.Attribute(ast.Name(owner), verb), args, keywords) if verb in _VERBS:
            for path in (*args[:1], *(x.value for x in keywords if x.arg == "path")):
                if owner.endswith(("router", "app")):
                    return f"{verb.upper()} " + ast.unparse(path).strip("'")
    return None


def routes(library: Library) -> tuple[list[str], dict[str, griffe.Object]]:
    """The HTTP routes, and the models that their handlers take."""
    paths = library.search(".", "(router|app)", rf"({'|'.join(_VERBS)})\(")
    found: set[str | None] = set()
    models: dict[str, griffe.Object] = {}
    for module, node in _nodes(library, [x for x in paths if x.startswith("vllm.entrypoints.")]):
        found.add(_route(node))
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and any(
            map(_route, node.decorator_list)
        ):
            scope = library.get_member(module)
            assert isinstance(scope, griffe.Module)
            given = (griffe.safe_get_annotation(x.annotation, scope) for x in node.args.args)
            models |= {x.name: x for x in library.classes_in(*given) if is_record(x)}
    return sorted(filter(None, found)), models


def hashing(library: Library) -> list[griffe.Object]:
    """The functions that make a block's hash, with those that they use in their own modules."""
    found: dict[str, griffe.Object] = {}
    left = list(filter(None, map(library.find, HASHING)))
    while left:
        if (function := left.pop()).is_function and function.path not in found:
            found[function.path] = function
            near = members(function.module) | members(function.parent or function)
            names = (getattr(x, "id", getattr(x, "attr", "")) for x in ast.walk(syntax(function)))
            left += [near[name] for name in names if name in near]
    return list(found.values())
