"""Real mjlab's Go1 under Corral and under rsl_rl's runner, with the same actions. Run it in a Python that has both."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from needs import need_module

import corral

pytestmark = pytest.mark.heavy
TASK = "Mjlab-Velocity-Flat-Unitree-Go1"
ROWS, STEPS, LIMIT = 4, 24, 8


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("GIT_PYTHON_REFRESH", "quiet")
    need_module("mjlab")


def go1(**changes):
    """Its episodes are short, a small tilt is a fall, and the actor's observations have a history and a delay."""
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import load_env_cfg

    config = load_env_cfg(TASK)
    config.scene.num_envs, config.seed, config.episode_length_s = ROWS, 1, (LIMIT - 0.5) * 0.02
    config.terminations["fell_over"].params["limit_angle"] = math.radians(8)
    terms = config.observations["actor"].terms
    terms["joint_pos"] = dataclasses.replace(terms["joint_pos"], history_length=3, delay_max_lag=2)
    vars(config).update(changes)
    return ManagerBasedRlEnv(config, device="cpu")


class Recorded:
    """Keeps the seed of the last reset, and the actions and the count of forward passes since."""

    def __init__(self, env):
        self.env, forward = env, env.sim.forward

        def counted():
            self.forward_passes += 1
            forward()

        env.sim.forward, self.forward_passes = counted, 0

    def __getattr__(self, name):
        return getattr(self.env, name)

    def reset(self, seed=None, options=None):
        result = self.env.reset(seed=seed)
        # No reset clears these, so they would still show the step in which Corral has the kernels compiled.
        self.env.reward_manager.get_term_cfg("foot_swing_height").func.peak_heights.zero_()
        self.first_seed, self.actions, self.forward_passes = seed, [], 0
        return result

    def step(self, action):
        self.actions.append(action.clone())
        return self.env.step(action)


def logged_by_rsl_rl(seed, actions, folder):
    """By name, the mean over episodes of what the runner's logger was given."""
    from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
    from mjlab.tasks.registry import load_rl_cfg

    env = RslRlVecEnvWrapper(go1())
    agent = dataclasses.asdict(load_rl_cfg(TASK)) | {"logger": "tensorboard", "num_steps_per_env": STEPS}
    runner = MjlabOnPolicyRunner(env, agent, str(folder))
    act, take_step, remaining, episodes = runner.alg.act, runner.logger.process_env_step, iter(actions), []

    def replay(observation):
        with torch.random.fork_rng([]):  # The task draws from the same generator.
            act(observation)
        return next(remaining)

    def note(rewards, ends, extras, *rest):
        take_step(rewards, ends, extras, *rest)
        count = int(ends.sum())
        # A termination is logged as a count of rows, and all else as a mean over those that ended.
        shares = {name: count or 1 for name in extras["log"] if name.startswith("Episode_Termination/")}
        episodes.extend([{name: float(x) / shares.get(name, 1) for name, x in extras["log"].items()}] * count)

    runner.alg.act, runner.logger.process_env_step, runner.save = replay, note, lambda *_: None
    env.unwrapped.reset(seed=seed)
    runner.learn(1)
    means = {f"info/{name}": np.mean([own[name] for own in episodes]) for name in episodes[0]}
    returns, lengths = runner.logger.rewbuffer, runner.logger.lenbuffer
    return means | {
        "return_mean": np.mean(returns),
        "length_mean": np.mean(lengths),
        "episodes": len(returns),
    }


@pytest.mark.parametrize(("algo", "loop"), [("ppo", "worker"), ("sac", "main")])
def test_corral_logs_what_rsl_rls_runner_logs(algo, loop, tmp_path):
    task = Recorded(go1())
    task.task_defaults = {"ppo": {"variant": "rsl_rl"}}
    chosen = {
        "num_envs": ROWS,
        "steps": ROWS * STEPS,
        "random_ages": False,
        "backend": "inline",
        "loop": loop,
    }
    chosen |= {"algo": algo, algo: {"fragment_steps": STEPS, "hidden": (8,)}}
    run = corral.train(corral.Config(env=lambda num_envs: task, out=tmp_path / "run", **chosen))

    expected = logged_by_rsl_rl(task.first_seed, task.actions[:STEPS], tmp_path / "rsl_rl")
    assert 0 < expected["info/Episode_Termination/fell_over"] < 1
    assert {name: run.metrics[name].item() for name in expected if name in run.metrics} == pytest.approx(
        expected, rel=1e-4, abs=1e-7
    )
    assert (task.forward_passes == STEPS) == (algo == "ppo")


def test_a_final_observation_is_the_one_that_mjlab_gives_without_its_reset():
    steady = go1(auto_reset=False)
    with corral.make_vec(lambda num_envs: go1(), ROWS, backend="inline", autoreset_mode="SameStep") as envs:
        envs.reset(seed=3)
        ended, steps = np.zeros(ROWS, bool), 0
        while not ended.any():
            *_, terminated, truncated, info = envs.step(np.full((ROWS, 12), 0.3, np.float32))
            ended, steps = terminated | truncated, steps + 1

    steady.reset(seed=3)
    expected = [steady.step(torch.full((ROWS, 12), 0.3))[0] for _ in range(steps)][-1]["critic"].numpy()
    is_command = np.zeros(expected.shape[1], bool)
    is_command[45:48] = True  # mjlab turns it towards the heading only after the reset.
    for row in np.flatnonzero(ended):
        assert info["final_obs"][row]["critic"][~is_command] == pytest.approx(
            expected[row, ~is_command], abs=1e-5
        )


class Scripted(Recorded):
    """Member 0, in the even rows, stands still. Member 1 throws itself on its side."""

    def step(self, action):
        scripted = torch.zeros_like(action)
        scripted[1::2] = torch.tensor([4.0, -2.0, 6.0, 4.0, 4.0, -6.0] * 2)
        return self.env.step(scripted)


def test_the_tracking_reward_ranks_a_robot_that_falls_last_whatever_its_shaping(tmp_path):
    chosen = {"population": 2, "num_envs": 4, "steps": 4 * 60, "max_episode_steps": 60, "random_ages": False}
    chosen |= {
        "env": f"mjlab/{TASK}",
        "wrappers": [Scripted],
        "backend": "inline",
        "ppo": {"fragment_steps": 60},
    }
    chosen["search"] = {"shaping.track_linear_velocity": {"low": 1, "high": 1000}}
    with pytest.raises(corral.ConfigError, match="Episode_Reward/track_linear_velocity"):
        corral.train(corral.Config(**chosen, rank_by="Metrics/twist/error_vel_xy", out=tmp_path / "refused"))

    config = corral.Config(**chosen, rank_by="Episode_Reward/track_linear_velocity", out=tmp_path / "run")
    with corral.Training(config) as training:
        for member, factor in enumerate((1, 1000)):
            training.set(member=member, **{"shaping.track_linear_velocity": factor})
        *_, run = training
    assert run.metrics["info/Episode_Termination/fell_over"].tolist() == [0, 1]
    assert run.metrics["info/Metrics/twist/error_vel_xy"].argmin() == run.metrics["return_mean"].argmax() == 1
    assert run.best_member == 0
