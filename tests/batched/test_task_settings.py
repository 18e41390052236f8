"""The env configuration of a task of mjlab or Isaac Lab: dotted env_kwargs, play, and members' own reward weights.

The stand-ins' episodes have 3 steps, and each earns the weight of `alive` times its parameter `amount`.
"""

import json
import tomllib

import numpy as np
import pytest
from manager_tasks import task
from needs import need_module

import corral

pytestmark = [
    pytest.mark.usefixtures("new_process"),
    pytest.mark.filterwarnings("ignore:The learning rate now", "ignore:The running episodes"),
]
MJLAB, ISAAC_LAB = "mjlab/Mjlab-Managed", "isaaclab/Isaac-Managed"
both_families = pytest.mark.parametrize("env", [MJLAB, ISAAC_LAB])
SHAPED = {
    "search": {"shaping.alive": {"low": 0.5, "high": 2}},
    "rank_by": "Metrics/base/row",
    "population": 3,
}


def first_reward(env, **env_kwargs):
    with corral.make_vec(env, 1, backend="inline", env_kwargs=env_kwargs) as envs:
        envs.reset()
        return envs.step(np.zeros((1, 1)))[1][0]


def rows_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@both_families
@pytest.mark.parametrize(
    "env_kwargs",
    [
        {"rewards.alive.weight": 2, "rewards.alive.params.amount": 3},
        {"rewards": {"alive": {"weight": 2, "params": {"amount": 3}}}},  # As TOML reads those names.
        {"rewards.alive.params.by_joint..*_hip": 3, "rewards.alive.params.bonus": 3},
    ],
)
def test_env_kwargs_reach_terms_and_their_parameters(env, env_kwargs):
    assert first_reward(env, **env_kwargs) == 6


@both_families
@pytest.mark.parametrize(
    ("text", "reward"),
    [
        ("rewards.alive = false\nrewards.spare_0.weight = 3", 3),
        ("[rewards.alive]\nweight = 2\n[rewards.alive.params]\n# amount = 5\n[rewards.spare_0]", 2),
        ("[rewards]\n# alive.weight = 5", 1),
    ],
)
def test_in_toml_false_turns_a_term_off_and_a_bare_heading_changes_nothing(env, text, reward):
    assert first_reward(env, **tomllib.loads(text)) == reward


@pytest.mark.parametrize(("env", "off"), [("mjlab/Mjlab-Tracking", None), (MJLAB, False)])
def test_a_table_of_terms_is_turned_off_whether_or_not_it_has_any(env, off):
    """The tracking task would ask for the motion of its command."""
    assert first_reward(env, commands=off) == 1


def test_a_term_that_shares_its_parameters_with_another_changes_alone():
    assert first_reward(MJLAB, **{"rewards.spare_0.weight": 1, "rewards.alive.params.amount": 5}) == 5 + 1


@pytest.mark.parametrize(
    ("env_kwargs", "words"),
    [
        ({"rewards.alife.weight": 2}, "rewards has no such setting. Did you mean alive"),
        (
            {"rewards.alive.params.zzz": 2},
            "rewards.alive.params has no such setting. It has amount, by_joint",
        ),
        ({"rewards.alive": 2}, "Name one of them: func, params, weight"),
        ({"rewards.alive.weight": "high"}, "is text"),
        ({"rewards.alive": "none"}, "turn it off with false"),
        ({"rewards": "none"}, "turn it off with false"),
        ({"rewards.alive.weight": [1, 2]}, "search shaping.TERM"),
        ({"scene.num_envs": 0}, "Leave it out, and set num_envs"),
        ({"play": "no"}, "true or false"),
    ],
)
def test_a_mistake_in_env_kwargs_is_named(env_kwargs, words):
    with pytest.raises(corral.ConfigError, match=words):
        first_reward(MJLAB, **env_kwargs)


def test_a_tracking_task_asks_for_its_motion(tmp_path):
    name, file = "commands.motion.motion_file", tmp_path / "walk.npz"
    with pytest.raises(corral.ConfigError, match=f"--env-kwargs {name}=PATH"):
        first_reward("mjlab/Mjlab-Tracking")
    with pytest.raises(corral.ConfigError, match=r"walk\.npz is no file"):
        first_reward("mjlab/Mjlab-Tracking", **{name: str(file)})
    np.savez(file)
    assert first_reward("mjlab/Mjlab-Tracking", **{name: str(file)}) == 1


@pytest.mark.filterwarnings("ignore:This simulator")
@pytest.mark.parametrize(("env", "version"), [(MJLAB, "3"), (ISAAC_LAB, "3"), (ISAAC_LAB, "2")])
def test_a_policy_is_evaluated_in_the_play_configuration(env, version, config, new_process, monkeypatch):
    """In that of the stand-ins, a step earns 10, and the term `spare_1` is gone."""
    monkeypatch.setenv("STAND_IN_VERSION", version)
    run = corral.train(config(env, env_kwargs={"rewards": {"spare_1": {"weight": 1}}}))
    new_process()
    result = corral.evaluate(run.folder, episodes=2, env_kwargs={"play": True}, backend="inline")
    assert (run.returns[0], result.mean_return, result.mean_length) == (6, 30, 3)


@pytest.mark.filterwarnings("ignore:This simulator")
def test_an_evaluations_own_arguments_win_whether_they_have_dots_or_tables(config, new_process):
    def evaluated(env_kwargs):
        new_process()
        return corral.evaluate(run.folder, episodes=2, env_kwargs=env_kwargs, backend="inline").mean_return

    held_out = {"rewards": {"alive": {"weight": 4}, "spare_0": {"weight": 1}}}
    run = corral.train(config(MJLAB, env_kwargs={"rewards.alive.weight": 2}, eval_env_kwargs=held_out))
    assert evaluated({}) == 3 * (4 + 1)
    assert evaluated({"rewards.alive.weight": 7}) == 3 * (7 + 1)
    assert evaluated({"rewards": {"alive": {"weight": 7}}}) == 3 * (7 + 1)


@both_families
@pytest.mark.parametrize("loop", ["worker", "main"])
def test_each_member_has_its_factor_on_the_weight_that_the_curriculum_sets(env, loop, config, new_process):
    """The weight is 4 from the start, and a step lasts 0.1 s. Logs and evaluation leave the factor out."""
    env_kwargs = {"scale_rewards_by_dt": True, "rewards.spare_0.weight": 1, "alive_weight_later": 4}
    run = corral.train(config(env, loop=loop, env_kwargs=env_kwargs, **SHAPED))
    factors = run.metrics["setting/shaping.alive"]
    assert len(set(factors)) == 3
    assert run.returns == pytest.approx(0.3 * (4 * factors + 1))
    assert run.metrics["info/Episode_Reward/alive"] == pytest.approx([4] * 3)
    new_process()
    assert corral.evaluate(run.folder, episodes=2, backend="inline").mean_return == pytest.approx(1.5)


class ForRslRl:
    """As the wrapper that Isaac Lab and mjlab have for rsl_rl."""

    num_actions, device = 1, "cpu"

    def __init__(self, num_envs):
        self.env, self.num_envs = task("mjlab")(num_envs), num_envs

    def reset(self):
        self.observation = self.env.reset()[0]

    def get_observations(self):
        return self.observation

    def step(self, actions):
        self.observation, reward, terminated, truncated, extras = self.env.step(actions)
        return self.observation, reward, terminated | truncated, {**extras, "time_outs": truncated}


@pytest.mark.filterwarnings("ignore:This simulator resets inside")
def test_a_task_in_its_wrapper_for_rsl_rl_is_shaped_too(config):
    run = corral.train(config(ForRslRl, **SHAPED))
    assert run.returns == pytest.approx(3 * run.metrics["setting/shaping.alive"])


@pytest.mark.filterwarnings("ignore::corral.CorralWarning")
def test_the_factors_follow_pbt_a_crash_and_a_resume(config, tmp_path):
    """A fragment holds 32 episodes of each member, so a score is of that fragment alone."""
    crash = {"trace": str(tmp_path / "trace"), "crash_at": 96 * 2 + 10}
    sizes = {"num_envs": 1, "steps": 96 * 4, "pbt": True, "pbt_steps": 96, "log_steps": 1}
    sizes["ppo"] = {"fragment_steps": 96, "hidden": (4,), "epochs": 1}
    run = corral.train(config(ISAAC_LAB, backend="process", env_kwargs=crash, **sizes, **SHAPED))
    assert run.restarts == 1
    corral.resume(run.folder, steps=96 * 6, backend="inline")
    rows = [row for row in rows_of(run.folder) if row.get("return_mean") is not None]
    assert len({row["setting/shaping.alive"] for row in rows}) > 3 and rows[-1]["step"] == 96 * 6
    for row in rows:
        assert row["return_mean"] == pytest.approx(3 * row["setting/shaping.alive"])


def test_shaping_a_term_that_is_missing_is_refused_and_one_without_weight_is_warned_of(config, new_process):
    def start(name):
        new_process()
        corral.train(config(MJLAB, **SHAPED | {"search": {name: {"low": 1, "high": 2}}}))

    with pytest.raises(corral.ConfigError, match=r"Did you mean shaping\.alive"):
        start("shaping.alife")
    with pytest.warns(corral.CorralWarning, match=r"rewards\.spare_0\.weight=X"):
        start("shaping.spare_0")


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore::corral.CorralWarning")
def test_on_real_go1_a_factor_earns_what_the_changed_weight_earns(config, monkeypatch):
    monkeypatch.undo()  # Takes the stand-ins off the path.
    monkeypatch.setenv("WANDB_MODE", "disabled")
    need_module("mjlab.tasks")

    def returns(**chosen):
        return corral.train(
            config("mjlab/Mjlab-Velocity-Flat-Unitree-Go1", steps=12, max_episode_steps=5, **chosen)
        )

    shaped = returns(schedule=[{"step": 0, "shaping.action_rate_l2": 3}], rank_by="Episode_Reward/upright")
    changed = returns(env_kwargs={"rewards.action_rate_l2.weight": -0.3})
    assert shaped.returns == pytest.approx(changed.returns, rel=1e-5)
