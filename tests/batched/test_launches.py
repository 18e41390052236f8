"""How many kernels Corral launches for a step of a manager-based task, and that its graphs record the right steps."""

import traceback
from pathlib import Path

import pytest
import torch
from insides import bare_trainer
from manager_tasks import task
from torch.utils._python_dispatch import TorchDispatchMode

import corral

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("new_process")]
CORRAL, TASKS = str(Path(corral.__file__).parent), str(Path(__file__).with_name("stand_ins"))
ROLLOUT = str(Path(CORRAL, "collection", "device", "rollout.py"))
families = pytest.mark.parametrize("family", ["isaaclab", "mjlab"])


class Launches(TorchDispatchMode):
    """Counts the operators that Corral runs to collect, also from within the task's step, but not the task's own."""

    count = 0

    def __torch_dispatch__(self, operator, _, arguments=(), keywords=None):
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)]
        if ROLLOUT in files and not operator.is_view and operator is not torch.ops.aten._unsafe_view.default:
            self.count += next(file for file in files if file.startswith((CORRAL, TASKS))).startswith(CORRAL)
        return operator(*arguments, **(keywords or {}))


@families
@pytest.mark.parametrize("members", [1, 4])
def test_a_step_with_all_its_logs_takes_at_most_30_launches(
    family, members, config, new_process, monkeypatch
):
    """The dearest kind of step: some row ends, first episodes are running, and actions are clipped."""
    launches, replay = Launches(), torch.cuda.CUDAGraph.replay

    def counted_replay(graph):
        launches.count += 1
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counted_replay)

    def launches_of_a_fragment(steps):
        new_process()
        agent = {"action_clip": 1.0, "ppo": {"variant": "rsl_rl"}}
        env = task(family, agent=agent, steps=1000, fall_age=1, tensors_on="cuda:0")
        own = {"fragment_steps": steps, "hidden": (8,), "epochs": 1, "minibatches": 1}
        chosen = {
            "population": members,
            "random_ages": True,
            "search": {"shaping.alive": {"low": 1, "high": 2}},
        }
        with bare_trainer(config(env, ppo=own, rank_by="Episode_Reward/alive", **chosen)) as trainer:
            trainer.learn(trainer.collect())  # It captures the graphs.
            env.made[0].episode_length_buf[0] = 0
            before = launches.count
            with launches:
                trainer.collect()
        return launches.count - before

    each = (launches_of_a_fragment(8) - launches_of_a_fragment(4)) / 4
    assert 10 < each <= 30


@families
def test_a_population_collects_the_same_steps_on_a_gpu_as_in_the_main_process(family, config, new_process):
    def collected(device, loop):
        new_process()
        chosen = {"population": 2, "num_envs": 3, "loop": loop, "algo": "sac", "ppo": {}}
        own = {"fragment_steps": 7, "hidden": (8,), "warm_up_steps": 0, "batch": 4, "updates_per_step": 0.05}
        env = task(family, fall_age=2, tensors_on=device)
        with bare_trainer(config(env, sac=own, steps=100, **chosen)) as trainer:
            for _ in range(2):
                trainer.learn(trainer.collect())
            replay = trainer.learner.replay
            return trainer.population.scores.means() | replay.copy_out(replay.span(replay.written * 0))

    found, expected = collected("cuda:0", "worker"), collected("cpu", "main")
    assert found.keys() == expected.keys()
    for name in expected.keys() - {"table.actions"}:  # The two engines round differently.
        assert found[name] == pytest.approx(expected[name], abs=1e-4), name
