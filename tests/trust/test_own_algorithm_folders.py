"""A folder that a user's algorithm trained opens, whatever else was set, and whether or not the class has a name."""

import pytest
from trust_envs import Goal

import corral
from corral.cli import main


class Mine(corral.DQN):
    defaults = {"bonus": 0.5}


@pytest.mark.filterwarnings("ignore::corral.CorralWarning")
@pytest.mark.parametrize("has_name", [True, False])
@pytest.mark.parametrize(
    "settings",
    [
        {"hindsight": True, "hindsight_share": 0.5},
        {"population": 2, "pbt": True},
        {"population": 2, "search": {"bonus": {"low": 0.1, "high": 0.9}}},
        {"schedule": [{"step": 8, "bonus": 0.25}], "engine": "torch"},
    ],
    ids=lambda settings: " ".join(settings),
)
def test_it_is_scored_reported_and_resumed(settings, has_name, tmp_path):
    algo = Mine if has_name else type("Local", (Mine,), {})
    own = {"warm_up_steps": 32, "updates_per_step": 0.05, "hidden": (4,)}
    config = corral.Config(
        env=Goal, algo=algo, algo_settings=own, steps=32, backend="inline", out=tmp_path / "run", **settings
    )
    folder = corral.train(config).folder
    again = {} if has_name else {"algo": algo}
    assert corral.evaluate(folder, 1, **again).episodes == 1
    assert main(["report", str(folder)]) == 0
    assert corral.resume(folder, steps=64, **again).step == 64
