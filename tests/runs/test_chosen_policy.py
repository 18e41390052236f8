"""A run hands over its newest policy, unless an earlier one is clearly better in the envs as they are at its end."""

import json
import os
import signal
import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import corral
from corral.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:Training made the policy worse")

SIGN = spaces.Box(-1, 1, (1,), np.float32)
STEPS, WRECKED_AT = 6144, 4096
ON_POLICY = {
    "fragment_steps": 32,
    "hidden": (16,),
    "learning_rate": 3e-3,
    "learning_rate_schedule": "constant",
}
PPO = ON_POLICY | {"epochs": 4, "minibatch": 64}


class Mirror(gymnasium.Env):
    """Shows -1 or 1, and pays 1 for pushing to half of it, and 0 or less for a push at the limit. Four steps.

    From its step `turns_at` on it wants the opposite push and pays 1 less, which it tells nobody.
    """

    observation_space = action_space = SIGN

    def __init__(self, turns_at=None):
        self.turns_at, self.steps = turns_at, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.show(), {}

    def step(self, action):
        self.steps, self.age = self.steps + 1, self.age + 1
        has_turned = self.turns_at is not None and self.steps > self.turns_at
        reward = 1 - has_turned - 2 * abs(action[0] - self.sign * (-0.5 if has_turned else 0.5))
        return self.show(), float(reward), self.age == 4, False, {"miss": 1 - reward}

    def show(self):
        self.sign = self.np_random.choice([-1.0, 1.0])
        return np.float32([self.sign])


class Mirrors:
    """The same task as a batch of tensors."""

    single_observation_space = single_action_space = SIGN
    metadata, device = {"autoreset_mode": "SameStep"}, "cpu"

    def __init__(self, num_envs):
        self.num_envs = num_envs

    def reset(self, seed=None, options=None):
        self.age = 0
        return self.show(), {}

    def step(self, actions):
        self.age += 1
        reward = 1 - 2 * (actions - self.signs / 2).abs()[:, 0]
        ended = torch.full((self.num_envs,), self.age % 4 == 0)
        return self.show(), reward, ended, torch.zeros_like(ended), {}

    def show(self):
        self.signs = 2.0 * torch.randint(2, (self.num_envs, 1)) - 1
        return self.signs


def wrecking(member=None, at=WRECKED_AT, setting="learning_rate"):
    def wreck(training, run):
        if run.step >= at:
            training.set(member=member, **{setting: 1.0})

    return wreck


def config(out, **settings):
    usual = {
        "env": Mirror,
        "steps": STEPS,
        "num_envs": 4,
        "log_steps": 128,
        "backend": "inline",
        "threads": 1,
    }
    own = {} if "algo" in settings else {"ppo": PPO}
    return corral.Config(out=out, **usual | own | settings)


def miss(folder, wanted=0.5, **choice):
    """How far the policy's pushes are from the best ones."""
    pushes = corral.load(folder, **choice)([[-1.0], [1.0]])
    return np.abs(pushes.ravel() - [-wanted, wanted]).mean()


def choices(folder):
    events = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    return [event for event in events if event["event"] == "chosen"]


@pytest.fixture(scope="module")
def collapsed(tmp_path_factory):
    with pytest.warns(corral.CorralWarning, match="Training made the policy worse.*--snapshot last"):
        return corral.train(config(tmp_path_factory.mktemp("collapsed"), callbacks=[wrecking()])).folder


def test_load_eval_export_and_init_take_the_policy_from_before_a_collapse(collapsed, tmp_path, capsys):
    (choice,) = choices(collapsed)
    evaluation = corral.evaluate(collapsed, env=Mirror)
    assert main(["export", str(collapsed), "--out", str(tmp_path / "policy.pt")]) == 0
    with corral.Training(config(tmp_path / "tuned", init=collapsed)) as training:
        started_from = training.policy()

    assert miss(collapsed) < 0.15 and miss(collapsed, snapshot="last") > 0.4
    assert WRECKED_AT / 2 < evaluation.step == choice["policy_step"] <= WRECKED_AT
    assert evaluation.mean_return > 2.8 and evaluation.reason == choice["reason"]
    assert choice["reason"] in " ".join(capsys.readouterr().out.split())
    chosen = corral.load(collapsed)
    np.testing.assert_allclose(
        torch.jit.load(tmp_path / "policy.pt")(torch.ones(1, 1))[0], chosen([1.0]), atol=1e-5
    )
    np.testing.assert_array_equal(started_from([1.0]), chosen([1.0]))
    assert 0 < chosen.value([1.0]) < 4  # Its critic and its scale of rewards came along.


def test_the_best_snapshot_is_from_before_the_update_that_wrecked_the_policy(collapsed):
    assert miss(collapsed, snapshot="best") < 0.15


def test_a_resumed_run_goes_on_from_the_newest_policy_and_remembers_the_earlier_ones(collapsed, tmp_path):
    code = {"env": Mirror, "callbacks": [wrecking()]}
    halves = corral.train(config(tmp_path, steps=5120, **code)).folder
    assert choices(halves)

    corral.resume(halves, steps=STEPS, **code)

    for snapshot in ("last", None):
        assert miss(halves, snapshot=snapshot) == miss(collapsed, snapshot=snapshot)


@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "appo", "appo": PPO},
        {"algo": "a3c", "a3c": ON_POLICY | {"fragment_steps": 4}},
        {"env": Mirrors, "ppo": PPO, "loop": "worker"},
        {"ppo": PPO, "backend": "process", "workers": 2, "rank_by": "miss", "rank_order": "lowest"},
        {"algo": "td3", "td3": {"hidden": (16,), "batch": 32, "warm_up_steps": 256, "learning_rate": 3e-3}},
    ],
    ids=["appo", "a3c", "loop in the worker", "ranked by a cost", "td3"],
)
def test_every_way_of_training_is_kept_from_a_collapse(settings, tmp_path):
    corral.train(config(tmp_path, callbacks=[wrecking()], **settings))

    assert miss(tmp_path) < 0.2 and miss(tmp_path, snapshot="last") > 0.4


def test_each_member_has_its_own_choice_and_seeds_are_compared_by_their_newest(tmp_path, capsys):
    run = corral.train(
        config(tmp_path, env=f"{__name__}:Mirror", population=2, callbacks=[wrecking(member=1)])
    )

    assert [choice["member"] for choice in choices(tmp_path)] == [1]
    assert miss(tmp_path, member=0) == miss(tmp_path, member=0, snapshot="last")
    assert miss(tmp_path, member=1) < 0.15
    assert corral.load(tmp_path).member == run.best_member
    assert main(["eval", str(tmp_path), "--member", "all", "--json"]) == 0
    scores = [one["mean_return"] for one in json.loads(capsys.readouterr().out)["evaluations"]]
    assert scores[0] > 2.8 and scores[1] < 1


def test_a_curriculum_that_lowers_the_return_is_no_collapse(tmp_path):
    run = corral.train(config(tmp_path, steps=8192, env_kwargs={"turns_at": 512}))

    assert run.returns[0] < 0 and not choices(tmp_path)
    assert miss(tmp_path, wanted=-0.5) < 0.2


def test_a_collapse_after_a_curriculum_gives_the_best_policy_of_its_last_stage(tmp_path):
    corral.train(config(tmp_path, steps=10_240, env_kwargs={"turns_at": 512}, callbacks=[wrecking(at=8192)]))

    assert miss(tmp_path, wanted=-0.5) < 0.2 and miss(tmp_path, wanted=-0.5, snapshot="last") > 0.4


def test_a_run_that_learns_steadily_plays_no_extra_steps(tmp_path):
    envs = []

    with warnings.catch_warnings(action="error", category=corral.CorralWarning):
        corral.train(config(tmp_path, env=lambda: envs.append(Mirror()) or envs[-1]))

    assert sum(env.steps for env in envs) == STEPS


def test_a_run_that_is_stopped_after_its_collapse_also_hands_over_the_earlier_policy(tmp_path):
    def stop(training, run):
        if run.step == 5120:
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        corral.train(config(tmp_path, callbacks=[wrecking(), stop]))

    assert miss(tmp_path) < 0.15 and miss(tmp_path, snapshot=5120) > 0.4


def test_a_play_off_that_hangs_does_not_hold_up_a_stop(tmp_path, monkeypatch):
    def stop(training, run):
        if run.step == 5120:
            monkeypatch.setattr(Mirror, "step", lambda *_: signal.pause())
            raise ZeroDivisionError

    with pytest.warns(corral.CorralWarning, match="untested"), pytest.raises(ZeroDivisionError):
        corral.train(config(tmp_path, callbacks=[wrecking(), stop]))

    assert miss(tmp_path) == miss(tmp_path, snapshot=5120)
    assert miss(tmp_path, snapshot="best") < 0.15


def test_a_short_run_that_diverges_leaves_its_good_policy(tmp_path):
    def poison(training, run):
        if run.step == WRECKED_AT:
            training.set(learning_rate=1e38)

    with pytest.raises(corral.CorralError, match="diverged"):
        corral.train(config(tmp_path, callbacks=[poison]))

    assert miss(tmp_path) < 0.15


def test_a_run_that_collapses_and_later_diverges_leaves_its_good_policy(tmp_path):
    def poison(training, run):
        if run.step == 5632:
            training.set(learning_rate=1e38)

    with pytest.raises(corral.CorralError, match="diverged"):
        corral.train(config(tmp_path, epoch_steps=512, callbacks=[wrecking(), poison]))

    assert miss(tmp_path) < 0.15 and miss(tmp_path, snapshot="last") > 0.4


def test_a_policy_that_the_very_last_update_wrecks_is_not_handed_over(tmp_path):
    corral.train(config(tmp_path, callbacks=[wrecking(at=STEPS - 128)]))

    assert miss(tmp_path) < 0.15 and miss(tmp_path, snapshot="last") > 0.4


def test_a_collapse_is_found_while_most_of_the_recent_episodes_are_still_good(tmp_path):
    class LongMirror(Mirror):
        def step(self, action):
            observation, reward, _, *others = super().step(action)
            return observation, reward, self.age == 64, *others

    corral.train(config(tmp_path, env=LongMirror, callbacks=[wrecking(at=STEPS - 384)]))

    assert miss(tmp_path, snapshot="last") > 0.4
    assert miss(tmp_path) < 0.2 and miss(tmp_path, snapshot="best") < 0.2
