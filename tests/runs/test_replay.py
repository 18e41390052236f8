"""An incident holds enough to make its failure happen again."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest
from toys import Counter, Treacherous, fail, failing_counter

import corral

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")


def test_a_rare_failure_in_training_comes_back(cli, tmp_path):
    cli("train", "toys:Treacherous", "--steps", 2048, "--out", "run")
    for incident in sorted(tmp_path.glob("run/incidents/*.json"))[:2] or ["none was caught"]:
        output = cli("replay", incident, status=1).stdout
        assert "The failure came back." in output
        assert output.count("SIGSEGV") >= 2


def test_an_incident_about_one_nan_as_earlier_releases_wrote_it_comes_back(cli, tmp_path):
    stored = json.loads((Path(__file__).parents[1] / "fixtures/format-1/ppo/incidents/0001.json").read_text())
    stored["recipe"] = stored["recipe"].replace("exception", "garbage")
    stored["summary"] = "BadValue: observation is not finite"
    (tmp_path / "incident.json").write_text(json.dumps(stored))
    assert "The failure came back." in cli("replay", "incident.json", "--trust", status=1).stdout


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_an_unseeded_episode_of_make_vec_comes_back(mode, cli, tmp_path):
    with corral.make_vec(Treacherous, 6, workers=2, autoreset_mode=mode, log_dir=tmp_path) as envs:
        envs.reset(seed=0)
        envs.action_space.seed(0)
        while not any("generator" in incident.episode for incident in envs.incidents):
            envs.step(envs.action_space.sample())
    file = max(tmp_path.glob("incidents/*.json"))
    assert "The failure came back." in cli("replay", file, status=1).stdout
    inline = cli("replay", file, "--inline", status=-signal.SIGSEGV)
    assert "toys.py" in inline.stderr


class Allergic(Counter):
    def reset(self, *, seed=None, options=None):
        self.armed = options == {"armed": True}
        return super().reset(seed=seed)

    def step(self, action):
        return fail("exception") if self.armed and np.isnan(action[0]) else super().step(action)


def test_options_and_nan_actions_are_kept_and_a_lambda_is_asked_for(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        f"import sys; sys.path += {[__file__.rpartition('/')[0]]}\nfrom test_replay import *"
    )
    with corral.make_vec(lambda: Allergic(), backend="inline") as envs:
        envs.reset(options={"armed": True})
        envs.step([[np.nan]])
        envs.incidents[0].save(tmp_path / "incident.json")
    assert "Give --env" in cli("replay", "incident.json", status=2).stderr
    result = cli("replay", "incident.json", "--env", "mine:Allergic", "--inline", status=1)
    assert "The failure came back." in result.stdout
    assert result.stderr.strip().endswith("RuntimeError: the simulator gave up")


def test_a_crash_in_render_comes_back(cli, tmp_path):
    with corral.make_vec(
        failing_counter, env_kwargs={"fault": "abort", "phase": "call"}, max_restarts=0, log_dir=tmp_path
    ) as envs:
        envs.reset()
        with pytest.raises(corral.SimulatorError):
            envs.render()
    assert "The failure came back." in cli("replay", "incidents/0001.json", status=1).stdout


def test_a_failure_that_does_not_come_back_is_said_to_be_gone(cli, tmp_path):
    failure = {"fault": "abort", "at": 3, "marker": str(tmp_path / "failed")}
    with corral.make_vec(failing_counter, env_kwargs=failure, log_dir=tmp_path) as envs:
        envs.reset(seed=4)
        for _ in range(3):
            envs.step([[0.5]])
    assert json.loads((tmp_path / "incidents/0001.json").read_text())["episode"]["seed"] == 4
    output = cli("replay", "incidents/0001.json").stdout
    assert ("has 3 actions" in output, "did not come back" in output) == (True, True)
    assert "Name an incident" in cli("replay", "incidents", status=2).stderr
