"""A GRU student beside that of rsl_rl's distillation, in the same steps and from the same teacher. It needs mjlab.

    python benchmarks/distillation.py [--out DIR] [--rows N] [--updates N] [--seeds N]

The teacher is Corral's PPO on the group `critic`, and is kept in DIR. rsl_rl's student has the settings of Isaac Lab's
recurrent one, but with Corral's sizes and passes, and sequences that use all of each rollout.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from beside_rsl_rl import DEVICE, EPISODES, make_env
from rounds import print_table
from studies import finished

import corral

TASK = "Mjlab-Cartpole-Balance"
STEPS_PER_ENV = 32
Act = Callable[[dict[str, torch.Tensor]], torch.Tensor]


def acting(policy: corral.Policy) -> Act:
    return lambda groups: torch.as_tensor(policy({name: one.cpu().numpy() for name, one in groups.items()}))


def corral_student(teacher: Path, rows: int, updates: int, seed: int) -> Act:
    settings = {
        "teacher": teacher,
        "memory": "gru",
        "num_envs": rows,
        "steps": rows * updates * STEPS_PER_ENV,
    }
    with tempfile.TemporaryDirectory() as folder:
        config = corral.Config(
            env=f"mjlab/{TASK}", algo="imitate", seed=seed, out=folder, backend="inline", **settings
        )
        return acting(corral.load(corral.train(config).folder))


def rsl_rl_student(teacher: Path, rows: int, updates: int, seed: int) -> Act:
    from mjlab.rl import RslRlVecEnvWrapper
    from rsl_rl.runners import DistillationRunner

    policy = corral.load(teacher)
    layers = {"hidden_dims": policy.spec.hidden, "activation": policy.spec.activation}
    memory = {"class_name": "RNNModel", "rnn_type": "gru", "rnn_hidden_dim": 128}
    settings = {
        "num_steps_per_env": STEPS_PER_ENV,
        "save_interval": updates,
        "obs_groups": {"student": ["actor"], "teacher": ["critic"]},
        "student": layers
        | memory
        | {"distribution_cfg": {"class_name": "GaussianDistribution", "init_std": 0.1}},
        "teacher": layers | {"class_name": "MLPModel"},
        "algorithm": {"class_name": "Distillation", "num_learning_epochs": 4, "gradient_length": 16},
    }
    env = RslRlVecEnvWrapper(make_env(TASK, rows, seed))
    runner = DistillationRunner(env, settings, None, DEVICE)
    weights = torch.tensor(policy.trained.weights["parameters"][0])
    for parameter in runner.alg.teacher.parameters():  # Corral's matrices are the transposes of torch's.
        own, weights = weights[: parameter.numel()], weights[parameter.numel() :]
        parameter.data.copy_(own.view(parameter.shape[::-1]).t())
    seen = env.get_observations()
    assert torch.allclose(runner.alg.teacher(seen).cpu(), acting(policy)(seen), atol=1e-4)
    runner.alg.teacher_loaded = True
    runner.learn(updates, init_at_random_ep_len=True)
    student = runner.alg.get_policy().eval()
    student.reset()
    return student


@torch.inference_mode()
def scores(policies: list[Act]) -> list[float]:
    """All play at once. The task's episodes end only at their time limit."""
    env = make_env(TASK, EPISODES * len(policies), seed=1000)
    groups, _ = env.reset()
    returns = torch.zeros(env.num_envs, device=DEVICE)
    parts = [slice(start, start + EPISODES) for start in range(0, env.num_envs, EPISODES)]
    for _ in range(env.max_episode_length):
        seen = [{name: group[part] for name, group in groups.items()} for part in parts]
        actions = [act(own).to(DEVICE) for act, own in zip(policies, seen, strict=True)]
        groups, reward, *_ = env.step(torch.cat(actions))
        returns += reward
    return [returns[part].mean().item() for part in parts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/distillation"))
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--updates", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=3)
    chosen = parser.parse_args()
    read_as = {"critic": "vector", "actor": "ignored"}
    teacher = finished(
        chosen.out / "teacher", env=f"mjlab/{TASK}", read_as=read_as, num_envs=256, steps=400_000
    )
    with contextlib.redirect_stdout(io.StringIO()):
        students = [
            train(teacher, chosen.rows, chosen.updates, seed)
            for seed in range(chosen.seeds)
            for train in (corral_student, rsl_rl_student)
        ]
        best, *returns = scores([acting(corral.load(teacher)), *students])
    rows = [
        [name, f"**{statistics.median(own):.1f}** ({', '.join(f'{one:.1f}' for one in own)})"]
        for name, own in (("Teacher", [best]), ("Corral", returns[::2]), ("rsl_rl", returns[1::2]))
    ]
    print_table([TASK, f"Return after {chosen.rows * chosen.updates * STEPS_PER_ENV:,} steps"], rows)


if __name__ == "__main__":
    main()
