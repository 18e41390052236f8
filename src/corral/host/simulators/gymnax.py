"""gymnax. `env_kwargs` are a task's parameters, or else arguments of its class."""

from __future__ import annotations

import dataclasses
from typing import Any

from ..batched import vector
from ..envs import build
from . import jax_envs, jax_interfaces


def make(request: vector.BuildRequest) -> Any:
    jax_envs.import_jax()
    gymnax = request.require("gymnax")
    build.require_known(request.task, list(gymnax.registered_envs), "gymnax")
    _, usual = gymnax.make(request.task)
    parameter_names = {field.name for field in dataclasses.fields(usual)}
    changes = {key: value for key, value in request.kwargs.items() if key in parameter_names}
    for_task = {key: value for key, value in request.kwargs.items() if key not in parameter_names}
    task, parameters = gymnax.make(request.task, **for_task)
    functions = jax_interfaces.of_gymnax(task, parameters.replace(**changes), request.limit)
    return jax_envs.JaxEnv(functions, request.rows, request.seed)
