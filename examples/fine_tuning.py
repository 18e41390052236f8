"""Trains a hopper, and fine-tunes it on a robot that is half as heavy again. Needs the extra `mujoco`.

python examples/fine_tuning.py [STEPS]
"""

import sys

import gymnasium

import corral


def heavy_hopper() -> gymnasium.Env:
    env = gymnasium.make("Hopper-v5")
    env.unwrapped.model.body_mass[:] *= 1.5
    env.unwrapped.model.body_inertia[:] *= 1.5
    return env


steps = int(sys.argv[1]) if len(sys.argv) > 1 else 60_000
light = corral.train(corral.Config(env="Hopper-v5", steps=steps))
print(
    f"Unchanged, its return on the heavy robot is {corral.evaluate(light.folder, env=heavy_hopper).mean_return:.0f}."
)

for label, init in (("fine-tuned", light.folder), ("from scratch", None)):
    with corral.Training(corral.Config(env=heavy_hopper, init=init, steps=steps // 4)) as training:
        for _ in training:
            pass
        print(f"After {steps // 4:,} steps {label}, the return is {training.evaluate().mean_return:.0f}.")
