"""Half-ported envs, undeclared reset modes, and what a host says about its env."""

import copy

import faulty_envs
import gymnasium
import numpy as np
import pytest
from faulty_envs import Classless, FourValues, NoSeed, Numbered, Porting, Undeclared
from listening import first_updates, heard, trainer_for

import corral
from corral.config.simulators import SimulatorConfig
from corral.pool.hosts import HOST
from corral.pool.supervisor import Pool

MENDED = {
    "BareReset": "returns only an observation",
    "NoSeed": "takes no seed",
    "FourValues": "returns four values",
    "NoInfo": "None as its info",
    "NoInfoAtTheEnd": "None as its info",
}


def source(name, registered, monkeypatch):
    if not registered:
        return getattr(faulty_envs, name)
    spec = gymnasium.envs.registration.EnvSpec("Faulty-v0", f"faulty_envs:{name}", max_episode_steps=9)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    return spec.id


@pytest.mark.parametrize("name", MENDED)
@pytest.mark.parametrize(("registered", "limit"), [(False, None), (False, 6), (True, None)])
def test_a_half_ported_env_works_and_is_told_so_once(name, registered, limit, monkeypatch):
    env = source(name, registered, monkeypatch)
    with heard("The env") as said, trainer_for(env, max_episode_steps=limit) as trainer:
        assert trainer.collect().terminated[0].tolist() == [[False, False, False, True] * 2] * 3
    assert [MENDED[name] in text for text in said] == [True]
    with heard("The env") as said, corral.make_vec(env, 2, backend="inline", max_episode_steps=limit) as envs:
        envs.reset(seed=0)
        assert [envs.step([0, 0])[2].all() for _ in range(4)] == [False, False, False, True]


@pytest.mark.parametrize("limit", [None, 6])
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("ThreeValues", "terminated, truncated, info"),
        ("FourValuesAtTheEnd", "terminated, truncated, info"),
        ("ResetReturnsNothing", r"return \(observation, info\)"),
    ],
)
def test_what_cannot_be_mended_is_told_what_to_return(name, words, limit):
    env = getattr(faulty_envs, name)
    with (
        pytest.raises(corral.CorralError, match=words),
    ):
        first_updates(env, max_episode_steps=limit, max_restarts=0)


def test_a_half_ported_env_that_fails_in_its_first_step_is_told_of_both():
    with (
        heard("The env") as said,
        pytest.raises(corral.SimulatorError, match="no attribute 'age'"),
    ):
        first_updates(faulty_envs.NeverRan, max_restarts=0)
    assert "return (observation, info)" in said[0]


def test_a_reset_without_a_seed_parameter_is_seeded_all_the_same():
    with heard(), corral.make_vec(NoSeed, 2, backend="inline") as envs:
        assert (
            envs.reset(seed=3)[0].tolist() == envs.reset(seed=3)[0].tolist() != envs.reset(seed=4)[0].tolist()
        )


def test_a_wrapper_that_ports_the_env_still_gets_the_old_form():
    with heard("The env") as said, trainer_for(FourValues, wrappers=[Porting]) as trainer:
        assert trainer.collect().terminated.sum() == 6
    assert not said


def test_a_deep_copy_of_a_mended_env_steps_by_itself():
    with heard(), corral.make_vec(FourValues, 1, backend="inline") as envs:
        envs.reset()
        copy.deepcopy(envs.get_attr("unwrapped")[0]).step(0)
        assert envs.get_attr("age") == (0,)


def test_an_env_of_neither_library_takes_a_time_limit():
    with trainer_for(Classless, 4, max_episode_steps=2) as trainer:
        assert trainer.collect().timed_out[0, 0].tolist() == [False, True] * 2


def described(env, **settings):
    config = SimulatorConfig(env=env, **{"backend": "inline", **settings})
    with Pool(HOST, config, [env] * 2) as pool:
        return pool.description


def test_final_observations_show_an_undeclared_mode():
    assert described(Undeclared, env_kwargs={"finals": True, "length": 1})["autoreset"] == "SameStep"


def test_a_batched_env_with_four_values_is_told_what_to_return():
    with (
        heard(),
        pytest.raises(corral.CorralError, match="terminated, truncated, info"),
    ):
        first_updates(Undeclared, env_kwargs={"four_values": True}, max_restarts=0)


def test_an_old_librarys_vector_env_is_known_to_reset_in_the_same_step(old_python, tmp_path, monkeypatch):
    code = (
        "import gym\ndef make(num_envs): return gym.vector.make('CartPole-v1', num_envs, asynchronous=False)"
    )
    (tmp_path / "old_vector.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    found = described("old_vector:make", python=old_python, backend="process", workers=1)
    assert found["autoreset"] == "SameStep"


def test_a_vector_env_from_before_reset_masks_is_not_given_one():
    class SyncVectorEnv(Undeclared):
        def reset(self, seed=None, options=None):
            assert not options
            return super().reset(), {}

    with heard(), trainer_for(SyncVectorEnv, max_restarts=0) as trainer:
        assert trainer.collect().terminated.any()


def test_unequal_spaces_are_shown_with_their_envs_and_key():
    makers = [faulty_envs.Misfit, lambda: faulty_envs.Misfit("binary")]
    with pytest.raises(corral.ConfigError, match=r"\['part'\] is Discrete.* env 0 .* MultiBinary.* env 1"):
        corral.make_vec(makers, backend="inline")


@pytest.mark.parametrize("registered", [False, True])
def test_a_factory_can_ask_for_its_number(registered, monkeypatch):
    env = source("Numbered", registered, monkeypatch)
    with corral.make_vec(env, 3, workers=2) as envs:
        assert envs.reset()[0].ravel().tolist() == [0, 1, 2]
    with corral.make_vec(env, 2, backend="inline", env_kwargs={"env_index": 7}) as envs:
        assert envs.reset()[0].ravel().tolist() == [7, 7]


def test_evaluations_envs_have_numbers_of_their_own(tmp_path):
    class PaidItsNumber(Numbered):
        def step(self, action):
            return self.observe(), float(self.number), True, False, {}

    config = corral.Config(env=PaidItsNumber, num_envs=2, steps=8, backend="inline", out=tmp_path)
    with heard():
        scores = corral.evaluate(corral.train(config).folder, 2, env=PaidItsNumber).returns
    assert np.sort(scores).tolist() == [2, 3]
