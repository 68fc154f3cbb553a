"""Gives an engine's variables to its Ray actors, which don't inherit its environment."""

import json
import os
from typing import Any

from ..keeper.home import Home, own_variables
from ..rules.settings import HOME_VARIABLE, unquote
from .wraps import wrap

_PREFIX = "PENDRA_"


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


def pass_variables_to_ray() -> None:
    from vllm.config import ParallelConfig
    from vllm.ray import ray_env

    ray_env.DEFAULT_ENV_VAR_PREFIXES.add(_PREFIX)  # What data parallel engines are given.

    @wrap(ParallelConfig, "__post_init__")
    def add_variables(original: Any, config: Any) -> None:
        original(config)
        if not (config.use_ray or config.data_parallel_backend == "ray"):
            return
        os.environ.update(variables := _for_actors())
        # The executor fills in only what a worker's node leaves unset. These must beat the node's.
        left = {*ray_env.RAY_NON_CARRY_OVER_ENV_VARS, *_set_by_job()}
        if ours := {name: value for name, value in variables.items() if name not in left}:
            given = dict(config.ray_runtime_env or {})
            config.ray_runtime_env = given | {"env_vars": given.get("env_vars", {}) | ours}
