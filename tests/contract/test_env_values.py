"""Values that do not fit their space are refused, and values that are not finite never reach a learner."""

import contextlib
import os
import sys

import numpy as np
import pytest
import torch
from faulty_envs import MISFITS, BlowsUp, Misfit, NoInfo, batch_of
from listening import first_updates, heard, trainer_for

import corral


def source_of(door, **options):
    def batch(num_envs):
        makers = [lambda row=row: Misfit(**options, env_index=row) for row in range(num_envs)]
        return Uncast(makers) if door == "batch" else UncastTensors(makers)

    if door == "single":
        return {"env": Misfit, "env_kwargs": options}
    return {"env": batch, "loop": "worker" if door == "worker" else "main"}


@pytest.mark.parametrize("age", [0, 2, 4, None], ids=["reset", "step", "terminal", "never"])
@pytest.mark.parametrize("kind", MISFITS)
@pytest.mark.parametrize("door", ["single", "batch", "worker"])
def test_a_value_that_a_policy_would_misread_stops_training(kind, age, door):
    is_harmless = age is None or (age == 4 and kind not in ("fraction", "wrap"))
    value = np.ravel(MISFITS[kind][2])[-1]
    refused = pytest.raises(corral.ConfigError, match=rf"\['part'\].* env 2 .* gave {value}\. ")
    with (
        contextlib.nullcontext() if is_harmless else refused,
        heard() as said,
        trainer_for(**source_of(door, kind=kind, age=age, only=2), steps=7) as trainer,
    ):
        assert trainer.collect().valid.all()
    assert not said


def test_a_final_observation_at_a_time_limit_is_read_and_so_must_fit():
    with (
        pytest.raises(corral.ConfigError, match="gave 4"),
    ):
        first_updates(Misfit, max_episode_steps=2)


class Uncast:
    """Stacks its envs' observations as they are, which Gymnasium's vector envs do not."""

    metadata = {"autoreset_mode": "SameStep"}

    def __init__(self, makers):
        self.own = [make() for make in makers]
        self.num_envs = len(makers)
        self.single_observation_space = self.own[0].observation_space
        self.single_action_space = self.own[0].action_space

    def reset(self, seed=None, options=None):
        return self._stacked([env.reset()[0] for env in self.own]), {}

    def step(self, actions):
        seen, reward, terminated, truncated, _ = zip(*(env.step(0) for env in self.own), strict=True)
        shown = self.reset()[0] if terminated[0] else self._stacked(seen)
        return shown, reward, terminated, truncated, {"final_obs": list(seen)}

    def _stacked(self, seen):
        return {key: np.array([one[key] for one in seen]) for key in seen[0]}


class UncastTensors(Uncast):
    def _stacked(self, seen):
        return {key: torch.from_numpy(values) for key, values in super()._stacked(seen).items()}

    def step(self, actions):
        *values, info = super().step(actions)
        return *values, {"final_obs": self._stacked(info["final_obs"])}


@pytest.mark.parametrize("where", [{}, {"python": sys.executable}, {"algo": "a3c"}], ids=str)
def test_a_fault_of_every_worker_reaches_the_user_as_one_warning(where, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    with heard("its info") as said:
        first_updates(NoInfo, backend="process", workers=2, count=3, **where)
    assert len(said) == 1


def test_make_vec_hands_on_a_choice_beyond_its_space_as_it_is():
    with corral.make_vec(Misfit, 2, backend="inline") as envs:
        envs.reset()
        assert [envs.step([0, 0])[0]["part"].tolist() for _ in range(3)] == [[1, 1], [4, 4], [1, 1]]


def test_make_vec_refuses_a_value_that_it_would_have_to_change():
    with corral.make_vec(Misfit, 2, backend="inline", env_kwargs={"kind": "wrap", "age": 1}) as envs:
        envs.reset()
        with pytest.raises(corral.ConfigError, match="gave 300"):
            envs.step([0, 0])


def test_a_sampler_warns_and_gives_no_nan():
    def policy(observation, state):
        return torch.zeros(len(observation), dtype=torch.int64), {}, state

    with (
        heard("not finite") as said,
        corral.Sampler(BlowsUp, policy, num_envs=2, backend="inline") as sampler,
    ):
        steps = sampler.sample(300)
    assert steps.next_observation.isfinite().all()
    assert (~steps.valid).nonzero().tolist() == [[1, 1]]
    assert len(said) == 1


def test_an_evaluation_stops_too(tmp_path):
    own = {"num_envs": 1, "steps": 8, "backend": "inline", "out": tmp_path}
    corral.train(corral.Config(env=Misfit, env_kwargs={"age": 9}, **own))
    with pytest.raises(corral.ConfigError, match="gave 4"):
        corral.evaluate(tmp_path, 3, env_kwargs={"age": 2})


SOURCES = {
    "single": None,
    "next step": {"mode": "NextStep"},
    "same step": {"mode": "SameStep"},
    "disabled": {"mode": "Disabled"},
    "tensors": {"mode": "SameStep", "tensors": True},
    "next step, whole": {"mode": "NextStep", "partial": False},
    "same step, whole": {"mode": "SameStep", "partial": False},
}


def first_fragment(source, **fault):
    """In the main loop, for which no trial reset looks for the simulator's device and uses the fault up."""
    own = SOURCES[source]
    with (
        heard("is not finite in") as in_step,
        trainer_for(
            batch_of if own else BlowsUp, 10, env_kwargs={**fault, **(own or {})}, loop="main"
        ) as trainer,
    ):
        fragment = trainer.collect()
        assert not trainer.source.pool.incidents
    for values in (*fragment.observations, *fragment.final_observations, fragment.reward):
        assert np.isfinite(np.asarray(values)).all()
    assert fragment.non_finite.tolist() == [[0, 1, 0]]
    assert fragment.valid[0, [0, 2], :4].all()
    assert ["env 1 " in text for text in in_step] == [True] * (fault["age"] > 0)
    return fragment


def ages_acted_on(fragment):
    return np.asarray(fragment.observations[0])[0, 1, :-1, 0][fragment.valid[0, 1]].tolist()


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("what", ["observation", "reward"])
def test_a_blow_up_cuts_one_episode_of_one_env(source, what):
    fragment = first_fragment(source, what=what, age=2)
    assert (fragment.valid[0, 1, 1], fragment.truncated[0, 1, 1], fragment.reward[0, 1, 1]) == (
        False,
        True,
        0,
    )
    assert ages_acted_on(fragment)[:5] == [0, 0, 1, 2, 3]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(("what", "reward"), [("observation", 1), ("reward", 0)])
def test_a_blow_up_in_a_terminal_step_is_a_termination(source, what, reward):
    fragment = first_fragment(source, what=what, age=4)
    assert fragment.valid[0, 1, 3] & fragment.terminated[0, 1, 3]
    assert fragment.reward[0, 1, 3] == reward


@pytest.mark.parametrize("source", SOURCES)
def test_an_episode_that_begins_with_a_nan_is_not_used(source):
    fragment = first_fragment(source, age=0)
    assert ages_acted_on(fragment)[:4] == [0, 1, 2, 3]
    assert fragment.valid[0, 1, 0] == ("whole" not in source)


@pytest.mark.parametrize("env", [BlowsUp, batch_of])
@pytest.mark.parametrize("age", [0, 1])
def test_only_a_flood_is_a_failure(env, age):
    with heard(), trainer_for(env, 200, env_kwargs={"age": 4, "times": 10**6}) as trainer:
        assert trainer.collect().non_finite.tolist() == [[0, 50, 0]]
    with (
        heard(),
        pytest.raises(corral.SimulatorError, match=r"observation is not finite .* more than 1 in 4 .* env 1"),
    ):
        first_updates(env, 200, env_kwargs={"age": age, "times": 10**6})
