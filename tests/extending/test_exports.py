"""An export acts as the policy does and gives its probabilities, or is refused in a few lines."""

import functools
import math

import gymnasium
import numpy as np
import pytest
import torch
import unruly_networks
from game_envs import Nim
from gymnasium import spaces
from mask_envs import MIXED, Menu, draw_masks, sizes_of
from needs import need_module
from toys import Sampled

import corral
from corral.cli import main
from corral.runs.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::corral.CorralWarning")
TINY = {"fragment_steps": 16, "minibatch": 32, "epochs": 1, "hidden": (8,)}


class NearAHalf(gymnasium.Env):
    """Of its wide space, it only ever shows 0.5 and its neighbours."""

    observation_space = spaces.Box(-5000, 5000, (3,), np.float32)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show(), {}

    def step(self, action):
        return self.show(), float(action), False, False, {}

    def show(self):
        return np.float32([0.5, *self.np_random.uniform(0, 1, 2)])


class Clock(NearAHalf):
    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)

    def show(self):
        return 1e12 + self.np_random.uniform(0, 100, 3)


def trained(folder, env=NearAHalf, algo="ppo", **settings):
    settings = {"steps": 32, "num_envs": 2, "max_episode_steps": 9, algo: TINY, **settings}
    corral.train(corral.Config(env=env, algo=algo, backend="inline", out=folder, **settings))


def export(folder, name, *flags):
    return main(["export", str(folder), "--out", str(folder / name), *flags])


def refusal(folder, name, capfd, *flags):
    """What the command says. An earlier file of that name must outlive it."""
    (folder / name).write_text("earlier")
    before = set(folder.iterdir())
    capfd.readouterr()
    assert export(folder, name, *flags) == 1
    said = capfd.readouterr()
    assert (folder / name).read_text() == "earlier" and set(folder.iterdir()) == before
    assert not said.out and len(said.err.splitlines()) <= 4
    return said.err


@pytest.mark.parametrize(
    ("encoder", "cause"),
    [
        ("RareBranch", "return -seen if (seen == 0.123456).any()"),
        ("BranchOnScratch", "return -seen if scratch.sum()"),
        ("CountsMatches", "return seen + len("),
        ("ThroughNumpy", "seen.numpy()"),
        ("RowByRow", "a batch of 256"),
        ("OtherForOneRow", "a batch of 1 "),
        ("OtherForManyRows", "a batch of 4,097"),
        ("Noisy", "differently each time"),
        ("BranchOnAColumn", "if first.max()"),
        ("WrongWhereTheEnvIs", "that the run saw"),
        ("WrongFarOut", "from within the observation space"),
    ],
)
def test_what_torchscript_cannot_hold_is_refused(encoder, cause, tmp_path, capfd):
    trained(tmp_path, encoder=f"unruly_networks:{encoder}")
    assert cause in refusal(tmp_path, "policy.pt", capfd)


@pytest.mark.parametrize(("encoder", "cause"), [("RareBranch", "0.123456"), ("RowByRow", "their number")])
def test_what_onnx_cannot_hold_is_refused(encoder, cause, tmp_path, capfd):
    need_module("onnxruntime", "onnxscript")
    trained(tmp_path, encoder=f"unruly_networks:{encoder}")
    assert cause in refusal(tmp_path, "policy.onnx", capfd)


def test_float32_is_refused_where_it_loses_the_real_observations(tmp_path, capfd):
    need_module("onnxruntime", "onnxscript")
    trained(tmp_path, Clock)
    assert "leave out --float32" in refusal(tmp_path, "policy.onnx", capfd, "--float32")


def test_asserts_and_branches_on_shapes_or_constants_are_exported(tmp_path):
    trained(tmp_path, encoder=unruly_networks.Careful)
    assert export(tmp_path, "policy.pt") == 0
    seen = torch.randn(11, 3, generator=torch.Generator().manual_seed(0))
    expected = corral.load(tmp_path).distribution(seen).probs
    torch.testing.assert_close(torch.jit.load(tmp_path / "policy.pt").probabilities(seen), expected)


def test_the_probabilities_are_the_softmax_of_the_legal_logits(tmp_path):
    trained(tmp_path, Menu, action_mask=True, actor="unruly_networks:FixedOdds")
    assert export(tmp_path, "policy.pt") == 0
    script = torch.jit.load(tmp_path / "policy.pt")
    masks = torch.tensor([[1, 1, 1, 1, 1], [1, 0, 0, 1, 0], [0, 0, 0, 0, 0]]).bool()
    expected = torch.tensor([[1 / 15, 2 / 15, 3 / 15, 4 / 15, 5 / 15], [0.2, 0, 0, 0.8, 0], [math.nan] * 5])
    torch.testing.assert_close(script.probabilities(torch.zeros(3, 2), masks), expected, equal_nan=True)
    assert script(torch.zeros(3, 2), masks).tolist() == [6, 5, 7]  # The options start at 2.


@pytest.mark.parametrize("name", ["policy.pt", "policy.onnx"])
def test_probabilities_with_masks_memory_and_mixed_actions(name, tmp_path):
    need_module("onnxruntime", "onnxscript")
    import onnxruntime

    trained(tmp_path, functools.partial(Menu, actions=MIXED), action_mask=True, memory="gru", memory_size=3)
    assert export(tmp_path, name) == 0
    policy, generator, sizes = corral.load(tmp_path), np.random.default_rng(0), sizes_of(MIXED)
    memory = np.zeros((4, 3), np.float32)
    for _ in range(3):
        cues, masks = generator.random((4, 2), np.float32), draw_masks(generator, sizes, 4)
        if name == "policy.pt":
            inputs = map(torch.as_tensor, (cues, masks, memory))
            found, memory = torch.jit.load(tmp_path / name).probabilities(*inputs)
        else:
            inputs = {"observation": cues, "action_mask": masks, "memory": memory}
            session = onnxruntime.InferenceSession(tmp_path / name)
            found, memory = session.run(["probabilities", "next_memory"], inputs)
        padded = policy.distribution(cues, mask=masks).flat.choices.base_dist.probs
        expected = torch.cat([padded[:, choice, :size] for choice, size in enumerate(sizes)], dim=1)
        np.testing.assert_allclose(found, expected, atol=1e-6)
        assert not np.asarray(found)[~masks].any()
        policy(cues, mask=masks)


def test_each_policy_of_a_game_is_checked_on_its_own_moves(tmp_path, capsys):
    trained(tmp_path, Nim, agent_groups={"second": "player_1"}, max_episode_steps=None)
    assert export(tmp_path, "policy.pt", "--agent", "player_1") == 0
    assert "256 observations that the run saw" in capsys.readouterr().out


def sample_in(folder):
    return RunFolder.open(folder).snapshots.open("last").groups["observations"]


class Ticking(NearAHalf):
    """Shows how many steps it has taken in all."""

    steps = 0

    def show(self):
        self.steps += 1
        return np.float32([self.steps, 0, 0])


def test_the_sample_spans_the_run(tmp_path):
    trained(tmp_path, Ticking, steps=2000, num_envs=1, max_episode_steps=5000, ppo=TINY | {"minibatch": 16})
    by_quarter, _ = np.histogram(sample_in(tmp_path)["0"][:, 0], bins=4, range=(0, 2000))
    assert by_quarter.sum() == 256 and by_quarter.min() > 32


def test_a_resumed_run_has_the_same_sample(tmp_path):
    own = {"ppo": TINY | {"learning_rate_schedule": "constant"}}
    trained(tmp_path / "whole", steps=128, **own)
    trained(tmp_path / "parts", steps=64, **own)
    corral.resume(tmp_path / "parts", steps=128)
    np.testing.assert_array_equal(sample_in(tmp_path / "parts")["0"], sample_in(tmp_path / "whole")["0"])


def test_the_sample_of_large_observations_is_small(tmp_path):
    env = functools.partial(Sampled, spaces.Box(0, 1, (20_000,), np.float32), spaces.Discrete(2))
    trained(tmp_path, env)
    assert sample_in(tmp_path)["0"].shape == (3, 20_000)


def test_a3c_keeps_a_sample_too(tmp_path):
    trained(tmp_path, algo="a3c", a3c={"hidden": (8,)})
    assert (sample_in(tmp_path)["0"][:, 0] == 0.5).all()
