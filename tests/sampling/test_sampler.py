"""`corral.Sampler`: the user's own torch policy in supervised actors."""

import functools
import io
import os
import pickle
import socket
import sys

import cloudpickle
import pytest
import torch
from gymnasium import spaces
from toys import Counter, Sampled, failing_counter

import corral


class Constant(torch.nn.Module):
    """Holds tensors in every way that a module can, and reports them."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(0.25, device=device))
        self.register_buffer("buffer", torch.tensor([1.0, 2.0], dtype=torch.bfloat16, device=device))
        self.plain, self.device = {"nested": [torch.arange(6.0, device=device)[::2]]}, torch.device(device)

    def forward(self, observation, state):
        ones = torch.ones_like(observation).to(self.device)
        extras = {
            "held": ones * (self.buffer.sum() + self.plain["nested"][0].sum()),
            "noise": torch.rand(len(ones)),
        }
        return ones * self.weight, extras, state


def remembering(observation, state):
    return torch.zeros_like(observation), {}, state + 1


def test_fragments_continue_and_samples_are_large_enough():
    with corral.Sampler(Counter, Constant(), num_envs=3, workers=2, fragment_steps=4) as sampler:
        first, second = sampler.fragment(), sampler.sample(13)
    assert first.observation[0, :, 0].tolist() == [0, 1, 2, 0]
    assert first.next_observation[0, :, 0].tolist() == [1, 2, 3, 1]
    assert first.terminated[0].tolist() == [False, False, True, False]
    assert second.observation[2, :, 0].tolist() == [1, 2, 0, 1, 2, 0, 1, 2]
    assert (second.action == 0.25).all()
    assert (second.extras["held"] == 9).all()


@pytest.mark.parametrize("where", [{"backend": "inline"}, {"python": sys.executable}])
def test_recurrent_state_restarts_with_each_episode(where, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    with corral.Sampler(
        Counter, remembering, num_envs=2, fragment_steps=2, initial_state=torch.tensor([10.0]), **where
    ) as sampler:
        assert sampler.sample(12).state[1, :, 0].tolist() == [10, 11, 12] * 2


def test_exactly_n_whole_episodes_per_env_after_an_env_update():
    def lengthen(length, env):
        env.length = length

    with corral.Sampler(Counter, Constant(), num_envs=3, workers=2, fragment_steps=4) as sampler:
        sampler.fragment()
        sampler.update_env(
            [functools.partial(lengthen, 1), functools.partial(lengthen, 9), lambda env: Counter(5)]
        )
        episodes = sampler.episodes(2)
        with pytest.raises(corral.SimulatorError, match="same observation_space"):
            sampler.update_env(lambda env: Sampled(spaces.Discrete(2), env.action_space))
    assert [episode.observation[:, 0].tolist() for episode in episodes] == [
        list(range(n)) for n in (1, 1, 9, 9, 5, 5)
    ]


def test_new_weights_arrive_only_when_pushed():
    policy = Constant()
    with corral.Sampler(Counter, policy, num_envs=1, backend="inline") as sampler:
        policy.weight.data.fill_(0.5)
        seen = [sampler.fragment()]
        for update in (None, {**policy.state_dict(), "weight": torch.tensor(0.75)}, Constant()):
            sampler.update_policy(update)
            seen.append(sampler.fragment())
    assert [(steps.action.mean().item(), steps.policy_version) for steps in seen] == [
        (0.25, 0),
        (0.5, 1),
        (0.75, 2),
        (0.25, 3),
    ]


LEVEL = torch.zeros(())


def by_global(observation, state):
    return torch.ones_like(observation) * LEVEL, {}, state


def test_a_function_from_an_importable_module_brings_its_globals():
    with corral.Sampler(Counter, by_global, num_envs=1) as sampler:
        LEVEL.fill_(0.5)
        sampler.update_policy()
        assert (sampler.fragment().action == 0.5).all()
        with pytest.raises(corral.ConfigError, match="Only a module"):
            sampler.update_policy({"weight": LEVEL})


def test_a_replacement_gets_the_latest_policy_and_env_update(tmp_path):
    failure = {"fault": "segfault", "at": 6, "marker": tmp_path / "failed"}
    with corral.Sampler(
        failing_counter, Constant(), env_kwargs=failure, num_envs=1, fragment_steps=4
    ) as sampler:
        sampler.update_env(lambda env: env.set_wrapper_attr("length", 2))
        sampler.update_policy({**Constant().state_dict(), "weight": torch.tensor(0.5)})
        with pytest.warns(corral.CorralWarning, match="SIGSEGV"):
            steps = sampler.sample(8)
    assert steps.valid[0].tolist() == [True] * 5 + [False] + [True] * 6
    assert steps.observation[0, :, 0].tolist() == [0, 1] * 6
    assert (steps.action == 0.5).all()


def test_the_seed_fixes_the_policys_noise_and_the_users_stream_is_untouched():
    def noise(seed):
        with corral.Sampler(
            Counter, Constant(), num_envs=2, workers=2, backend="inline", seed=seed
        ) as sampler:
            return sampler.sample(300).extras["noise"]

    before = torch.get_rng_state()
    assert torch.equal(noise(0), noise(0))
    assert len(torch.cat([noise(0), noise(1)]).unique()) == 2 * 2 * 256
    assert torch.equal(before, torch.get_rng_state())


def test_nested_spaces_arrive_as_trees_of_tensors():
    observations = spaces.Dict(
        image=spaces.Box(0, 255, (4, 4, 3), "uint8"), rest=spaces.Tuple([spaces.Discrete(3)])
    )

    def policy(observation, state):
        return {"choice": observation["rest"][0]}, None, state

    env = functools.partial(Sampled, observations, spaces.Dict(choice=spaces.Discrete(3)))
    with corral.Sampler(env, policy, num_envs=2, backend="inline") as sampler:
        steps = sampler.fragment()
    assert steps.observation["image"].dtype == torch.uint8
    assert torch.equal(steps.action["choice"], steps.observation["rest"][0])


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda observation, state: observation, r"\(action, extras, state\)"),
        (lambda observation, state: (observation[:, 0], {}, None), r"must have \(3, 1\)"),
        (lambda observation, state: (observation, {}, observation), "initial_state"),
    ],
)
def test_a_policy_that_breaks_the_contract_is_refused_at_once(policy, message):
    with pytest.raises(corral.ConfigError, match=message):
        corral.Sampler(Counter, policy, backend="inline")


def mentions_torch_storage(data):
    return any(name in data for name in (b"torch.storage", b"_rebuild_tensor", b"_load_from_bytes"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_no_message_holds_a_torch_storage_so_workers_need_no_cuda(device, monkeypatch):
    policy, sent, sendall = Constant(device), io.BytesIO(), socket.socket.sendall
    assert mentions_torch_storage(cloudpickle.dumps(policy))
    assert mentions_torch_storage(pickle.dumps(policy.plain))
    monkeypatch.setattr(socket.socket, "sendall", lambda own, data: sent.write(data) and sendall(own, data))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with corral.Sampler(Counter, policy, num_envs=2, workers=1) as sampler:
        assert (sampler.fragment().extras["held"] == 9).all()
        sampler.update_policy(policy.state_dict())
        assert (sampler.fragment().action == 0.25).all()
    assert sent.getvalue().count(b"Constant") >= 2
    assert not mentions_torch_storage(sent.getvalue())


@pytest.mark.parametrize(("centre", "warnings_given"), [(1e9, 1), (1000.0, 0)])
def test_changes_that_float32_hides_are_warned_of_once(centre, warnings_given, recwarn):
    def policy(observation, state):
        return torch.full((len(observation), 1), 3.0), {}, state

    settings = {"num_envs": 2, "backend": "inline", "env_kwargs": {"centre": centre}}
    with corral.Sampler("toys:HitTheMark", policy, fragment_steps=16, **settings) as sampler:
        sampler.sample(64)
    assert sum("observation has values near 1e+09" in str(one.message) for one in recwarn) == warnings_given


class Informative(Counter):
    """Its infos have the age on every step, a bonus on the last, and text."""

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        info = {"age": int(observation[0]), "name": "counter", **({"bonus": 0.5} if terminated else {})}
        return observation, reward, terminated, truncated, info


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_steps_carry_the_numbers_of_the_infos(backend):
    settings = {"num_envs": 2, "fragment_steps": 4, "backend": backend}
    with corral.Sampler(Informative, Constant(), **settings) as sampler:
        info = sampler.fragment().info
    assert set(info) == {"age", "bonus"}
    assert info["age"].tolist() == [[1, 2, 3, 1]] * 2
    assert info["bonus"].nan_to_num(-1).tolist() == [[-1, -1, 0.5, -1]] * 2
