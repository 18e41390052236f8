"""`batch.info` and `batch.raw_observation`: they belong to their samples, from every kind of env."""

import pytest
import torch
from goal_envs import LineToTheGoal
from insides import bare_trainer
from signal_envs import BatchedTollGames, TensorTolls, Tolls, TollsInTurns, vector_of_tolls
from torch import nn

import corral
from corral.runs.metrics import last_rows

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")


def mismatch(batch):
    """0 where a sample's info and raw observation are those of its step, as the envs promise them."""
    count, parity = batch.raw_observation["count"][:, 0], batch.raw_observation["parity"]
    expected = {"cost": count + 10, "parts/twice": 2 * count, "is_last": (count % 4 == 2).float()}
    return (
        sum((batch.info[key] - value).abs() for key, value in expected.items())
        + (parity - 5 - count % 2).abs()
    )


class Reader(corral.Algorithm):
    learns_from = "fragments"
    defaults = {"fragment_steps": 8}

    def build(self):
        self.actor = nn.Linear(self.observation_size, 1)

    def act(self, observation):
        return torch.distributions.Normal(self.actor(observation), 1.0)

    def loss(self, batch):
        self.log(**self.read(batch))
        return self.actor(batch.observation).mean()

    def read(self, batch):
        return {"mismatch": mismatch(batch), "cost": batch.info["cost"]}


class ReplayReader(Reader):
    learns_from = "replay"
    defaults = {"warm_up_steps": 0, "batch": 64, "updates_per_step": 0.1, "normalise_observations": True}


def reading(read, base=Reader):
    return type("Reader", (base,), {"read": lambda self, batch: read(batch)})


def metrics_of(fragments=2, **chosen):
    with bare_trainer(
        corral.Config(**{"backend": "inline", "num_envs": 3, "threads": 1} | chosen)
    ) as trainer:
        return [trainer.learn(trainer.collect()) for _ in range(fragments)]


def assert_all_match(metrics):
    for update in metrics:
        found = {name: values for name, values in update.items() if name.startswith(("mismatch", "cost"))}
        assert found
        for name, values in found.items():
            assert (values == 0).all() if name.startswith("mismatch") else (values > 10).all(), name


ENVS = {
    "single": {"env": Tolls},
    **{
        mode: {"env": vector_of_tolls, "env_kwargs": {"mode": mode}}
        for mode in ("NextStep", "SameStep", "Disabled")
    },
    "tensors": {"env": TensorTolls, "loop": "main"},
    "in the worker": {"env": TensorTolls, "loop": "worker"},
}


@pytest.mark.parametrize("algo", [Reader, ReplayReader])
@pytest.mark.parametrize("name", ENVS)
def test_each_sample_has_its_own_steps_numbers_and_not_the_episodes_sum(name, algo):
    assert_all_match(metrics_of(algo=algo, population=2, info_metrics=["cost:sum"], **ENVS[name]))


@pytest.mark.parametrize("env", [TollsInTurns, BatchedTollGames])
def test_each_move_of_a_game_has_its_own_agents_numbers(env):
    groups = {"agent_groups": {"a": "a_*", "b": "b_*"}} if env is BatchedTollGames else {}
    assert_all_match(metrics_of(3, env=env, algo=Reader, info_metrics=["cost:sum"], **groups))


@pytest.mark.gpu
@pytest.mark.parametrize("algo", [Reader, ReplayReader])
def test_they_come_from_a_simulator_on_a_gpu(algo):
    assert_all_match(
        metrics_of(3, env=TensorTolls, env_kwargs={"device": "cuda:0"}, algo=algo, loop="worker")
    )


def mismatches_in_an_extra_loss(**chosen):
    found = []

    def spy(networks, batch):
        found.append(mismatch(batch).sum().item())
        return networks.actor(batch.observation).mean()

    chosen = {"env": Tolls, "backend": "inline", "num_envs": 2, "extra_loss": spy} | chosen
    with bare_trainer(corral.Config(**chosen)) as trainer:
        found.clear()  # Of the trial.
        trainer.learn(trainer.collect())
    return set(found)


@pytest.mark.parametrize("algo", ["ppo", "a3c", "sac"])
def test_an_extra_loss_gets_them(algo):
    own = {"warm_up_steps": 0, "updates_per_step": 0.1} if algo == "sac" else {"fragment_steps": 25}
    assert mismatches_in_an_extra_loss(algo=algo, **{algo: own | {"hidden": ()}}) == {0}


def test_a_crash_loses_none_of_the_other_steps_numbers(tmp_path):
    marker = tmp_path / "crashed"
    chosen = {"env_kwargs": {"crash_marker": str(marker)}, "backend": "process", "workers": 1}
    assert mismatches_in_an_extra_loss(ppo={"fragment_steps": 8}, **chosen) == {0}
    assert marker.exists()


def test_replay_keeps_them_through_a_resume(tmp_path):
    corral.train(corral.Config(env=Tolls, backend="inline", algo=ReplayReader, steps=64, out=tmp_path))
    assert corral.resume(tmp_path, steps=96, algo=ReplayReader).step > 64
    assert last_rows(tmp_path, members=1)["mismatch"] == 0


def test_only_what_is_read_is_stored():
    def slot_bytes(read):
        with bare_trainer(
            corral.Config(env=Tolls, backend="inline", algo=reading(read, ReplayReader))
        ) as trainer:
            return trainer.learner.replay.slot_bytes

    plain = slot_bytes(lambda batch: {})
    assert slot_bytes(lambda batch: {"cost": batch.info["cost"]}) == plain + 4
    assert slot_bytes(lambda batch: {"count": batch.raw_observation["count"]}) == plain + 4 + 8


def test_hindsight_relabels_the_raw_goal_too():
    def read(batch):
        goal = batch.raw_observation["desired_goal"][:, 0]
        return {"mismatch": (goal - batch.observation[:, 1]).abs(), "relabelled": goal > 0}

    chosen = {"hindsight": True, "algo_settings": {"normalise_observations": False}}
    (metrics,) = metrics_of(1, env=LineToTheGoal, algo=reading(read, ReplayReader), **chosen)
    assert metrics["mismatch"] == 0 and metrics["relabelled"] > 0.5


@pytest.mark.parametrize("name", ["single", "in the worker"])
@pytest.mark.parametrize("key", ["costs", "picture"])
def test_a_key_that_is_never_a_number_is_refused(name, key):
    with pytest.raises(corral.ConfigError, match=rf"batch.info\['{key}'\], but no step's info"):
        metrics_of(algo=reading(lambda batch: {"read": batch.info[key]}), **ENVS[name])


def test_a_key_that_the_trial_did_not_see_is_refused():
    class Late(Reader):
        def read(self, batch):
            return {"read": batch.info["cost"] if self.settings.progress > 0 else batch.reward}

    with pytest.raises(corral.ConfigError, match="only later in the run"):
        metrics_of(env=Tolls, algo=Late)
