"""What the weights of an earlier format mean is kept, by facts in their spec."""

import dataclasses
import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from unusual_envs import reread

import corral
from corral.cli import main
from corral.runs import migrations
from corral.runs.snapshots import read_snapshot, write_snapshot

FIXTURES = Path(__file__).parents[1] / "fixtures"

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")


def test_a_stored_policy_cuts_off_fractions_and_a_new_one_refuses_them(tmp_path):
    folder = FIXTURES / "format-2/picture"
    observation = json.loads((folder / "expected.json").read_text())["answers"][0]["observation"]
    pixels = np.minimum(observation["camera"], 254)
    policy = corral.load(folder)
    whole = policy.value(observation | {"camera": pixels})
    assert policy.value(observation | {"camera": pixels + 0.9}) == whole
    assert policy.value(observation | {"camera": pixels + 1}) != whole

    def counted():
        space = gymnasium.spaces.Box(0, 9, (1,), np.int32)
        return gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda _: [1], space)

    run = corral.train(corral.Config(env=counted, steps=1, num_envs=1, backend="inline", out=tmp_path))
    with pytest.raises(corral.ConfigError, match="whole number"):
        corral.load(run.folder)([1.5])


def test_a_stored_config_file_starts_a_new_run(tmp_path):
    stored = FIXTURES / "format-2/ppo/config.toml"
    assert "conventions" in stored.read_text()
    flags = ["--steps", "1", "--backend", "inline", "--out", str(tmp_path / "run")]
    assert main(["train", "--config", str(stored), *flags]) == 0


def test_a_run_of_format_1_is_a_start_for_a_new_one_that_reads_and_acts_alike(tmp_path):
    folder = FIXTURES / "inputs/format-1/reread"
    expected = json.loads((folder / "expected.json").read_text())
    space = reread().observation_space
    space.seed(expected["observation_seed"])
    flags = ["--init", str(folder), "--trust", "--steps", "1", "--out", str(tmp_path / "run")]
    assert main(["train", "--config", str(folder / "config.toml"), "--backend", "inline", *flags]) == 0
    policy = corral.load(tmp_path / "run", snapshot="first")
    np.testing.assert_allclose(policy(space.sample()), expected["action"], atol=1e-6)


def test_scores_of_32_episodes_keep_their_order_beside_more_envs():
    recent = np.empty((1, 32))
    for episode in range(45):
        recent[0, episode % 32] = episode
    stored = {"episodes": np.array([45]), "running.return": np.zeros((1, 40)), "recent.return": recent}
    (widened,) = migrations.arrays({}, {"scores": stored})["scores"]["recent.return"]
    np.testing.assert_array_equal(widened, [*range(40, 45), *[np.nan] * 8, *range(13, 40)])


@pytest.mark.parametrize(("algo", "backend"), [("ppo", "inline"), ("a3c", "process")])
def test_a_resumed_run_does_not_scale_the_actions_that_its_stored_policy_did_not(algo, backend, tmp_path):
    class PaidAboveItsFloor(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 1)
        action_space = gymnasium.spaces.Box(5000, np.inf)

        def reset(self, *, seed=None, options=None):
            return np.zeros(1, "f4"), {}

        def step(self, action):
            return np.zeros(1, "f4"), float(action[0] - 5000), True, False, {}

    settings = {"algo": algo, "backend": backend, "num_envs": 1, "steps": 1, algo: {"fragment_steps": 32}}
    run = corral.train(corral.Config(env=PaidAboveItsFloor, out=tmp_path, **settings))
    assert run.returns[0] > 1
    folder = tmp_path / f"snapshots/step-{run.step}"
    saved = read_snapshot(folder)
    unscaled = dataclasses.replace(saved.policy, scales_open_actions=False)
    write_snapshot(folder, dataclasses.replace(saved, policy=unscaled))
    assert corral.resume(tmp_path, steps=3 * run.step, env=PaidAboveItsFloor).returns == (0,)
