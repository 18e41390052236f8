"""The CPU time of one call of an exported `policy.h`, compiled with -O2, on observations that keep changing.

    python benchmarks/c_header.py [RUN]

Without a run, it takes an untrained actor of the shape of mjlab's Go1: 48 inputs, ELU layers of 512, 256 and 128,
and 12 actions.
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np

import corral
from corral.cli import main

ROUNDS = 5
TIMER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "policy.h"
enum { CALLS = 10000, ROWS = 100 };
float observations[ROWS][POLICY_OBSERVATION_SIZE], action[POLICY_ACTION_SIZE], memory[POLICY_MEMORY_SIZE + 1];
volatile float kept;
int main(void) {
    for (int row = 0; row < ROWS; row++)
        for (int i = 0; i < POLICY_OBSERVATION_SIZE; i++) observations[row][i] = 2.0f * rand() / RAND_MAX - 1;
    clock_t start = clock();
    for (int call = 0; call < CALLS; call++) {
#if POLICY_MEMORY_SIZE
        policy_act(observations[call % ROWS], action, memory);
#else
        policy_act(observations[call % ROWS], action);
#endif
        kept = action[0];
    }
    printf("%f", 1e6 * (clock() - start) / CLOCKS_PER_SEC / CALLS);
}
"""


class Go1Shaped(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (48,))
    action_space = gymnasium.spaces.Box(-np.inf, np.inf, (12,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        return self.observation_space.sample(), {}

    def step(self, action: np.ndarray) -> tuple:
        return self.observation_space.sample(), 0.0, True, False, {}


def untrained(out: Path) -> Path:
    ppo = {"hidden": (512, 256, 128), "activation": "elu", "fragment_steps": 8}
    return corral.train(corral.Config(env=Go1Shaped, ppo=ppo, steps=1, backend="inline", out=out)).folder


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run = sys.argv[1] if sys.argv[1:] else untrained(folder / "run")
        if status := main(["export", str(run), "--out", str(folder / "policy.h")]):
            sys.exit(status)
        (folder / "timer.c").write_text(TIMER)
        subprocess.run(["cc", "-std=c99", "-O2", "timer.c", "-o", "timer", "-lm"], cwd=folder, check=True)
        times = [float(subprocess.check_output(folder / "timer")) for _ in range(ROUNDS)]
    print(f"{statistics.median(times):.1f} µs a call ({min(times):.1f} to {max(times):.1f})")
