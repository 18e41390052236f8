"""What each released format stored opens whole. The answers in `expected.json` are those of the release itself."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import corral
from corral.cli import main

FIXTURES = sorted(Path(__file__).parents[1].glob("fixtures/format-*/*"))
COMMANDS = sorted(Path(__file__).parents[1].glob("fixtures/format-*/ppo/command.json"))

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")


@pytest.fixture(params=FIXTURES, ids=lambda path: f"{path.parent.name}-{path.name}")
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setenv("CORRAL_TRUST", "1")
    return shutil.copytree(request.param, tmp_path / "run")


def assert_same(found, stored):
    if isinstance(stored, dict):
        assert found.keys() == stored.keys()
        found, stored = (np.hstack([tree[key] for key in stored]) for tree in (found, stored))
    np.testing.assert_allclose(found, stored, atol=1e-5)


def assert_acts_as_stored(folder, expected, **choice):
    answers = expected.get("answers", [expected])
    agents = {answer.get("agent") for answer in answers}
    policies = {agent: corral.load(folder, agent=agent, **choice) for agent in agents}
    for answer in answers:
        policy, observation, given = (
            policies[answer.get("agent")],
            answer["observation"],
            answer.get("given", {}),
        )
        if "value" in answer:
            assert_same(policy.value(observation, **given), answer["value"])
        if "probabilities" in answer:
            assert_same(policy.distribution(observation, **given).probs, answer["probabilities"])
        assert_same(policy(observation, **given), answer["action"])


def test_a_stored_run_acts_as_it_did_and_can_be_scored_reported_and_resumed(folder, cli):
    expected = json.loads((folder / "expected.json").read_text())
    assert_acts_as_stored(folder, expected)
    for incident in folder.glob("incidents/*.json"):
        assert "came back" in cli("replay", incident, status=1).stdout
    assert corral.evaluate(folder, 1, backend="inline").step == expected["step"]
    assert main(["report", str(folder)]) == 0

    assert corral.resume(folder, steps=expected["step"] + 1).step > expected["step"]

    assert_acts_as_stored(folder, expected, snapshot=expected["step"])


@pytest.mark.parametrize("command", COMMANDS, ids=lambda file: file.parts[-3])
def test_a_stored_run_knows_the_command_that_began_it(command, tmp_path):
    folder = shutil.copytree(command.parent, tmp_path / "run")
    settings = json.loads((folder / "expected.json").read_text())["settings"]
    record = json.loads((folder / "run.json").read_text())
    del record["provenance"]["gymnasium"]  # Its version today may be another.
    (folder / "run.json").write_text(json.dumps(record))

    with pytest.warns(corral.CorralWarning, match="is finished already"):
        corral.train(corral.Config(**settings, out=folder))
    with pytest.raises(corral.ConfigError, match="num_envs is 4, but it was 2"):
        corral.train(corral.Config(**settings | {"num_envs": 4}, out=folder))
