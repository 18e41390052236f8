"""Isaac Lab 2 and 3, and what mjlab shares with them, on stand-ins."""

import json
import signal

import numpy as np
import pytest
import torch
from needs import need_module

import corral

pytestmark = pytest.mark.usefixtures("new_process")
both_versions = pytest.mark.parametrize("version", ["2", "3"])
both_families = pytest.mark.parametrize("env", ["isaaclab/Isaac-Managed", "mjlab/Mjlab-Managed"])


def make(task, max_episode_steps=None, **env_kwargs):
    settings = {"env_kwargs": env_kwargs, "max_episode_steps": max_episode_steps}
    return corral.make_vec(
        f"isaaclab/Isaac-{task}", 2, backend="inline", autoreset_mode="SameStep", **settings
    )


def step(envs):
    return envs.step(np.zeros((envs.num_envs, 1)))


def resolved(config):
    with corral.Training(config) as training:
        return training.config


def test_version_3_starts_without_isaac_sim_and_keeps_its_runtime_open():
    with make("Direct") as envs:
        assert envs.reset()[0]["policy"].tolist() == [[0], [0]]
        assert len(__import__("isaaclab").launches) == 1


def test_presets_choose_the_physics_and_change_the_agent(config, monkeypatch):
    monkeypatch.setenv("STAND_IN_ISAAC_SIM", "installed")
    presets = {"physics": "isaacsim_physx", "presets": ["state", "small"]}
    settings = resolved(config("isaaclab/Isaac-Lift", env_kwargs=presets, ppo={}))
    assert __import__("isaaclab").simulations[0].cfg.sim.physics == "isaacsim_physx"
    assert (settings.ppo.hidden, settings.read_as) == ((2,), {"privileged": "ignored"})


@pytest.mark.parametrize(
    ("version", "words"), [("2", "presets need Isaac Lab 3"), ("3", "does not take physics=ode")]
)
def test_a_preset_that_cannot_be_had_is_refused(version, words, monkeypatch):
    monkeypatch.setenv("STAND_IN_VERSION", version)
    with pytest.raises(corral.ConfigError, match=words):
        make("Direct", physics="ode")


@pytest.mark.parametrize(
    ("isaac_sim", "words"),
    [("absent", "a preset that does without it"), ("unlicensed", "accept its licence")],
)
def test_a_start_that_isaac_sim_prevents_is_explained(isaac_sim, words, monkeypatch):
    monkeypatch.setenv("STAND_IN_ISAAC_SIM", isaac_sim)
    with pytest.raises(corral.SimulatorError, match=words):
        corral.make_vec("isaaclab/Isaac-Direct", env_kwargs={"physics": "isaacsim_physx"}, max_restarts=0)


@both_versions
def test_isaac_sims_signal_handlers_are_taken_off_again(version, monkeypatch):
    monkeypatch.setenv("STAND_IN_VERSION", version)
    monkeypatch.setenv("STAND_IN_ISAAC_SIM", "installed")
    numbers = (signal.SIGABRT, signal.SIGSEGV, signal.SIGTERM)
    before = [signal.getsignal(number) for number in numbers]
    make("Direct", **({"physics": "isaacsim_physx"} if version == "3" else {})).close()
    assert [signal.getsignal(number) for number in numbers] == before


@pytest.mark.filterwarnings("ignore:This simulator resets inside")
@pytest.mark.parametrize("task", ["Managed-Camera", "Direct-Camera"])
def test_a_frame_stack_gets_each_frame_once(task):
    with pytest.warns(corral.CorralWarning, match="So compute_final_obs is off"):
        envs = make(task)
    with envs:
        envs.reset()
        # Row 0 is a step ahead, so that it ends while row 1 goes on.
        __import__("isaaclab").simulations[0].episode_length_buf[0] = 1
        assert [step(envs)[0]["camera"][1].tolist() for _ in range(2)] == [[0, 1], [1, 2]]


def test_final_observations_that_double_frames_are_pointed_out_if_asked_for():
    with pytest.warns(corral.CorralWarning, match="adds a frame twice"):
        make("Direct-Camera", compute_final_obs=True).close()


@both_versions
def test_a_tasks_rsl_rl_configuration_gives_the_settings_and_hides_groups(version, config, monkeypatch):
    monkeypatch.setenv("STAND_IN_VERSION", version)
    settings = resolved(config("isaaclab/Isaac-Lift", ppo={}))
    assert settings.read_as == {"perception": "privileged", "privileged": "ignored"}
    expected = {
        "fragment_steps": 6,
        "epochs": 2,
        "minibatches": 2,
        "learning_rate": 7e-4,
        "learning_rate_schedule": "adaptive",
        "desired_kl": 0.02,
        "gamma": 0.98,
        "gae_lambda": 0.9,
        "clip": 0.25,
        "value_clip": 0.25,
        "value_weight": 1.5,
        "entropy_weight": 0.004,
        "max_gradient_norm": 0.7,
        "hidden": (8, 4),
        "critic_hidden": (16,),
        "activation": "elu",
        "initial_deviation": 0.5,
        "normalise_observations": False,
        "normalise_rewards": False,
    }
    assert {name: getattr(settings.ppo, name) for name in expected} == expected


def test_a_task_with_only_an_rl_games_configuration_follows_that(config):
    settings = resolved(config("isaaclab/Isaac-Factory", ppo={}))
    ppo = settings.ppo
    assert (settings.read_as, settings.memory, settings.memory_size) == (
        {"privileged": "privileged"},
        "lstm",
        4,
    )
    assert (ppo.fragment_steps, ppo.minibatches, ppo.hidden) == (8, 2, (8,))
    assert (ppo.learning_rate, ppo.learning_rate_schedule) == (1e-4, "constant")


def test_kernels_are_compiled_at_the_start_which_may_take_longer_than_elsewhere():
    with make("Direct") as envs:
        assert (envs.get_attr("has_compiled")[0], envs.get_attr("common_step_counter")[0]) == (True, 0)
    names = ("isaaclab/Isaac-Ant", "my_tasks:isaaclab/Isaac-Mine", "CartPole-v1")
    assert [corral.Config(env=name).start_timeout_s for name in names] == [1800, 1800, 600]
    assert corral.Config(env=names[0], start_timeout_s=600).start_timeout_s == 600


@pytest.mark.parametrize(
    ("version", "physics"), [("2", None), ("3", "newton_mjwarp"), ("3", "isaacsim_physx")]
)
def test_render_shows_the_present_step(version, physics, monkeypatch):
    monkeypatch.setenv("STAND_IN_VERSION", version)
    if physics == "isaacsim_physx":
        monkeypatch.setenv("STAND_IN_ISAAC_SIM", "installed")
    with make("Direct", render_mode="rgb_array", **({"physics": physics} if physics else {})) as envs:
        envs.reset()
        step(envs)
        frame = envs.render()[0]
    assert (frame.shape, frame.min()) == ((4, 6, 3), 1)


@pytest.mark.parametrize("is_finite", [False, True])
def test_a_learner_does_not_bootstrap_past_a_finite_horizon(is_finite):
    def policy(observation, state):
        return torch.zeros(len(observation["policy"]), 1), {}, state

    settings = {"backend": "inline", "fragment_steps": 3, "env_kwargs": {"is_finite_horizon": is_finite}}
    with corral.Sampler("isaaclab/Isaac-Direct", policy, num_envs=1, **settings) as sampler:
        assert sampler.fragment().terminated.tolist() == [[False, False, is_finite]]


def test_a_time_limit_counts_the_steps_that_env_kwargs_have_shortened(config):
    chosen = {"max_episode_steps": 4, "env_kwargs": {"sim.dt": 0.025}}
    assert corral.train(config("isaaclab/Isaac-Direct", **chosen)).metrics["length_mean"].tolist() == [4]


@both_families
def test_the_seed_decides_what_is_drawn_at_construction(env, config, new_process):
    def mass(seed):
        new_process()
        return corral.train(config(env, seed=seed)).metrics["info/Events/mass"].item()

    assert mass(1) == mass(1) != mass(2)


@both_families
def test_each_member_gets_every_type_of_terrain_and_logs_of_its_own(env, config):
    metrics = corral.train(config(env, population=2)).metrics
    assert metrics["info/Metrics/base/terrain_type"].tolist() == [0.5, 0.5]
    assert metrics["info/Episode_Reward/alive"] == pytest.approx([3 / 0.3] * 2)


@both_families
@pytest.mark.parametrize("loop", ["worker", "main"])
def test_members_are_ranked_by_a_number_from_the_log(env, loop, config):
    run = corral.train(config(env, population=2, rank_by="Metrics/base/row", loop=loop))
    assert (run.scores, run.best_member) == ((1, 2), 1)  # The means of rows 0 and 2, and of 1 and 3.


@pytest.mark.filterwarnings("ignore:The learning rate now", "ignore:The running episodes")
@both_families
@pytest.mark.parametrize("loop", ["worker", "main"])
def test_a_curriculum_survives_a_resume(env, loop, config, new_process):
    """An episode of 3 steps moves a robot up a level."""
    run = corral.train(config(env, loop=loop))
    new_process()
    corral.resume(run.folder, steps=36)
    task = __import__("isaaclab").simulations[0]
    assert (task.common_step_counter, task.scene.terrain.terrain_levels.tolist()) == (18, [6, 6])


def test_a_curriculum_survives_a_crash(config, tmp_path):
    """Fragments have 6 steps, and an episode of 3 moves a robot up a level. The crash is in the third fragment."""
    trace = tmp_path / "trace"
    chosen = {"backend": "process", "env_kwargs": {"trace": str(trace), "crash_at": 14}}
    with pytest.warns(corral.CorralWarning, match="SIGABRT"):
        corral.train(config("isaaclab/Isaac-Managed", steps=60, **chosen))

    processes, *states = zip(*map(json.loads, trace.read_text().splitlines()), strict=True)
    states = list(zip(*states, strict=True))
    replaced = next(line for line, process in enumerate(processes) if process != processes[0])
    # A simulator's first step is its warm-up.
    assert states[replaced + 1] == (12, [4, 4], [32, 32])


@pytest.mark.filterwarnings("ignore:This simulator")
@pytest.mark.parametrize(("task", "bound"), [("Lift", 5), ("Managed", 100)])
def test_stable_baselines3_trains_on_bounded_actions_and_the_actors_groups(task, bound):
    need_module("stable_baselines3")
    from stable_baselines3 import PPO

    import corral.sb3

    with corral.sb3.make_vec(f"isaaclab/Isaac-{task}", 2, backend="inline") as envs:
        assert (envs.action_space.low.tolist(), envs.action_space.high.tolist()) == ([-bound], [bound])
        assert list(envs.observation_space) == list(envs.reset()) == ["policy"]
        PPO("MultiInputPolicy", envs, n_steps=4, batch_size=8, n_epochs=1).learn(8)


def test_stable_baselines3_gets_the_bound_and_the_group_that_are_asked_for(new_process):
    need_module("stable_baselines3")
    import corral.sb3

    chosen = {"backend": "inline", "action_bound": 2}
    with corral.sb3.make_vec("isaaclab/Isaac-Lift", 1, groups="perception", **chosen) as envs:
        assert (envs.action_space.high.tolist(), envs.reset().tolist()) == ([2], [[0]])
        results = [step(envs) for _ in range(3)]
    assert (results[0][0].tolist(), results[2][3][0]["terminal_observation"].tolist()) == ([[2]], [6])
    new_process()
    with pytest.raises(corral.ConfigError, match="Choose from perception, policy, privileged"):
        corral.sb3.make_vec("isaaclab/Isaac-Lift", 1, groups=["camera"], **chosen)
