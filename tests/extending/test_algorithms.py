"""`corral.Algorithm`: TD3 and the example get all of Corral with no code of their own for it."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from curricula import OWN, assert_same_run, learned, lines, tiny, train_until
from needs import need_module
from own_algorithm import PenalisedGradient
from pbt_envs import events
from torch import nn

import corral
from corral.cli import main

both = pytest.mark.parametrize("algo", ["td3", OWN], ids=["td3", "example"])


def test_the_example_is_short():
    assert len((Path(__file__).parents[2] / "examples/own_algorithm.py").read_text().splitlines()) < 80


@both
def test_a_population_learns_through_pbt_and_a_crash(algo, tmp_path):
    own = {"fragment_steps": 16, "minibatch": 32}
    if algo == "td3":
        own = {"batch": 64, "hidden": (32,), "warm_up_steps": 200}
    config = tiny(
        tmp_path / "run",
        algo,
        own,
        env="toys:failing_mark",
        env_kwargs={"fault": "segfault", "at": 100, "marker": str(tmp_path / "failed")},
        population=4,
        num_envs=4,
        steps=3200,
        pbt=True,
        pbt_steps=640,
        search={"learning_rate": {"low": 1e-4, "high": 1e-2, "scale": "log"}},
    )
    with pytest.warns(corral.CorralWarning, match="SIGSEGV"):
        run = corral.train(config)
    assert run.restarts == 1
    assert events(run.folder, "copy") and events(run.folder, "mutation")
    assert (
        corral.evaluate(run.folder, 20, backend="inline").mean_return > -0.15
    )  # A constant action earns -0.5.


@both
def test_a_resume_is_exact(algo, tmp_path):
    settings = {"population": 4, "pbt": True, "pbt_steps": 48, "backend": "inline"}
    corral.train(tiny(tmp_path / "unbroken", algo, **settings))
    train_until(tiny(tmp_path / "stopped", algo, **settings), 64)
    corral.resume(tmp_path / "stopped")
    assert_same_run(tmp_path / "stopped", tmp_path / "unbroken")


@both
def test_exports_and_the_report(algo, tmp_path):
    need_module("onnxruntime", "onnxscript")
    import onnxruntime

    corral.train(tiny(tmp_path, algo, backend="inline", pbt=True, pbt_steps=48))
    for name in ("policy.onnx", "policy.pt", "schedule.toml"):
        assert main(["export", str(tmp_path), "--out", str(tmp_path / name)]) == 0
    assert main(["report", str(tmp_path)]) == 0
    assert main(["train", "--config", str(tmp_path / "schedule.toml"), "--out", str(tmp_path / "again")]) == 0
    observations = np.random.default_rng(0).normal(size=(5, 2)).astype(np.float32)
    expected = corral.load(tmp_path)(observations)
    (from_onnx,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(
        ["action"], {"observation": observations}
    )
    np.testing.assert_allclose(from_onnx, expected, atol=1e-5)
    np.testing.assert_allclose(
        torch.jit.load(tmp_path / "policy.pt")(torch.tensor(observations)), expected, atol=1e-5
    )


@both
def test_a_member_learns_as_it_would_alone(algo, tmp_path):
    corral.train(tiny(tmp_path / "alone", algo, population=1, backend="inline"))
    corral.train(tiny(tmp_path / "among", algo, population=3, backend="inline"))
    alone, among = (learned(tmp_path / name)["parameters"] for name in ("alone", "among"))
    np.testing.assert_allclose(alone[0], among[0], atol=1e-4)
    assert not np.allclose(among[0], among[1], atol=1e-2)


@pytest.mark.parametrize("env", ["toys:MatchTheCue", "senses:FindTheSquare"])
def test_the_example_takes_choices_and_pictures(env, tmp_path):
    own = {"fragment_steps": 32, "minibatch": 64, "learning_rate": 3e-3}
    sizes = {"steps": 2560} if "Cue" in env else {"steps": 128, "channels": (4,)}
    corral.train(tiny(tmp_path, OWN, own, env=env, num_envs=4, backend="inline", **sizes))
    assert "ratio_distance" in lines(tmp_path)[-1]
    score = corral.evaluate(tmp_path, 8).mean_return
    assert score == 4 if "Cue" in env else np.isfinite(score)


class Descent(corral.Algorithm):
    """Its losses ignore the data, so plain torch can retrace every step."""

    learns_from = "replay"
    defaults = {"goal": 1.0, "learning_rate": 0.1, "slow_learning_rate": 0.01}

    def build(self):
        self.fast = nn.Linear(2, 1)
        self.slow = nn.Linear(2, 1)
        self.target = copy.deepcopy(self.fast).requires_grad_(False)

    def act(self, observation):
        return torch.distributions.Normal(self.fast(observation), 0.1)

    def loss(self, batch):
        ones = torch.ones(2)
        losses = {"fast": (self.fast(ones) - self.settings.goal).square().sum()}
        if self.every(3):
            losses["slow"] = (self.slow(ones) - self.fast(ones)).square().sum()
            self.follow(self.target, self.fast, 0.25)
        return losses


def test_gradient_steps_equal_plain_torchs(tmp_path):
    own = {"goal": (1, -2), "warm_up_steps": 0, "batch": 4, "updates_per_step": 0.5}
    with corral.Training(tiny(tmp_path, Descent, own, steps=16, backend="inline")) as training:
        start = {name: tensor.clone() for name, tensor in training.policy(1).module().state_dict().items()}
        list(training)
        end = training.policy(1).module().state_dict()

    networks = nn.ModuleDict({name: nn.Linear(2, 1) for name in ("fast", "slow", "target")})
    networks.load_state_dict(start)
    fast, slow, target = networks.values()
    optimisers = torch.optim.Adam(fast.parameters(), 0.1), torch.optim.Adam(slow.parameters(), 0.01)
    for step in range(8):
        networks.zero_grad()
        (fast(torch.ones(2)) + 2).square().backward()
        if step % 3 == 0:
            (slow(torch.ones(2)) - fast(torch.ones(2)).detach()).square().backward()
        for optimiser in optimisers:
            optimiser.step()
        for followed, follower in zip(fast.parameters(), target.parameters(), strict=True):
            follower.data.lerp_(followed.data, 0.25 * (step % 3 == 0))
    torch.testing.assert_close(dict(end), dict(networks.state_dict()))


def test_td3s_value_reaches_the_discounted_sum_across_time_limits(tmp_path):
    own = {
        "gamma": 0.5,
        "hidden": (32,),
        "batch": 32,
        "tau": 0.2,
        "learning_rate": 3e-3,
        "updates_per_step": 1,
    }
    envs = [{"ending": "truncated"}, {"ending": "terminated"}]
    corral.train(tiny(tmp_path, "td3", own, env="toys:Counter", env_kwargs=envs, steps=800, backend="inline"))
    for member, expected in enumerate([[2, 2, 2], [1.75, 1.5, 1]]):
        np.testing.assert_allclose(
            corral.load(tmp_path, member=member).value([[0], [1], [2]]), expected, atol=0.15
        )


def test_a_subclass_of_td3_keeps_its_settings_and_is_asked_for_again(tmp_path):
    class Greedy(corral.TD3):
        defaults = {"policy_delay": 1}

    train_until(tiny(tmp_path, Greedy, {"warm_up_steps": 16, "hidden": (8,), "batch": 8}), 48)
    assert main(["report", str(tmp_path)]) == 0
    with pytest.raises(corral.ConfigError, match="algo="):
        corral.load(tmp_path)
    assert corral.resume(tmp_path, algo=Greedy, backend="inline").step == 128
    assert corral.evaluate(tmp_path, 1, algo=Greedy).step == 128


def test_the_command_takes_an_algorithm_and_its_settings(cli, tmp_path):
    flags = ["--algo", OWN, "--population", 2, "--steps", 1, "--backend", "inline", "--out", "run"]
    assert (
        "Did you mean" in cli("train", "CartPole-v1", *flags, "--algo-settings", "radios=1", status=2).stderr
    )
    cli("train", "CartPole-v1", *flags, "--algo-settings", "radius=[0.1,0.3]", "width=8")
    assert learned(tmp_path / "run")["setting.radius"].tolist() == [0.1, 0.3]


def flawed(**members):
    return type("Flawed", (PenalisedGradient,), members)


def build_with_a_trunk(self):
    PenalisedGradient.build(self)
    self.trunk = nn.Linear(1, 1)


def loss_that_counts(self, batch):
    self.count = getattr(self, "count", 0) + 1
    return PenalisedGradient.loss(self, batch)


def loss_that_logs_a_step(self, batch):
    self.log(step=batch.reward)
    return PenalisedGradient.loss(self, batch)


def build_with_a_plain_list(self):
    PenalisedGradient.build(self)
    self.layers = [nn.Linear(1, 1)]


def build_with_a_spare(self):
    PenalisedGradient.build(self)
    self.spare = nn.Linear(1, 1)


@pytest.mark.parametrize(
    ("algo", "message"),
    [
        (nn.Linear, "no subclass of corral.Algorithm"),
        (flawed(learns_from="rollouts"), "Flawed.learns_from"),
        (flawed(loss=corral.Algorithm.loss), "Flawed.loss is missing"),
        (flawed(act=lambda self: None), r"Flawed.act has the wrong parameters"),
        (flawed(__init__=lambda self: None), "Flawed.__init__"),
        (flawed(defaults={"size": None}), "Flawed.defaults"),
        (flawed(build=lambda self: None), "Flawed.build made nothing"),
        (flawed(build=lambda self: self.settings.depth), "Flawed.build .* no setting 'depth'"),
        (flawed(build=build_with_a_trunk), "Flawed.build sets self.trunk"),
        (flawed(loss=loss_that_counts), "Flawed.loss changes self.count"),
        (flawed(loss=loss_that_logs_a_step), "Flawed.loss logs step"),
        (
            flawed(act=lambda self, seen: PenalisedGradient.act(self, seen + torch.randn_like(seen))),
            "Flawed.act draws random numbers",
        ),
        (flawed(build=build_with_a_plain_list), "Flawed.build keeps layers in the plain list layers"),
        (flawed(defaults={"actr_learning_rate": 0.1}), "Flawed.defaults .* Did you mean actor_learning_rate"),
        (flawed(build=build_with_a_spare), "Flawed.loss gives spare no gradient"),
        (flawed(act=lambda self, seen: self.actor(seen)), "Flawed.act returned shape"),
        (flawed(act=lambda self, seen: torch.distributions.Normal(seen, 1)), "Flawed.act gave means"),
        (flawed(value=lambda self, seen: self.critic(seen)), "Flawed.value returned shape"),
        (flawed(loss=lambda self, batch: self.value(batch.observation)), "Flawed.loss returned shape"),
        (
            flawed(loss=lambda self, batch: {"critc": batch.reward.mean()}),
            "Flawed.loss .* Did you mean critic",
        ),
        (flawed(loss=lambda self, batch: batch.returns), "Flawed.loss .* has no 'returns'"),
        (
            flawed(loss=lambda self, batch: PenalisedGradient.loss(self, batch) * batch.reward.mean().item()),
            "Flawed.loss cannot be stacked",
        ),
    ],
)
def test_a_mistake_is_found_at_the_start_and_names_the_method(algo, message, tmp_path):
    with pytest.raises(corral.ConfigError, match=message):
        corral.train(tiny(tmp_path / "run", algo, backend="inline"))
    assert not (tmp_path / "run").exists()


@pytest.mark.gpu
@both
def test_a_gpu_learns_what_the_cpu_does(algo, tmp_path):
    own = {"target_noise": 0} if algo == "td3" else {}  # The two devices draw other numbers.
    for device in ("cpu", "cuda:0"):
        corral.train(tiny(tmp_path / device, algo, own, device=device, backend="inline"))
    np.testing.assert_allclose(
        *(learned(tmp_path / one)["parameters"] for one in ("cpu", "cuda:0")), atol=1e-3
    )
