"""A run of format 1 keeps its CNN, its `critic` inputs and its action ranges."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from unusual_envs import reread, with_critic

import corral

FIXTURES = Path(__file__).parents[1] / "fixtures/inputs/format-1"


@pytest.mark.filterwarnings("ignore:The running episodes could not")
@pytest.mark.parametrize("name", ["reread", "batched-critic"])
def test_it_acts_and_resumes_as_the_release_that_stored_it_did(name, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "run")
    expected = json.loads((folder / "expected.json").read_text())
    space = reread().observation_space if name == "reread" else with_critic(1).single_observation_space
    space.seed(expected["observation_seed"])
    observation = space.sample()

    np.testing.assert_allclose(corral.load(folder)(observation), expected["action"], atol=1e-6)
    assert corral.evaluate(folder, 1, trust=True).mean_length == 5
    corral.resume(folder, steps=expected["resumed_step"], trust=True)
    np.testing.assert_allclose(corral.load(folder)(observation), expected["resumed_action"], atol=1e-4)
