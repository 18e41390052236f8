"""The inputs and outputs of an ONNX file: Corral's own, or those that the exporters of mjlab and Isaac Lab give."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from corral.data.masks import KEY
from corral.data.spaces import leaves
from corral.policy.deployment import Deployment
from corral.policy.spec import PolicySpec
from corral.policy.torch.export.actor import Actor
from corral.policy.torch.export.inputs import PROBABILITIES, about_memory, names_of, takes_mask
from corral.policy.trained import Trained


class OwnInterface(nn.Module):
    """An input for each leaf of the observation, and an output for each of the action, with any number of rows."""

    takes_batches = True

    def __init__(self, trained: Trained, float32: bool) -> None:
        super().__init__()
        spec = trained.spec
        self.actor = Actor(trained, float32)
        self._float32 = float32
        self.metadata: dict[str, str] = {}
        self.usage = about_memory(spec)
        self.input_names = names_of("observation", leaves(spec.public_space))
        self.output_names = names_of("action", leaves(spec.action_space))
        if takes_mask(spec):
            self.input_names.append(KEY)
        if spec.memory_width:
            self.input_names.append("memory")
            self.output_names.append("next_memory")
        if spec.actions().categories:
            self.output_names.append(PROBABILITIES)

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        return self.actor(inputs)

    def as_inputs(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """The file's inputs, from those of a `Runner`."""
        return [array.astype(np.float32) for array in arrays] if self._float32 else arrays

    def run(self, session: Any, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """The file's session as a `Runner`."""
        return session.run(None, dict(zip(self.input_names, self.as_inputs(arrays), strict=True)))


class RslRlInterface(nn.Module):
    """One row in float32: `obs` and each picture give `actions`. A memory is `h_in` and `c_in` [layers, 1, units].

    Deployment code sizes its buffers by the file's shapes, so they are all fixed.
    """

    takes_batches = False

    def __init__(self, trained: Trained, deployment: Deployment) -> None:
        super().__init__()
        spec = trained.spec
        self.actor = Actor(trained, float32=True)
        self._leaves = leaves(spec.public_space)
        ranks = {(group,): rank for rank, group in enumerate(deployment.actor_groups)}
        order = sorted(
            range(len(self._leaves)), key=lambda one: ranks.get(self._leaves[one].path[:1], math.inf)
        )
        self._vectors = [index for index in order if len(self._leaves[index].shape) < 2]
        self._pictures = [index for index in order if index not in self._vectors]
        self._states = {"none": "", "gru": "h", "lstm": "hc"}[spec.memory]
        self._state_width = len(self._states) * spec.memory_size
        self._motion = list(deployment.motion)
        for name, table in deployment.motion.items():
            self.register_buffer(f"motion/{name}", torch.from_numpy(table.copy()))

        self.input_names = [
            *(["obs"] if self._vectors else []),
            *(".".join(map(str, self._leaves[index].path)) or "obs" for index in self._pictures),
            *(f"{state}_in" for state in self._states),
            *(["time_step"] if self._motion else []),
        ]
        self.output_names = ["actions", *(f"{state}_out" for state in self._states), *self._motion]
        self.usage = (
            f"As the task's own export does, it takes one row of {', '.join(self.input_names)}, "
            f"and gives {', '.join(self.output_names)}."
        )
        # mjlab lists the terms of its group "actor", which would mislead about an `obs` that holds anything else.
        is_as_described = {self._leaves[index].path[:1] for index in self._vectors} == {("actor",)}
        self.metadata = {
            key: text
            for key, text in deployment.metadata.items()
            if is_as_described or not key.startswith("observation_")
        }

    @staticmethod
    def suits(spec: PolicySpec) -> bool:
        """Whether rsl_rl could have such a policy. A wrapper may have given the task masks, agents or choices."""
        return spec.action_space["kind"] == "Box" and not spec.agents

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        given = iter(inputs)
        parts = {}
        if self._vectors:
            widths = [math.prod(self._leaves[index].shape) for index in self._vectors]
            parts = dict(zip(self._vectors, next(given).split(widths, dim=1), strict=True))
        parts |= {index: next(given) for index in self._pictures}
        arguments = [parts[index].reshape(1, *leaf.shape) for index, leaf in enumerate(self._leaves)]
        if self._states:
            arguments.append(torch.cat([next(given) for _ in self._states], dim=2).reshape(1, -1))
        action, *results = self.actor(arguments)
        if self._states:
            results = results[0].reshape(-1, 1, self._state_width).chunk(len(self._states), dim=2)
        tables = [getattr(self, f"motion/{name}") for name in self._motion]
        if tables:
            frame = next(given)[:, 0].long().clamp(max=len(tables[0]) - 1)
            tables = [table.index_select(0, frame) for table in tables]
        return action, *results, *tables

    def as_inputs(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The file's inputs, from one row of those of a `Runner`."""
        inputs = [arrays[index] for index in self._pictures]
        if self._vectors:
            inputs.insert(0, np.hstack([arrays[index].reshape(1, -1) for index in self._vectors]))
        if self._states:
            inputs += np.split(arrays[-1].reshape(-1, 1, self._state_width), len(self._states), axis=2)
        if self._motion:
            inputs.append(np.zeros((1, 1)))
        return [array.astype(np.float32) for array in inputs]

    def run(self, session: Any, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """The file's session as a `Runner`."""
        rows = []
        for row in zip(*(array[:, None] for array in arrays), strict=True):
            inputs = dict(zip(self.input_names, self.as_inputs(row), strict=True))
            action, *states = session.run(self.output_names[: 1 + len(self._states)], inputs)
            rows.append([action, np.concatenate(states, axis=2).reshape(1, -1)] if states else [action])
        return [np.concatenate(column) for column in zip(*rows, strict=True)]


Interface = OwnInterface | RslRlInterface


def interface_for(trained: Trained, float32: bool, deployment: Deployment | None) -> Interface:
    if deployment and RslRlInterface.suits(trained.spec):
        return RslRlInterface(trained, deployment).eval()
    return OwnInterface(trained, float32).eval()
