"""From replay, an episode's last step leads to its final observation, wherever a user's code sees it."""

from typing import ClassVar

import numpy as np
import pytest
import torch
from gymnasium import spaces
from insides import bare_trainer
from short_runs import updates
from toys import Counter

import corral
from corral.data.tensors import to_numpy

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")

OWN = {"hidden": (4,), "batch": 64, "warm_up_steps": 24, "fragment_steps": 8, "normalise_observations": False}
seen = set()


def note(batch):
    columns = (batch.observation[:, 0], batch.next_observation[:, 0], batch.continuing > 0)
    seen.update(zip(*(column.tolist() for column in columns), strict=True))


def noting_loss(networks, batch):
    note(batch)
    return 0 * networks.actor(batch.observation).sum()


class NotingTD3(corral.TD3):
    def loss(self, batch):
        if batch.observation.eq(batch.observation.round()).all():  # Not the made-up batch of the first trial.
            note(batch)
        return super().loss(batch)


class Counters:
    """Counts 0, 1, 2, 3 and terminates, as a batch of tensors that resets in the same step."""

    single_observation_space, single_action_space = Counter.observation_space, Counter.action_space
    metadata: ClassVar = {"autoreset_mode": "SameStep"}
    device = "cpu"

    def __init__(self, num_envs):
        self.num_envs = num_envs

    def reset(self, seed=None, options=None):
        self.ages = torch.zeros(self.num_envs, 1)
        return self.ages, {}

    def step(self, actions):
        final = self.ages + 1
        self.ages = final % 3
        ended = final[:, 0] == 3
        return self.ages, torch.ones(self.num_envs), ended, ended & False, {"final_obs": final}


class Brightening(Counter):
    """The same count as the brightness of a picture."""

    observation_space = spaces.Box(0, 255, (16, 16, 1), np.uint8)

    def reset(self, **arguments):
        return self._picture(super().reset(**arguments)[0]), {}

    def step(self, action):
        count, *rest = super().step(action)
        return self._picture(count), *rest

    def _picture(self, count):
        return np.full((16, 16, 1), count[0], np.uint8)


def pairs_seen(**settings):
    seen.clear()
    updates(corral.Config(num_envs=2, backend="inline", **settings), 2)
    return {pair for pair in seen if pair[0] == round(pair[0])}


@pytest.mark.parametrize("env", [Counter, Counters])
@pytest.mark.parametrize(
    ("return_steps", "expected"),
    [(1, {(0, 1, True), (1, 2, True), (2, 3, False)}), (2, {(0, 2, True), (1, 3, False), (2, 3, False)})],
)
def test_an_extra_loss_sees_the_final_observation(env, return_steps, expected):
    sac = {**OWN, "return_steps": return_steps}
    at_the_newest_step = {(0, 1, True)} if return_steps == 2 else set()
    assert pairs_seen(env=env, algo="sac", sac=sac, extra_loss=noting_loss) == expected | at_the_newest_step


def test_an_algorithm_of_ones_own_sees_it():
    pairs = pairs_seen(env=Counter, algo=NotingTD3, algo_settings=OWN)
    assert pairs == {(0, 1, True), (1, 2, True), (2, 3, False)}


def test_a_final_picture_is_kept_in_a_ring_that_is_no_larger():
    sac = {**OWN, "warm_up_steps": 10**6, "replay_steps": 20}
    config = corral.Config(
        env=Brightening, algo="sac", sac=sac, channels=(1,), max_episode_steps=9, backend="inline"
    )
    with bare_trainer(config) as trainer:
        for _ in range(5):
            trainer.learn(trainer.collect())
        batch = {
            name: to_numpy(table)[0, 0] for name, table in trainer.learner.experience.sample(range(1)).items()
        }
        assert len(trainer.learner.replay.tables["raw.0"]) == 21
    is_valid = batch["outcomes"][:, 2] == 1
    before, after = (batch[name][is_valid].max(axis=(1, 2, 3)).tolist() for name in ("raw.0", "next_raw.0"))
    assert set(zip(before, after, strict=True)) == {(0, 1), (1, 2), (2, 3)}
