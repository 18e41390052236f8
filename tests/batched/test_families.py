"""Isaac Gym, Habitat, ManiSkill, EnvPool, robosuite and rsl_rl's tasks, on stand-ins."""

import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from needs import need_module

import corral

STAND_INS = Path(__file__).with_name("stand_ins")
pytestmark = [
    pytest.mark.usefixtures("new_process"),
    pytest.mark.filterwarnings("ignore:This simulator resets inside"),
]


def step(envs, action=0.0):
    return envs.step(np.full((envs.num_envs, 1), action))


def idle(observation, state):
    rows = len(observation["policy"] if isinstance(observation, dict) else observation)
    return torch.zeros(rows, 1), {}, state


def fragment(env, steps, num_envs=1, **env_kwargs):
    settings = {"backend": "inline", "fragment_steps": steps, "env_kwargs": env_kwargs}
    with corral.Sampler(env, idle, num_envs=num_envs, **settings) as sampler:
        return sampler.fragment()


def test_isaac_gym_finds_the_ninja_beside_its_python(tmp_path, monkeypatch):
    monkeypatch.chdir(STAND_INS)
    monkeypatch.setenv("STAND_IN_NINJA", "its-own-ninja")
    for name in ("python", "its-own-ninja"):
        (tmp_path / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
        (tmp_path / name).chmod(0o755)
    with corral.make_vec("isaacgym/Cartpole", 1, python=str(tmp_path / "python")) as envs:
        assert envs.reset()[0].tolist() == [[10, 0]]


def test_isaac_gym_is_built_from_the_runs_seed_or_the_one_in_env_kwargs(config, new_isaac_gym):
    def trained(seed):
        new_isaac_gym()
        return corral.train(config("isaacgym/Cartpole", seed=seed)).metrics["info/mass"].item()

    def made(seed):
        new_isaac_gym()
        with corral.make_vec("isaacgym/Cartpole", 1, backend="inline", env_kwargs={"seed": seed}) as envs:
            return envs.get_attr("masses")[0]

    assert trained(1) == trained(1) != trained(2)
    assert made(1) == made(1) != made(2)


@pytest.mark.filterwarnings("ignore:random_ages is left out")
@pytest.mark.parametrize(
    ("task", "wanted", "is_random"),
    [("Cartpole", None, False), ("Cartpole", True, True), ("Factory", True, False)],
)
def test_isaac_gym_has_random_ages_only_on_request_and_never_in_assembly(
    task, wanted, is_random, config, new_isaac_gym
):
    run = corral.train(config(f"isaacgym/{task}", random_ages=wanted, num_envs=8, steps=48))
    assert ("random ages" in run.assumed["episodes"]) == is_random


def test_an_isaac_gym_task_with_named_groups_trains_as_its_files_say(config, new_isaac_gym):
    need_module("yaml")
    with corral.Training(config("isaacgym/Dextreme", ppo={})) as training:
        assert list(training)[-1].step == 24
        settings = training.config
    assert settings.read_as == {"true_pose": "privileged", "spare": "ignored"}
    expected = {
        "fragment_steps": 4,
        "minibatches": 2,
        "epochs": 3,
        "learning_rate": 2e-4,
        "learning_rate_schedule": "adaptive",
        "desired_kl": 0.016,
        "gamma": 0.998,
        "gae_lambda": 0.9,
        "clip": 0.1,
        "value_weight": 2,
        "entropy_weight": 1e-3,
        "max_gradient_norm": 1.5,
        "hidden": (12, 6),
        "critic_hidden": (20,),
        "activation": "elu",
        "initial_deviation": math.exp(-1),
        "normalise_observations": False,
    }
    assert {name: getattr(settings.ppo, name) for name in expected} == expected


def test_an_isaac_gym_task_that_overwrites_reset_buf_is_reset_all_the_same(new_isaac_gym):
    with corral.make_vec("isaacgym/Terrain", 2, backend="inline") as envs:
        envs.reset()
        step(envs)
        assert envs.reset()[0][:, 0].tolist() == [10, 10]


def test_isaac_gyms_members_take_turns_in_the_rows_and_get_the_tasks_log(config, new_isaac_gym):
    run = corral.train(config("isaacgym/Terrain", population=2, rank_by="row"))
    assert (run.scores[1], run.best_member) == (2, 1)  # The mean of rows 1 and 3.
    assert run.metrics["info/rew_alive"].tolist() == [0.5, 0.5]


@pytest.mark.filterwarnings("ignore:The learning rate now", "ignore:The running episodes")
def test_isaac_gyms_terrain_levels_survive_a_resume(config, new_isaac_gym):
    with corral.Training(config("isaacgym/Terrain")) as training:
        list(training)
        assert training.call("levels")[0] == {"by_row": [6, 4]}
    new_isaac_gym()
    with corral.Training.resume(training.config.out, steps=36) as training:
        list(training)
        assert training.call("levels")[0] == {"by_row": [9, 6]}


def test_stable_baselines3_sees_only_the_groups_that_the_tasks_actor_reads(new_isaac_gym):
    need_module("stable_baselines3", "yaml")
    import corral.sb3

    with corral.sb3.make_vec("isaacgym/Dextreme", 1, backend="inline") as envs:
        assert set(envs.reset()) == {"seen_pose"}


@pytest.fixture
def habitat(old_python, monkeypatch):
    """The settings that Habitat needs."""
    monkeypatch.chdir(STAND_INS)
    return {"python": old_python, "backend": "process"}


@pytest.mark.parametrize(
    ("overrides", "scenes"),
    [([], [["a 1", "c"], ["b", "d"]]), (['habitat.dataset.content_scenes=["b"]'], [["b"], ["b"]])],
)
def test_habitat_envs_divide_the_scenes_and_play_different_episodes(overrides, scenes, habitat):
    with corral.make_vec("HabitatPick-v0", 2, env_kwargs={"override_options": overrides}, **habitat) as envs:
        envs.reset(seed=0)
        first, second = envs.get_attr("episode")
        assert list(envs.get_attr("scenes")) == scenes and first != second


def test_habitat_is_evaluated_on_different_episodes(habitat, config):
    chosen = {"steps": 12, "read_as": {"depth": "ignored"}, **habitat}
    run = corral.train(config("HabitatPick-v0", **chosen))
    assert len(set(corral.evaluate(run.folder, 4).returns)) == 4


def test_on_maniskill_a_policy_learns_to_succeed_rather_than_hover(config):
    ppo = {"fragment_steps": 8, "hidden": (8,), "learning_rate": 0.05, "epochs": 4, "minibatches": 1}
    ppo["learning_rate_schedule"] = "constant"
    run = corral.train(config("maniskill/PickCube-v1", num_envs=64, steps=64 * 8 * 20, ppo=ppo, seed=0))
    assert run.returns[0] > 7.5  # Hovering earns 4.8, chance 6.4, and succeeding in every step 8.


def test_a_maniskill_success_ends_an_episode_only_outside_learning(config):
    with corral.make_vec("maniskill/PickCube-v1", 1, backend="inline") as envs:
        envs.reset()
        assert step(envs, 1)[2].tolist() == [True]
    metrics = corral.train(config("maniskill/PickCube-v1", env_kwargs={"succeeds_at": 2})).metrics
    assert [metrics[name].item() for name in ("length_mean", "info/success", "info/success_once")] == [
        8,
        0,
        1,
    ]


def test_a_maniskill_failure_terminates_and_a_success_that_is_reset_at_once_keeps_its_value():
    failing = fragment("maniskill/PickCube-v1", 3, succeeds_at=2, fails_at=3)
    assert failing.terminated.tolist() == [[False, False, True]]
    resetting = fragment("mani_skill:ManiSkillVectorEnv", 2, succeeds_at=2)
    assert (resetting.terminated.tolist(), resetting.truncated.tolist()) == ([[False] * 2], [[False, True]])
    assert resetting.next_observation[0, 1, 0] == 2


def test_a_seed_decides_maniskills_later_episodes_too():
    def third_goal(seed):
        with corral.make_vec("maniskill/PickCube-v1", 1, backend="inline", autoreset_mode="SameStep") as envs:
            envs.reset(seed=seed)
            step(envs, 1)
            return step(envs, 1)[0][0, 1]

    assert third_goal(1) == third_goal(1) != third_goal(2)


@pytest.mark.parametrize(
    ("env", "env_kwargs", "words"),
    [
        ("maniskill/PickCube-v1", {"has_assets": False}, "whether it may download assets"),
        (lambda: input("Shall I? "), {}, r"(?s)Shall I\?.*Corral never answers for you"),
    ],
)
def test_a_question_from_a_simulator_is_named_and_not_answered(env, env_kwargs, words):
    with pytest.raises(corral.SimulatorError, match=words):
        corral.make_vec(env, 1, env_kwargs=env_kwargs, max_restarts=0)


def test_an_envpool_without_num_envs_is_batched():
    with corral.make_vec("envpool/Count-v0", 2, backend="inline", autoreset_mode="SameStep") as envs:
        assert envs.reset(seed=7)[0].tolist() == [[0, 7], [0, 7]]
        observation, _, _, truncated, info = [envs.step(np.zeros(2, int)) for _ in range(3)][-1]
    assert (observation[0].tolist(), truncated.all(), info["final_obs"][0].tolist()) == ([0, 7], True, [3, 7])


def test_robosuites_horizon_is_a_truncation_and_an_earlier_end_is_not():
    with corral.make_vec("robosuite:GymWrapper", 1, backend="inline", autoreset_mode="SameStep") as envs:
        envs.reset()
        ends = [step(envs, action)[2:4] for action in (0, 0, 0, 1)]
    assert np.squeeze(ends).tolist() == [[False, False], [False, False], [False, True], [True, False]]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_task_for_rsl_rl_gives_its_groups_and_tells_time_outs_from_falls(version):
    steps = fragment(f"legged_tasks:Version{version}", 5, num_envs=2)
    assert steps.observation["policy"][..., 0].tolist() == [[0, 1, 0, 1, 0], [0, 1, 2, 0, 1]]
    assert torch.equal(steps.observation["critic"], -steps.observation["policy"])
    assert (steps.terminated.nonzero().tolist(), steps.truncated.nonzero().tolist()) == (
        [[0, 1], [0, 3]],
        [[1, 2]],
    )


@pytest.mark.parametrize(("version", "loop"), [(1, "worker"), (2, "main"), (3, "worker"), (3, "main")])
def test_the_log_of_a_task_for_rsl_rl_becomes_metrics_that_rank_members(version, loop, config):
    """Member 1 has the rows 1 and 3, which log the greater height and earn less."""
    run = corral.train(config(f"legged_tasks:Version{version}", population=2, rank_by="/height", loop=loop))
    assert (run.scores[1], run.best_member, run.returns[0] > run.returns[1]) == (2, 1, True)
    assert run.metrics["info//gravity"].tolist() == [9.5, 9.5]


@pytest.mark.filterwarnings("ignore:The learning rate now", "ignore:The running episodes")
def test_the_terrain_levels_of_a_task_for_rsl_rl_survive_a_resume(config):
    run = corral.train(config("legged_tasks:Version1"))
    with corral.Training.resume(run.folder, steps=36) as training:
        list(training)
        assert training.call("progress")[0] == {"counter": 18, "levels": [9, 6]}
