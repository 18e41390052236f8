"""With a task's rsl_rl configuration, the same weights and the same steps give the weights that rsl_rl gives."""

import dataclasses

import numpy as np
import pytest
import torch
from insides import bare_trainer
from needs import need_module
from rsl_rl_references import Plain, Real, Steps

import corral

ROWS = 8
GO1 = "Mjlab-Velocity-Flat-Unitree-Go1"
CAMERA = {"output_channels": [4, 3], "kernel_size": [5, 3], "stride": [2, 2], "padding": "zeros"}


def agent_config(std_type="scalar", normalises=True, has_camera=False):
    model = {
        "class_name": "MLPModel",
        "hidden_dims": [16, 8],
        "activation": "elu",
        "obs_normalization": normalises,
    }
    if has_camera:
        model |= {"class_name": "mjlab.rl.spatial_softmax:SpatialSoftmaxCNNModel", "cnn_cfg": CAMERA}
    distribution = {"class_name": "GaussianDistribution", "init_std": 0.4, "std_type": std_type}
    algorithm = {"class_name": "PPO", "num_learning_epochs": 3, "num_mini_batches": 2, "learning_rate": 2e-3}
    algorithm |= {"schedule": "adaptive", "desired_kl": 0.004, "gamma": 0.9, "lam": 0.8, "max_grad_norm": 0.5}
    algorithm |= {
        "clip_param": 0.05,
        "use_clipped_value_loss": True,
        "value_loss_coef": 2.0,
        "entropy_coef": 0.02,
    }
    return {
        "num_steps_per_env": 6,
        "obs_groups": {role: [role, *["camera"] * has_camera] for role in ("actor", "critic")},
        "actor": model | {"distribution_cfg": distribution},
        "critic": model,
        "algorithm": algorithm,
    }


class Noise:
    """A task for rsl_rl whose episodes fall, time out, or both at once. One input hardly moves, and one has spikes."""

    num_actions, device, max_episode_length = 3, "cpu", 5

    def __init__(self, num_envs, train_cfg):
        self.num_envs, self.train_cfg = num_envs, train_cfg
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long)
        self._generator = torch.Generator().manual_seed(0)

    def get_observations(self):
        def draw(*shape):
            return torch.rand(self.num_envs, *shape, generator=self._generator)

        groups = {"actor": draw(4) * torch.tensor([1, 3, 0.01, 1]) + 1, "critic": draw(6) - 0.5}
        groups["critic"][:, 0] += 30 * (draw() < 0.01)
        return groups | ({"camera": draw(1, 33, 33)} if "cnn_cfg" in self.train_cfg["actor"] else {})

    def step(self, actions):
        self.episode_length_buf += 1
        timed_out = self.episode_length_buf >= self.max_episode_length
        ended = timed_out | (actions[:, 1] > 0.5)
        self.episode_length_buf[ended] = 0
        return (
            self.get_observations(),
            1 + actions[:, 0] - actions[:, 2] ** 2,
            ended,
            {"time_outs": timed_out},
        )


def on_noise(agent, **settings):
    return corral.Config(env=lambda num_envs: Noise(num_envs, agent), num_envs=ROWS, **settings)


def steps_of(learner, fragment, number, member):
    def by_step(array):
        return torch.as_tensor(array[member]).cpu().transpose(0, 1).clone()

    names = [reading.name for reading in learner.policy.readings]
    groups = zip(*map(by_step, fragment.observations), strict=True)
    rows, length = fragment.reward.shape[1:]
    order = torch.tensor(learner.experience.shuffled(number, 1, rows * length)[member, 0].tolist())
    order = order[order < rows * length]  # The others are mirror images.
    return Steps(
        [dict(zip(names, leaves, strict=True)) for leaves in groups],
        actions=by_step(fragment.extras["sample"]),
        rewards=by_step(fragment.reward).float(),
        ended=by_step(fragment.ended),
        timed_out=by_step(fragment.truncated),
        order=order % length * rows + order // length,
    )


def in_rsl_rls_form(learner, member):
    """Corral's parameters, by rsl_rl's names."""
    flat = torch.tensor(learner.read_state()["parameters"][member])
    own = {name: flat[columns].view(shape) for name, shape, columns in learner.parts.tensors()}
    log_std = own.pop("log_std")
    named = {"actor.distribution.std_param": log_std.exp(), "actor.distribution.log_std_param": log_std}
    for name, tensor in own.items():
        network, *_, layer, kind = name.split(".")
        if network == "trunk":
            role = "critic" if "critic_encoder" in name else "actor"
            named[f"{role}.cnns.camera.cnn.{layer}.{kind}"] = tensor
            continue
        if (network, layer, kind) == ("actor", "0", "weight") and learner.trunk:
            tensor = tensor.roll(-learner.trunk.encoder_width, dims=0)  # Corral puts the keypoints first.
        named[f"{network}.mlp.{2 * int(layer)}.{kind}"] = tensor.t()
    return named


def assert_same_updates(config, agent, kind, updates=3, tolerance=1e-3):
    """The last member and the reference start alike, and then each goes on from its own weights."""
    member = config.population - 1
    with bare_trainer(dataclasses.replace(config, backend="inline", loop="main", threads=1)) as trainer:
        learner, reference = trainer.learner, None
        for number in range(updates):
            before, fragment = in_rsl_rls_form(learner, member), trainer.collect()
            steps = steps_of(learner, fragment, number, member)
            if reference is None:
                reference = kind(agent, steps)
                for name, parameter in reference.networks.named_parameters():
                    parameter.data.copy_(before[name])
            reference.update(steps)
            metrics = trainer.learn(fragment)

            after = in_rsl_rls_form(learner, member)
            assert metrics["learning_rate"][member] == pytest.approx(reference.rate, rel=1e-5)
            for name, expected in reference.networks.named_parameters():
                error, moved = ((expected - one[name]).norm().item() for one in (after, before))
                assert error < tolerance * moved, f"{name} in update {number}"


class Unchanged(corral.PPO):
    pass


WAYS = {
    "fused": {"engine": "fused"},
    "torch": {"engine": "torch"},
    "fused-population": {"engine": "fused", "population": 2},
    "torch-population": {"engine": "torch", "population": 2},
    "subclass": {"algo": Unchanged, "population": 2},
}


@pytest.mark.parametrize("kind", [Plain, pytest.param(Real, marks=pytest.mark.heavy)])
@pytest.mark.parametrize(("std_type", "normalises"), [("scalar", True), ("log", False)])
@pytest.mark.parametrize("way", WAYS)
def test_updates_give_rsl_rls_weights(kind, std_type, normalises, way):
    if kind is Real:
        need_module("rsl_rl")
    agent = agent_config(std_type, normalises)
    assert_same_updates(on_noise(agent, **WAYS[way]), agent, kind)


@pytest.mark.gpu
def test_so_do_those_on_a_gpu():
    agent = agent_config()
    assert_same_updates(on_noise(agent, device="cuda", population=2), agent, Plain)


def with_mirrors(copies):
    """A function for `symmetry_cfg`. Like those that Isaac Lab ships, it leaves the critic's group alone."""
    signs = torch.tensor([[1.0, 1, 1], [1, -1, 1], [1, 1, -1], [1, -1, -1]])[:copies, None]

    def augment(env, obs=None, actions=None):
        if obs is not None:
            own, obs = obs["actor"], obs.repeat(copies)
            obs["actor"] = torch.cat([own, own.flip(1), -own, -own.flip(1)][:copies])
        return obs, None if actions is None else (actions * signs).flatten(0, 1)

    return augment


@pytest.mark.heavy
@pytest.mark.parametrize(("way", "copies"), [("fused", 2), ("torch-population", 4), ("subclass", 4)])
def test_so_do_those_with_a_tasks_symmetry(way, copies):
    need_module("rsl_rl")
    agent = agent_config(normalises=False)
    symmetry = {"use_data_augmentation": True, "use_mirror_loss": True, "mirror_loss_coeff": 3.0}
    agent["algorithm"]["symmetry_cfg"] = symmetry | {"data_augmentation_func": with_mirrors(copies)}
    assert_same_updates(on_noise(agent, **WAYS[way]), agent, Real)


@pytest.mark.heavy
@pytest.mark.parametrize("population", [1, 2])
def test_so_do_those_of_mjlabs_camera_model(population):
    need_module("mjlab.rl")
    agent = agent_config(has_camera=True)
    # A softmax hardly notices the last biases, so rounding is a larger share of their gradient.
    assert_same_updates(on_noise(agent, population=population), agent, Real, tolerance=1e-2)


@pytest.mark.heavy
@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_so_do_those_of_real_go1(engine):
    need_module("mjlab.tasks")
    from mjlab.tasks.registry import load_rl_cfg

    config = corral.Config(env=f"mjlab/{GO1}", num_envs=16, engine=engine)
    assert_same_updates(config, dataclasses.asdict(load_rl_cfg(GO1)), Real, updates=1)


@pytest.mark.parametrize("loop", ["worker", "main"])
def test_a_camera_and_stacked_memories_go_through_a_runs_whole_life(loop, tmp_path):
    agent = agent_config(has_camera=True)
    for role in ("actor", "critic"):
        agent[role] = agent[role] | {"rnn_type": "lstm", "rnn_hidden_dim": 4, "rnn_num_layers": 2}
    usual = {"backend": "inline", "loop": loop, "population": 2, "steps": 96}
    run = corral.train(on_noise(agent, out=tmp_path / "first", **usual))
    assert (
        "encoder=spatial-softmax" in run.assumed["defaults"] and "memory_layers=2" in run.assumed["defaults"]
    )

    # Another update would have another normaliser and critic, but the weights keep theirs.
    still = {"learning_rate": 0, "variant": "standard", "critic_ignores": (), "normalise_observations": True}
    corral.train(on_noise(agent, out=tmp_path / "second", init=tmp_path / "first", ppo=still, **usual))
    first, started = corral.load(tmp_path / "first"), corral.load(tmp_path / "second", snapshot="first")
    task = Noise(3, agent)
    for _ in range(3):
        seen = {name: group.numpy() for name, group in task.get_observations().items()}
        np.testing.assert_array_equal(first.value(seen), started.value(seen))
        np.testing.assert_array_equal(first(seen), started(seen))


@pytest.mark.filterwarnings("error::corral.CorralWarning", "ignore:This simulator resets inside its step")
def test_an_agent_of_the_standard_update_can_start_a_run_with_the_tasks_defaults(tmp_path):
    usual = {"backend": "inline", "steps": 96}
    standard = {"variant": "standard", "critic_ignores": ()}
    corral.train(on_noise(agent_config(), out=tmp_path / "first", ppo=standard, **usual))
    corral.train(on_noise(agent_config(), out=tmp_path / "second", init=tmp_path / "first", **usual))
    first, started = corral.load(tmp_path / "first"), corral.load(tmp_path / "second", snapshot="first")
    seen = {name: group.numpy() for name, group in Noise(3, agent_config()).get_observations().items()}
    np.testing.assert_array_equal(first.value(seen), started.value(seen))
    np.testing.assert_array_equal(first(seen), started(seen))


def test_a_loaded_policy_acts_as_it_learned_and_its_critic_reads_only_its_own_groups(tmp_path):
    corral.train(on_noise(agent_config(), out=tmp_path, steps=96, backend="inline"))
    policy = corral.load(tmp_path)
    module = policy.module().eval()
    mean, variance = (module.normaliser.get_buffer(name)[0, :4] for name in ("mean", "variance"))
    far = {"actor": np.full((1, 4), 5, np.float32), "critic": np.zeros((1, 6), np.float32)}
    expected = ((torch.tensor(far["actor"]) - mean) / (variance.sqrt() + 0.01)).float()
    assert expected.max() > 100
    for layer in range(3):
        expected = torch.nn.functional.elu(expected) if layer else expected
        expected = expected @ module.get_parameter(f"actor.{layer}.weight") + module.get_parameter(
            f"actor.{layer}.bias"
        )
    np.testing.assert_allclose(policy(far), expected.detach(), rtol=1e-4)

    values = [
        policy.value(far | change) for change in ({}, {"actor": -far["actor"]}, {"critic": far["critic"] + 1})
    ]
    assert values[0] == values[1] != values[2]


@pytest.mark.parametrize(
    ("keys", "problem"),
    [(["actr"], "no key of the observation. Did you mean actor"), (["actor", "critic"], "nothing")],
)
def test_a_critic_cannot_ignore_what_is_not_there_or_everything(keys, problem, tmp_path):
    with pytest.raises(corral.ConfigError, match=problem):
        corral.train(
            on_noise(agent_config(), ppo={"critic_ignores": keys}, out=tmp_path / "run", backend="inline")
        )
