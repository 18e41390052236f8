"""The policy as a C header. It is checked by compiling it."""

import ctypes
import itertools
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import textwrap
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from corral import storage
from corral.data.masks import KEY
from corral.data.spaces import leaves
from corral.errors import ConfigError
from corral.policy.spec import PolicySpec
from corral.policy.torch.export.actor import Actor
from corral.policy.torch.export.c_code import Recorder, Step, literal
from corral.policy.torch.export.check import (
    NotExportable,
    Runner,
    Written,
    advice,
    freezes,
    refusing,
    require_agreement,
)
from corral.policy.torch.export.inputs import Seen, example, names_of, takes_mask
from corral.policy.torch.export.torchscript import frozen_by_a_trace
from corral.policy.torch.export.weights import plain_name
from corral.policy.trained import Trained

Layout = list[tuple[str, tuple[int, ...]]]
"""The name and shape of each leaf in an array."""

_FOR_FLOAT32 = "C takes floats. If float32 cannot hold the observations' digits, export ONNX."
_PER_LINE = 8
_HEADER = """\
/* A policy that Corral exported. It is C99, allocates nothing, and needs only libm.
 *
 * observation has these values, as the env gives them:
{observation}
 * action gets the most likely action, within its bounds. A choice is a whole number:
{action}
{about_memory} * An input that is not finite gives NaN, or for a choice one more than the last.
 * A call takes at most about {stack:,} bytes of stack.
 */
#ifndef {guard}
#define {guard}

#include <math.h>

#define POLICY_OBSERVATION_SIZE {sizes[0]}
#define POLICY_ACTION_SIZE {sizes[1]}
#define POLICY_MEMORY_SIZE {sizes[2]}

{constants}static inline void policy_act(const float *observation, float *action{memory_argument})
{{
{body}
}}

#endif
"""
_ABOUT_MEMORY = (
    " * memory is yours to keep. Fill it with zeros at an episode's start. Each call moves it on.\n"
)
_CALLER = """\
#include "policy.h"
void act(const float *observation, float *action, float *memory) {{ policy_act(observation, action{}); }}
"""


def export_header(trained: Trained, file: Path, seen: Seen) -> Written:
    """Write the policy as C, checked on the observations that were `seen`."""
    spec = trained.spec
    if pictures := [raw.leaf.label("observation") for raw in spec.features().raw if raw.picture]:
        raise NotExportable(
            f"A C header holds MLPs, GRUs and LSTMs, and {pictures[0]} is read by convolutions. Export it as ONNX."
        )
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if not (compiler and shutil.which(compiler[0])):
        raise ConfigError(
            "A header is checked by compiling it. Install a C compiler, or set CC to this machine's."
        )
    with refusing("C", spec), tempfile.TemporaryDirectory() as folder:
        if frozen := frozen_by_a_trace(trained, example(spec, seen)):
            raise freezes(frozen)
        text = _header(spec, _steps(trained, example(spec, seen, rows=1)))
        run = _compiled(spec, text, compiler, Path(folder))
        agreement = require_agreement(trained, run, seen, advice(spec, _FOR_FLOAT32), has_probabilities=False)
    storage.write_atomically(file, text.encode())
    return Written(agreement, "The comment at its top says what policy_act takes and gives.")


def _steps(trained: Trained, arrays: list[np.ndarray]) -> list[Step]:
    spec, actor = trained.spec, Actor(trained, float32=True).eval()
    recorder = Recorder({plain_name(name): tensor for name, tensor in actor.named_buffers()})
    inputs = [torch.from_numpy(array.astype(np.float32)) for array in arrays]
    for tensor, (start, _) in zip(inputs, _spans(_observation_layout(spec)), strict=False):
        recorder.bind(tensor, "observation", start)
    if spec.memory_width:
        recorder.bind(inputs[-1], "memory")
    with torch.no_grad(), recorder:
        results = actor(inputs)
    parts = len(spec.actions().leaves)
    memory = {"memory": results[parts : parts + 1]} if spec.memory_width else {}
    return recorder.steps_for({"action": results[:parts], **memory})


def _header(spec: PolicySpec, steps: Sequence[Step]) -> str:
    layouts = _observation_layout(spec), _action_layout(spec)
    constants = "".join(_table(name, values) for step in steps for name, values in step.constants.items())
    body = "\n".join(line for step in steps for line in [*_declaration(step), *step.lines])
    return _HEADER.format(
        observation=_listing(layouts[0]),
        action=_listing(layouts[1]),
        about_memory=_ABOUT_MEMORY if spec.memory_width else "",
        stack=4 * sum(step.size for step in steps),
        # With one guard for all, a second policy's header would be skipped in silence.
        guard=f"CORRAL_POLICY_{zlib.crc32((constants + body).encode()):08X}_H",
        sizes=[*map(_size, layouts), spec.memory_width],
        constants=constants,
        memory_argument=", float *memory" if spec.memory_width else "",
        body=textwrap.indent(body, "    "),
    )


def _declaration(step: Step) -> list[str]:
    return [f"float {step.array}[{step.size}];"] if step.size else []


def _table(name: str, values: np.ndarray) -> str:
    numbers = list(map(literal, values))
    rows = (", ".join(numbers[first : first + _PER_LINE]) for first in range(0, len(numbers), _PER_LINE))
    return f"static const float {name}[{len(numbers)}] = {{\n    " + ",\n    ".join(rows) + "\n};\n\n"


def _listing(layout: Layout) -> str:
    return "\n".join(
        f" *   {start} to {stop - 1}: {_as_comment(name)}, of shape {shape}"
        for (name, shape), (start, stop) in zip(layout, _spans(layout), strict=True)
        if stop > start
    )


def _as_comment(name: str) -> str:
    """In quotes, with an escape for all that could end a comment or a line, or make a trigraph."""
    return re.sub(r"[*?]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(name))


def _observation_layout(spec: PolicySpec) -> Layout:
    public = leaves(spec.public_space)
    layout = list(zip(names_of("observation", public), (tuple(leaf.shape) for leaf in public), strict=True))
    return [*layout, (KEY, (spec.actions().options,))] if takes_mask(spec) else layout


def _action_layout(spec: PolicySpec) -> Layout:
    own = spec.actions().leaves
    return list(zip(names_of("action", own), (tuple(leaf.shape) for leaf in own), strict=True))


def _spans(layout: Layout) -> Iterator[tuple[int, int]]:
    return itertools.pairwise(itertools.accumulate((math.prod(shape) for _, shape in layout), initial=0))


def _size(layout: Layout) -> int:
    return sum(math.prod(shape) for _, shape in layout)


def _compiled(spec: PolicySpec, text: str, compiler: list[str], folder: Path) -> Runner:
    (folder / "policy.h").write_text(text)
    (folder / "act.c").write_text(_CALLER.format(", memory" if spec.memory_width else ""))
    command = [*compiler, "-std=c99", "-O2", "-shared", "-fPIC", "act.c", "-o", "act.so", "-lm"]
    built = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    try:
        act = ctypes.CDLL(str(folder / "act.so")).act
    except OSError as error:
        cause = built.stderr.strip()[:300] if built.returncode else error
        raise NotExportable(
            f"{compiler[0]} did not build it for this machine: {cause}\nSet CC to a compiler that does."
        ) from None
    act.argtypes, act.restype = [ctypes.c_void_p] * 3, None
    parts, width = len(_observation_layout(spec)), _size(_action_layout(spec))

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        rows = len(arrays[0])
        flat = [array.reshape(rows, -1) for array in arrays[:parts]]
        observations = np.ascontiguousarray(np.hstack(flat), np.float32)
        actions = np.zeros((rows, width), np.float32)
        memory = np.array(arrays[-1], np.float32, order="C") if spec.memory_width else actions[:, :0]
        for row in zip(observations, actions, memory, strict=True):
            act(*(array.ctypes.data for array in row))
        return [actions, memory]

    return run
