"""A batched simulator's last infos reach the scores, wherever the policy acts, and also across a crash."""

import numpy as np
import pytest
from batch_toys import Counting
from insides import bare_trainer

import corral


class Telling(Counting):
    """Row r's episodes last 2 + r steps. Only odd rows have a `bonus`."""

    def __init__(self, num_envs=4, **options):
        super().__init__(num_envs, "SameStep", length=2, spread=4, **options)
        rows = self.info["row"]
        self.info |= {"bonus": 10.0 * rows, "_bonus": rows % 2 == 1, "won": rows == 0}
        self.info |= {"pose": np.ones((num_envs, 2)), "name": "text", "nested": {"depth": rows}}


def config(**settings):
    return corral.Config(env=Telling, num_envs=4, ppo={"fragment_steps": 6, "epochs": 1}, **settings)


def means_after_a_fragment(**settings):
    with bare_trainer(config(**settings)) as trainer:
        trainer.learn(trainer.collect())
        means = trainer.population.scores.means()
        return {name: one[0] for name, one in means.items()}, trainer.learner.state["parameters"].copy()


def test_each_episode_has_its_own_rows_numbers_and_a_worker_changes_no_bit():
    (here, weights), (there, same) = (means_after_a_fragment(backend=one) for one in ("inline", "process"))
    # In six steps, the rows end 3, 2, 1 and 1 episodes.
    expected = {"info/row": 7 / 7, "info/bonus": 50 / 3, "info/won": 3 / 7}
    assert {name: one for name, one in here.items() if "/" in name} == pytest.approx(expected)
    assert there == here
    np.testing.assert_array_equal(weights, same)


def test_a_crash_keeps_the_infos_of_the_episodes_before_it(tmp_path):
    failure = {"fails_at": 5, "marker": str(tmp_path / "failed")}
    with pytest.warns(corral.CorralWarning, match="SIGSEGV"):
        means, _ = means_after_a_fragment(backend="process", env_kwargs=failure)
    assert means["info/row"] == pytest.approx((0 + 0 + 1 + 2) / 4)


def test_an_evaluation_has_each_episodes_numbers(tmp_path):
    corral.train(config(backend="inline", steps=24, out=tmp_path / "run"))
    evaluation = corral.evaluate(tmp_path / "run", 4, backend="inline")
    assert [info.get("bonus") for info in evaluation.infos] == [None, 10, None, 30]
    assert evaluation.info["won"] == 0.25
