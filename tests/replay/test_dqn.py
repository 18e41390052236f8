"""DQN: its targets and its exploration, and all that a run offers, with hindsight too."""

import dataclasses
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from curricula import assert_same_run, learned, lines, train_until
from goal_envs import BitFlipping
from gymnasium import spaces
from insides import bare_trainer
from mask_envs import Menu
from pbt_envs import events
from short_runs import started
from toys import Counter, MatchTheCue, Sampled

import corral
from corral.algorithms.dqn.settings import DQNConfig
from corral.cli import main
from corral.policy.acting import PopulationPolicy

SMALL = {"fragment_steps": 8, "batch": 16, "hidden": (16,), "warm_up_steps": 16}
RAINBOW = {"duelling": True, "prioritised": True, "atoms": 11, "lowest_return": -5, "highest_return": 5}
BITS = {"env_kwargs": {"bits": 4}, "hindsight": True}


def config(env, own=(), **chosen):
    usual = {"backend": "inline", "threads": 1, "device": "cpu", "num_envs": 2, "steps": 128, "log_steps": 16}
    return corral.Config(env=env, algo="dqn", dqn=SMALL | dict(own), **usual | chosen)


def loss_of(now, after, after_by_target, mask=(True, True), **own):
    """Of one step that takes action 0 and earns 1, with gamma 0.5. The lists are the networks' outputs."""
    agent = corral.DQN()
    settings = vars(DQNConfig(gamma=0.5, **own))
    agent.settings = SimpleNamespace(**settings)
    if "huber_delta" in own:
        agent.settings.huber_delta = torch.tensor(own["huber_delta"])
    agent.network = lambda observation: torch.tensor([after if observation == "next" else now])
    agent.target_network = lambda _: torch.tensor([after_by_target])
    agent.every = agent.log = lambda *_, **__: False
    outcomes = {"action": torch.tensor([0]), "reward": torch.ones(1), "continuing": torch.ones(1)}
    batch = SimpleNamespace(
        observation="now", next_observation="next", next_mask=torch.tensor([mask]), **outcomes
    )
    return agent.loss(batch).item()


def test_losses_are_those_worked_by_hand():
    outputs = ([1, 9], [5, 3], [4, 8])
    assert loss_of(*outputs) == (1 + 4 / 2 - 1) ** 2 / 2
    assert loss_of(*outputs, double=False) == (1 + 8 / 2 - 1) ** 2 / 2
    assert loss_of(*outputs, mask=(False, True)) == (1 + 8 / 2 - 1) ** 2 / 2
    assert loss_of(*outputs, double=False, huber_delta=1) == 4 - 0.5
    # The last output is the state's value, so the actions are worth (1, 9), (5, 3) and (4, 8) again.
    assert loss_of([0, 8, 5], [2, 0, 4], [-2, 2, 6], duelling=True) == 2

    # The next return is 0 or 2 with equal chances. So this one is 1 or 2, and 1 lies halfway between two atoms.
    atoms = {"atoms": 3, "lowest_return": 0, "highest_return": 4}
    now = [math.log(chance) for chance in (0.5, 0.25, 0.25)] + [0, 0, 0]
    after = [0, 0, -99, 0, -99, -99]
    assert loss_of(now, after, after, **atoms) == pytest.approx(-0.25 * math.log(0.5) - 0.75 * math.log(0.25))


class Choosing(Counter):
    """Its final observation is the same as its first, so that its value is learned too."""

    action_space = spaces.Discrete(2)

    def step(self, action):
        observation, *rest = super().step(action)
        return observation % self.length, *rest


@pytest.mark.parametrize("own", [{}, RAINBOW], ids=["plain", "rainbow"])
def test_values_reach_the_discounted_sum_across_time_limits(own, tmp_path):
    own = {**own, "gamma": 0.5, "tau": 0.2, "learning_rate": 0.02, "updates_per_step": 1, "return_steps": 2}
    envs = [{"ending": "truncated"}, {"ending": "terminated"}]
    corral.train(config(Choosing, own, env_kwargs=envs, population=2, steps=800, log_steps=800, out=tmp_path))
    for member, expected in enumerate([[2, 2, 2], [1.75, 1.5, 1]]):
        np.testing.assert_allclose(
            corral.load(tmp_path, member=member).value([[0], [1], [2]]), expected, atol=0.1
        )


@pytest.mark.parametrize("own", [{}, {"duelling": True, "normalise_layers": False}, RAINBOW])
def test_exploration_is_epsilon_greedy_among_legal_actions_with_and_without_torch(own):
    own = {**own, "final_epsilon": (0.0, 0.2), "exploration_fraction": 0.5, "warm_up_steps": 0}
    with bare_trainer(config(Menu, own, action_mask=True, population=2)) as trainer:
        learner = trainer.learner
    generator = np.random.default_rng(0)
    members = np.repeat([0, 1], 50)
    mask = generator.random((100, 5)) < 0.5
    mask[:, 2] = True
    observations = [generator.uniform(-9, 9, (100, 2)).astype(np.float32), mask]
    without_class = dataclasses.replace(learner.policy, algorithm=None)
    in_torch = PopulationPolicy(learner.policy, None, members)
    in_numpy = PopulationPolicy(
        without_class, learner.engine.acting, members, numpy_actor=learner.numpy_actor
    )
    for fragment, epsilons in [(2, [0.5, 0.6]), (6, [0, 0.2])]:
        chances = []
        for policy in (in_torch, in_numpy):
            policy.load(learner.weights(fragment))
            chances.append(torch.tensor(policy.outputs(observations)).softmax(dim=1).numpy())
        np.testing.assert_allclose(*chances, atol=1e-6)
        epsilon = np.array(epsilons)[members]
        assert not chances[0][~mask].any()
        np.testing.assert_allclose(
            chances[0].max(axis=1), 1 - epsilon + epsilon / mask.sum(axis=1), atol=1e-6
        )


def test_it_acts_alike_on_both_engines_without_a_mask():
    actions = []
    for engine in ("fused", "torch"):
        own = {"warm_up_steps": 0, "exploration_fraction": 0.01, "final_epsilon": 0.3, "learning_rate": 0}
        with bare_trainer(config(MatchTheCue, own, engine=engine)) as trainer:
            trainer.learn(trainer.collect())
            actions.append(trainer.collect().actions[0].tolist())
    assert actions[0] == actions[1]


def test_it_learns_with_masks_and_never_takes_an_illegal_action(tmp_path):
    own = {"gamma": 0.1, "learning_rate": 0.01}
    chosen = {"env_kwargs": {"source": "observation"}, "action_mask": True, "max_restarts": 0}
    corral.train(config(Menu, own, steps=2000, log_steps=2000, out=tmp_path, **chosen))
    assert corral.evaluate(tmp_path, 20).mean_return > 4.5  # Guessing earns about 2.7.


def test_bit_flipping_is_solved_with_hindsight_and_not_without(tmp_path):
    own = {"hidden": (128,), "batch": 64, "fragment_steps": 4, "warm_up_steps": 256, "learning_rate": 3e-3}
    own |= {"gamma": 0.9, "return_steps": 1, "tau": 0.05}
    successes = []
    for hindsight in (False, True):
        chosen = {"num_envs": 16, "steps": 16_000, "log_steps": 16_000, "out": tmp_path / str(hindsight)}
        folder = corral.train(config(BitFlipping, own, hindsight=hindsight, **chosen)).folder
        successes.append(corral.evaluate(folder, 48).info["is_success"])
    assert successes[0] < 0.15 and successes[1] > 0.85, successes


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_a_resume_is_exact_with_pbt_priorities_and_hindsight(engine, tmp_path):
    own = RAINBOW | {"replay_steps": 40}
    chosen = {"population": 4, "pbt": True, "pbt_steps": 48, "engine": engine, **BITS}
    corral.train(config("goal_envs:BitFlipping", own, out=tmp_path / "unbroken", **chosen))
    train_until(config("goal_envs:BitFlipping", own, out=tmp_path / "stopped", **chosen), 64)
    corral.resume(tmp_path / "stopped")
    assert_same_run(tmp_path / "stopped", tmp_path / "unbroken")
    assert events(tmp_path / "stopped", "copy")


def test_priorities_fit_a_longer_run(tmp_path):
    corral.train(
        config(
            "toys:MatchTheCue",
            {"prioritised": True, "learning_rate_schedule": "constant"},
            out=tmp_path,
            steps=32,
        )
    )
    assert corral.resume(tmp_path, steps=256).step == 256
    assert np.count_nonzero(learned(tmp_path)["env.priorities"]) == 256


def test_a_run_goes_on_after_a_crash(tmp_path):
    env_kwargs = {"marker": str(tmp_path / "failed")}
    chosen = {"action_mask": True, "out": tmp_path / "run"}
    with pytest.warns(corral.CorralWarning, match="a crash"):
        run = corral.train(config("mask_envs:Menu", RAINBOW, env_kwargs=env_kwargs, **chosen))
    assert run.restarts == 1 and np.isfinite(lines(run.folder)[-1]["loss"])


@pytest.mark.parametrize("name", ["policy.pt", pytest.param("policy.onnx", marks=pytest.mark.heavy)])
def test_an_export_acts_as_the_policy_does(name, tmp_path):
    corral.train(config("goal_envs:BitFlipping", RAINBOW | {"final_epsilon": 0}, out=tmp_path, **BITS))
    assert main(["export", str(tmp_path), "--out", str(tmp_path / name)]) == 0
    goals = np.random.default_rng(0).integers(2, size=(2, 20, 4), dtype=np.int8)
    expected = corral.load(tmp_path)({"achieved_goal": goals[0], "desired_goal": goals[1]})
    if name.endswith(".pt"):
        observation = dict(zip(("achieved_goal", "desired_goal"), torch.tensor(goals), strict=True))
        actions = torch.jit.load(tmp_path / name)(observation)
    else:
        import onnxruntime

        session = onnxruntime.InferenceSession(tmp_path / name)
        (actions,) = session.run(
            ["action"], {one.name: goal for one, goal in zip(session.get_inputs(), goals, strict=True)}
        )
    assert actions.tolist() == expected.tolist() and len(set(expected)) > 1


def test_pictures_train_its_encoder():
    chosen = {"channels": (4,), "population": 2}
    with bare_trainer(config("senses:FindTheSquare", {"warm_up_steps": 0}, **chosen)) as trainer:
        before = trainer.learner.part("trunk").copy()
        assert np.isfinite(trainer.learn(trainer.collect())["loss"]).all()
        assert (trainer.learner.part("trunk") != before).any(axis=1).all()


@pytest.mark.parametrize(
    "actions", [spaces.Box(-1, 1, (1,)), spaces.MultiDiscrete([3]), spaces.MultiBinary(2)]
)
def test_other_actions_are_refused(actions):
    with pytest.raises(corral.ConfigError, match="DQN needs Discrete actions"):
        started(config(lambda: Sampled(Counter.observation_space, actions)))


def test_idle_and_impossible_settings_are_named(tmp_path):
    with pytest.raises(corral.ConfigError, match="not below highest_return"):
        config(MatchTheCue, {"atoms": 5, "lowest_return": 100})
    with pytest.warns(corral.CorralWarning, match="dqn.highest_return has no effect, because atoms is 1"):
        corral.train(config(MatchTheCue, {"highest_return": 4}, steps=32, out=tmp_path))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_it_trains_in_a_batched_simulators_worker_with_masks_and_priorities(device):
    chosen = {"env_kwargs": {"device": device}, "device": device, "action_mask": True, "max_restarts": 0}
    with bare_trainer(config("mask_envs:Menus", RAINBOW, loop="worker", population=2, **chosen)) as trainer:
        metrics = [trainer.learn(trainer.collect()) for _ in range(4)]
    assert np.isfinite(metrics[-1]["loss"]).all()
    assert all(len(np.unique(own)) > 10 for own in trainer.learner.state["env.priorities"][..., :99])


@pytest.mark.gpu
def test_a_gpu_learns_what_the_cpu_does(tmp_path):
    for device in ("cpu", "cuda:0"):
        chosen = {"engine": "torch", "device": device, "population": 2, "out": tmp_path / device, **BITS}
        corral.train(config(BitFlipping, RAINBOW, **chosen))
    for name in ("parameters", "env.priorities"):
        np.testing.assert_allclose(*(learned(tmp_path / one)[name] for one in ("cpu", "cuda:0")), atol=1e-3)
