"""How the tasks of Isaac Lab, mjlab, Isaac Gym and rsl_rl are stepped, reset and logged, on stand-ins."""

import numpy as np
import pytest
import torch
from insides import bare_trainer
from manager_tasks import task

import corral
from corral.host.simulators import groups, logs

pytestmark = pytest.mark.usefixtures("new_process")
loops = pytest.mark.parametrize("loop", ["worker", "main"])
families = pytest.mark.parametrize("family", ["isaaclab", "mjlab"])
SAC = {
    "algo": "sac",
    "ppo": {},
    "sac": {"fragment_steps": 6, "hidden": (8,), "warm_up_steps": 0, "batch": 4, "updates_per_step": 0.1},
}
RL_GAMES = {"random_ages": False}
RSL_RL = {"ppo": {"variant": "rsl_rl"}}


def idle(observation, state):
    return torch.zeros(len(next(iter(observation.values()))), 1), {}, state


def fragment(env, steps, num_envs=2, **chosen):
    with corral.Sampler(
        env, idle, num_envs=num_envs, backend="inline", fragment_steps=steps, **chosen
    ) as sampler:
        return sampler.fragment()


class Forwarding:
    def __init__(self, env):
        self._inner = env

    def __getattr__(self, name):
        return getattr(self._inner, name)


class Negating:
    """Copies the attributes that it needs, and changes the observations."""

    def __init__(self, env):
        self.env, self.num_envs = env, env.num_envs
        self.single_observation_space, self.single_action_space = (
            env.single_observation_space,
            env.single_action_space,
        )

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        return {"policy": -observation["policy"]}, info

    def step(self, action):
        observation, *rest = self.env.step(action)
        observation["policy"] = -observation["policy"]
        return observation, *rest


@pytest.mark.parametrize(
    ("agent", "chosen", "is_random"),
    [
        (None, {}, True),
        ({"random_ages": True}, {"random_ages": False}, False),
        (RL_GAMES, {}, False),
        (RL_GAMES, {"task_defaults": False, **SAC}, False),
        (RL_GAMES, {"random_ages": True}, True),
    ],
)
def test_first_ages_are_random_as_under_the_tasks_trainer_unless_the_user_says(
    agent, chosen, is_random, config
):
    env = task("isaaclab", agent=agent)
    run = corral.train(config(env, **{"num_envs": 16, "steps": 96, "random_ages": None} | chosen))
    assert (len(env.made[0].episode_length_buf.unique()) > 1) == is_random
    assert ("random ages" in str(run.assumed)) == is_random


def test_rows_that_must_end_together_never_get_random_ages(config, new_process):
    chosen = {"num_envs": 16, "steps": 96, "task_defaults": False}
    assert corral.train(config(task("isaaclab", kind="FactoryEnv"), random_ages=None, **chosen)).returns == (
        3,
    )
    new_process()
    with pytest.warns(corral.CorralWarning, match="needs all its envs to end together"):
        corral.train(config(task("isaaclab", kind="FactoryEnv"), random_ages=True, **chosen))


@loops
def test_each_member_gets_the_metrics_that_isaac_lab_3_fills_in_at_a_reset(loop, config):
    run = corral.train(config(task("isaaclab"), population=2, rank_by="Metrics/success_rate", loop=loop))
    assert run.metrics["info/Metrics/base/error_vel_xy"].tolist() == [2, 3]  # Rows 0 and 2, and 1 and 3.
    assert run.scores == (0.5, 0)


@loops
@pytest.mark.parametrize("algo", [{}, SAC], ids=["ppo", "sac"])
def test_mjlab_logs_what_it_would_by_itself_while_other_rows_are_reset(algo, loop, config):
    """Row 0 falls at every second step. Row 1 has an error of 2 in each of its three."""
    chosen = {"population": 2, "num_envs": 1, "steps": 12, "loop": loop, **algo}
    metrics = corral.train(config(task("mjlab", fall_age=2), **chosen)).metrics
    assert metrics["info/Metrics/base/error_vel_xy"].tolist() == [2, 6]
    assert metrics["info/Episode_Termination/fell"].tolist() == [1, 0]
    summaries = {name: metrics[f"info/Episode_Metrics/{name}"][1] for name in ("mean", "sum", "max", "last")}
    assert summaries == {"mean": 2, "sum": 6, "max": 3, "last": 3}


@loops
def test_episodes_that_corral_shortens_have_logs_of_their_own(loop, config):
    """Row 0 falls at step 2, and Corral ends row 1 at step 3. Their resets add nothing to the other's error."""
    chosen = {"population": 2, "num_envs": 1, "steps": 12, "loop": loop, "max_episode_steps": 3}
    metrics = corral.train(config(task("mjlab", steps=5, fall_age=2), **chosen)).metrics
    assert metrics["info/Episode_Reward/alive"] == pytest.approx([2 / 0.45, 3 / 0.45])
    assert metrics["info/Metrics/base/error_vel_xy"][0] == 2


@pytest.mark.filterwarnings("error::corral.CorralWarning")
@loops
def test_under_rsl_rls_update_mjlab_makes_one_pass_a_step_and_time_limits_keep_the_old_episode(loop, config):
    env = task("mjlab", agent=RSL_RL, fall_age=1)
    with bare_trainer(config(env, loop=loop)) as trainer:
        trainer.learn(trainer.collect())
        before = env.made[0].passes
        steps = trainer.collect()
        assert env.made[0].passes - before == 6
        assert steps.truncated[0, 1].tolist() == [False, False, True] * 2
        if loop == "main":
            assert steps.final_observations[0][0, 1, 2].item() == 2


@pytest.mark.parametrize(
    ("agent", "chosen"),
    [
        (None, {}),
        (RSL_RL, {"task_defaults": False}),
        (RSL_RL, {"ppo": {"variant": "standard", "fragment_steps": 6}}),
    ],
)
def test_the_standard_ppo_gets_mjlabs_final_observations(agent, chosen, config):
    with bare_trainer(config(task("mjlab", agent=agent), loop="main", **chosen)) as trainer:
        assert trainer.collect().final_observations[0][0, 1, 2].item() == 3


def test_mjlab_gives_final_observations_and_goes_on_as_if_nobody_had_looked():
    env = task("mjlab", groups=["camera"], fall_age=2)
    steps = fragment(env, 3)
    assert steps.next_observation["camera"].tolist()[0][1] == [1, 2]
    assert steps.next_observation["camera"].tolist()[1] == [[0, 1], [1, 2], [2, 3]]
    # The last two steps each end an episode, and are observed twice with the same random numbers.
    noise = env.made[0].observation_manager.noise
    assert noise[-4] == noise[-3] != noise[-2] == noise[-1]


def test_mjlab_is_reset_by_hand_if_its_configuration_says_so(config):
    metrics = corral.train(config("mjlab/Mjlab-Managed", env_kwargs={"auto_reset": False})).metrics
    assert metrics["length_mean"].tolist() == [3]
    assert metrics["info/Episode_Reward/alive"] == pytest.approx([3 / 0.3])


@families
def test_a_wrapper_that_forwards_keeps_the_final_observations(family):
    steps = fragment(task(family), 4, wrappers=[Forwarding])
    assert steps.next_observation["policy"][0, :, 0].tolist() == [1, 2, 3, 1]


@families
def test_a_final_observation_that_a_wrapper_has_not_changed_with_the_others_is_not_used(family):
    with pytest.warns(corral.CorralWarning, match="the one before it stands in"):
        steps = fragment(task(family, groups=["policy"]), 4, wrappers=[Negating])
    assert steps.next_observation["policy"][0, :, 0].tolist() == [-1, -2, -2, -1]


@families
def test_cameras_are_pictures_of_their_real_type_whatever_the_task_declares(family, config):
    run = corral.train(config(task(family, groups=["bytes", "policy", "scaled"]), steps=12))
    policy = corral.load(run.folder)
    assert [reading.kind for reading in policy.spec.readings] == ["picture", "vector", "picture"]
    kinds = [(part["dtype"], part["high"].max()) for part in policy.spec.observation_space["parts"]]
    assert kinds == [("|u1", 255), ("<f4", np.inf), ("<f4", np.inf)]


@pytest.mark.filterwarnings("ignore:The learning rate now", "ignore:The running episodes")
@loops
def test_a_policy_that_read_cameras_as_they_were_declared_goes_on_reading_them_so(
    loop, config, monkeypatch, new_process
):
    env = task("mjlab", groups=["bytes", "policy", "scaled"])
    chosen = {"steps": 12, "loop": loop, "read_as": {"bytes": "picture", "scaled": "picture"}}
    with monkeypatch.context() as earlier:
        earlier.setattr(groups, "_fit", lambda leaf, example: None)
        run = corral.train(config(env, **chosen))

    def pictures(folder):
        return [raw.picture for raw in corral.load(folder).spec.features().raw]

    trained = pictures(run.folder)
    assert [(picture.dtype, picture.logarithmic) for picture in trained] == [("<f4", True)] * 2
    new_process()
    assert corral.evaluate(run.folder, env=env, episodes=2).mean_length == 3
    new_process()
    assert pictures(corral.train(config(env, init=str(run.folder), **chosen)).folder) == trained
    new_process()
    assert pictures(corral.resume(run.folder, env=env, steps=24).folder) == trained


@pytest.mark.parametrize(("family", "version"), [("mjlab", "3"), ("isaaclab", "2")])
def test_ranking_by_an_error_that_a_fall_keeps_low_is_refused(
    family, version, config, monkeypatch, new_process
):
    monkeypatch.setenv("STAND_IN_VERSION", version)
    chosen = {"population": 2, "rank_by": "Metrics/base/error_vel_xy", "rank_order": "lowest"}
    with pytest.raises(corral.ConfigError, match=r"falls at once.*Episode_Reward/track_velocity"):
        corral.train(config(task(family, fall_age=2), **chosen))
    new_process()
    assert corral.train(config(task(family), **chosen)).best_member == 0  # Nothing can fall here.


def test_keeping_the_best_snapshot_by_such_an_error_is_refused(config):
    chosen = {"best_by": "eval_info/Metrics/base/error_vel_xy", "best_order": "lowest", "eval_steps": 12}
    with pytest.raises(corral.ConfigError, match=r"falls at once.*eval_info/Episode_Reward/track_velocity"):
        corral.train(config(task("mjlab", fall_age=2), **chosen))


@pytest.mark.filterwarnings("ignore:The learning rate now", "ignore:The running episodes")
def test_a_stored_run_that_ranks_by_such_an_error_resumes(config, monkeypatch, new_process):
    env = task("mjlab", fall_age=2)
    with monkeypatch.context() as earlier:
        earlier.setattr(logs, "_SUMMED_ERRORS", ())
        run = corral.train(config(env, rank_by="Metrics/base/error_vel_xy", rank_order="lowest"))
    new_process()
    with pytest.warns(corral.CorralWarning, match="falls at once.*with init"):
        assert corral.resume(run.folder, env=env, steps=36).steps == 36


class WithoutTimeOuts:
    """A task for rsl_rl whose limit is 5. Row 0 falls at step 3, and the others end at `last_step`."""

    num_actions, device, max_episode_length = 1, "cpu", 5

    def __init__(self, num_envs, last_step, ages, cfg=None):
        self.num_envs, self.last_step, self.ages, self.cfg = num_envs, last_step, ages, cfg
        self.reset()

    def reset(self):
        setattr(self, self.ages, torch.zeros(self.num_envs, dtype=torch.long))

    def get_observations(self):
        return {"policy": torch.zeros(self.num_envs, 1)}

    def step(self, actions):
        assert not torch.is_grad_enabled()
        ages = getattr(self, self.ages).add_(1)
        done = (ages >= self.last_step) | ((ages == 3) & (torch.arange(self.num_envs) == 0))
        ages[done] = 0
        return self.get_observations(), torch.ones(self.num_envs), done, {}


@pytest.mark.filterwarnings("ignore:This simulator resets inside")
@pytest.mark.parametrize("ages", ["episode_length_buf", "hidden"])
@pytest.mark.parametrize("last_step", [4, 5, 6])
def test_a_task_for_rsl_rl_that_gives_no_time_outs_is_truncated_at_its_limit(last_step, ages):
    steps = fragment(
        WithoutTimeOuts, 12, env_kwargs={"last_step": last_step, "ages": ages}, wrappers=[Forwarding]
    )
    assert steps.terminated.nonzero().tolist() == [[0, step] for step in (2, 5, 8, 11)]
    assert steps.truncated.nonzero().tolist() == [[1, step] for step in range(last_step - 1, 12, last_step)]


@pytest.mark.filterwarnings("ignore:This simulator resets inside")
def test_a_finite_horizon_without_time_outs_still_terminates():
    options = {
        "last_step": 5,
        "ages": "episode_length_buf",
        "cfg": type("Finite", (), {"is_finite_horizon": True}),
    }
    assert fragment(WithoutTimeOuts, 5, env_kwargs=options).terminated[1, 4]
