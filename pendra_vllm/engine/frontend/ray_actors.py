"""Gives an engine's variables to its Ray actors, which don't inherit them. Runs at the start."""

import json
import os
from typing import Any

from ...ipc.home import Home, own_variables
from ...rules.settings import HOME_VARIABLE, unquote


def _for_actors() -> dict[str, str]:
    """With absolute folders, since an actor has another working directory."""
    variables = own_variables()
    if unquote(os.environ.get(HOME_VARIABLE, "")):
        variables[HOME_VARIABLE] = str(Home.from_environ().path)
    return variables


def _set_by_job() -> dict[str, str]:
    """Every actor of a submitted job has these, and Ray refuses to be given one twice."""
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR") or "{}")
    return (job.get("runtime_env") or {}).get("env_vars") or {}


def give_variables_to_actors(config: Any) -> None:
    """`config` is vLLM's `ParallelConfig`."""
    from vllm.ray import ray_env

    if not (config.use_ray or config.data_parallel_backend == "ray"):
        return
    ray_env.DEFAULT_ENV_VAR_PREFIXES.add("PENDRA_")  # What data parallel engines are given.
    os.environ.update(variables := _for_actors())
    # The executor fills in only what a worker's node leaves unset. These must beat the node's.
    left = {*ray_env.RAY_NON_CARRY_OVER_ENV_VARS, *_set_by_job()}
    if ours := {name: value for name, value in variables.items() if name not in left}:
        given = dict(config.ray_runtime_env or {})
        config.ray_runtime_env = given | {"env_vars": given.get("env_vars", {}) | ours}
