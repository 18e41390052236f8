"""Boards get a padded CNN, larger images can have a residual one, and both work with all else."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from curricula import assert_same_run, train_until
from gymnasium import spaces
from needs import need_module
from senses import FindTheSquare, score, train
from unusual_envs import Drawn

import corral
from corral.cli import main
from corral.config.files import read_settings
from corral.data.spaces import describe
from corral.policy.readings import choose_readings, encoder_for

ONE_UPDATE = {"steps": 8, "num_envs": 2, "ppo": {"fragment_steps": 4, "epochs": 1}}
QUICK = {"fragment_steps": 16, "minibatch": 64, "epochs": 4, "learning_rate": 3e-3}


class NameThePiece(gym.Env):
    """One cell of a 5x5 board holds a piece with the code 1, 2 or 3, and naming it earns 1."""

    action_space = spaces.Discrete(3)

    def __init__(self, high):
        self.observation_space = spaces.Box(0, high, (5, 5, 1), np.uint8)
        self._max_episode_steps = 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.board = np.zeros((5, 5, 1), np.uint8)
        self.board.flat[self.np_random.integers(25)] = self.np_random.integers(1, 4)
        return self.board, {}

    def step(self, action):
        return self.board, float(action + 1 == self.board.max()), True, False, {}


def board():
    return Drawn(spaces.Box(0, 4, (6, 7, 2), np.int8), spaces.Box(-1, 1, (2,)))


def camera():
    return Drawn(spaces.Box(0, 255, (17, 20, 3), np.uint8), spaces.Box(-1, 1, (2,)))


@pytest.mark.parametrize(
    ("space", "encoder", "axis", "is_doubtful"),
    [
        (spaces.Box(0, 1, (10, 10, 4), bool), "grid", "last", False),
        (spaces.Box(0, 1, (4, 10, 10), np.float32), "grid", "first", False),
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), "grid", "last", False),
        (spaces.Box(-1, 1, (6, 7, 2), np.int8), "grid", "last", False),
        (spaces.MultiBinary((8, 8, 111)), "grid", "last", True),
        (spaces.Box(0, 1, (17, 19, 19), np.uint8), "grid", "first", True),
        (spaces.Box(0, 1, (10, 10, 10), bool), "flat", None, True),
        (spaces.Box(0, 1, (3, 3, 2), np.int8), "flat", None, False),
        (spaces.Box(0, 1, (8, 8), np.int8), "flat", None, False),
        (spaces.Box(-1, 1, (4, 10, 8), np.float32), "flat", None, False),
        (spaces.Box(0, 255, (16, 16, 3), np.uint8), "cnn", "last", False),
    ],
)
def test_only_what_clearly_is_a_grid_is_taken_for_one(space, encoder, axis, is_doubtful):
    (reading,) = choose_readings(describe(space))

    assert encoder_for([reading]) == encoder
    assert reading.channels_last == (axis == "last")
    assert bool(reading.ambiguity) == is_doubtful


@pytest.mark.filterwarnings("ignore:.*read as a grid")
@pytest.mark.parametrize(
    ("space", "encoder"),
    [
        (spaces.Box(0, 1, (1, 9), bool), "grid"),
        (spaces.Box(0, 1 << 16, (4, 4), np.int64), "grid"),
        (spaces.Box(-np.inf, np.inf, (2, 3, 3), np.float64), "grid"),
        (spaces.MultiDiscrete(np.full((3, 4), 3), start=np.full((3, 4), -1)), "grid"),
        (spaces.MultiBinary((2, 3, 3, 5)), "grid"),
        (spaces.Box(0, 1, (5, 131), np.uint8), "grid"),
        (spaces.Box(0, 255, (17, 18, 1), np.uint8), "residual"),
    ],
)
def test_every_cell_of_every_plane_reaches_the_output(space, encoder, tmp_path):
    run = train(tmp_path, lambda: Drawn(space), encoder=encoder, **ONE_UPDATE)
    cells = np.eye(int(np.prod(space.shape)) + 1, dtype=space.dtype)[:, 1:]

    actions = corral.load(run.folder)(cells.reshape(-1, *space.shape))

    assert len(np.unique(actions, axis=0)) == len(cells)


@pytest.mark.parametrize("high", [3, 255])
def test_neighbouring_codes_are_told_apart_whatever_the_bounds(high, tmp_path):
    run = train(
        tmp_path, NameThePiece, env_kwargs={"high": high}, ppo=QUICK, steps=2048 if high == 3 else 6144
    )

    assert score(run) > 0.9  # Guessing earns a third.
    assert ("one-hot over 4 values" in run.assumed["observations"]) == (high == 3)
    written = read_settings(run.folder / "config.toml")
    assert (written["encoder"], written["channels"]) == ("grid", [16, 16])


def test_a_residual_network_solves_an_image_task(tmp_path):
    ppo = QUICK | {"epochs": 2, "learning_rate": 1e-3}

    assert (
        score(train(tmp_path, FindTheSquare, encoder="residual", channels=(4, 4), ppo=ppo, steps=1536)) == 1
    )


def test_a_shape_that_hides_its_planes_is_never_guessed(tmp_path):
    env = functools.partial(Drawn, spaces.Box(0, 1, (6, 6, 6), bool))
    with pytest.raises(corral.ConfigError, match="observation=channels-first or observation=channels-last"):
        train(tmp_path / "asked", env, encoder="grid", **ONE_UPDATE)
    with pytest.warns(corral.CorralWarning, match="Until then it is flattened"):
        train(tmp_path / "auto", env, **ONE_UPDATE)

    run = train(tmp_path / "told", env, read_as={"observation": "channels-last"}, **ONE_UPDATE)
    assert run.assumed["observations"] == "observation is a grid of 6x6 with 6 channels (last)"


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {"encoder": "grid"}, "has no grid"),
        (board, {"encoder": "residual"}, "for a board set it to grid"),
        (
            lambda: Drawn(spaces.MultiBinary((600, 600))),
            {"encoder": "grid", "channels": (16,)},
            "more layers",
        ),
    ],
)
def test_mistakes_name_their_fix(env, settings, message, tmp_path):
    with pytest.raises(corral.ConfigError, match=message):
        train(tmp_path, env, **settings, **ONE_UPDATE)


def test_an_agent_that_read_its_board_flat_can_start_a_run_that_does_so_too(tmp_path):
    first = train(tmp_path / "first", board, encoder="flat", **ONE_UPDATE)
    chosen = {"init": str(first.folder), **ONE_UPDATE}
    with pytest.raises(corral.ConfigError, match="set encoder to flat"):
        train(tmp_path / "auto", board, **chosen)
    assert train(tmp_path / "flat", board, encoder="flat", **chosen).step == ONE_UPDATE["steps"]


REPLAY = {"hidden": (8,), "batch": 8, "warm_up_steps": 8, "fragment_steps": 4}
ALGORITHMS = {
    "ppo": {
        "memory": "gru",
        "memory_size": 4,
        "ppo": {"fragment_steps": 4, "sequence_steps": 4, "epochs": 1},
    },
    "sac": {"algo": "sac", "sac": REPLAY},
    "td3": {"algo": "td3", "td3": REPLAY},
}


def small(out, encoder, algo):
    env = board if encoder == "grid" else camera
    sizes = {"channels": (4,), "population": 2, "num_envs": 2, "steps": 32, "log_steps": 8}
    return corral.Config(env=env, out=out, encoder=encoder, backend="inline", **sizes, **ALGORITHMS[algo])


@pytest.mark.filterwarnings("ignore:The running episodes could not")
@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize("encoder", ["grid", "residual"])
def test_a_population_resumes_exactly(encoder, algo, tmp_path):
    corral.train(small(tmp_path / "unbroken", encoder, algo))
    train_until(small(tmp_path / "stopped", encoder, algo), 16)
    corral.resume(tmp_path / "stopped")

    assert_same_run(tmp_path / "stopped", tmp_path / "unbroken")


@pytest.mark.parametrize("encoder", ["grid", "residual"])
def test_exports_act_as_the_loaded_policy(encoder, tmp_path):
    need_module("onnxruntime", "onnxscript")
    import onnxruntime

    config = small(tmp_path, encoder, "sac")
    corral.train(config)
    for name in ("policy.onnx", "policy.pt"):
        assert main(["export", str(tmp_path), "--out", str(tmp_path / name)]) == 0
    space = config.env().observation_space
    space.seed(0)
    observations = np.stack([space.sample() for _ in range(5)])

    expected = corral.load(tmp_path)(observations)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    np.testing.assert_allclose(session.run(None, {"observation": observations})[0], expected, atol=1e-5)
    scripted = torch.jit.load(tmp_path / "policy.pt")
    np.testing.assert_allclose(scripted(torch.tensor(observations)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("env", "module", "expected"),
    [
        ("MinAtar/Seaquest-v1", "minatar", "observation is a grid of 10x10 with 10 channels (last)"),
        ("MiniGrid-Empty-5x5-v0", "minigrid", "direction is one-hot; image is {view}"),
        ("MiniGrid-Fetch-5x5-N2-v0", "minigrid", "direction is one-hot; image is {view}; mission is one-hot"),
    ],
)
def test_real_games_train_by_their_ids_alone(env, module, expected, tmp_path):
    need_module(module)
    run = train(tmp_path, env, max_episode_steps=3, **ONE_UPDATE)

    view = "a grid of 7x7 with 3 channels (last), one-hot over 11 values"
    assert run.assumed["observations"] == expected.format(view=view)
    assert corral.evaluate(run.folder, 1, backend="inline").mean_length <= 3


@pytest.mark.gpu
@pytest.mark.parametrize("encoder", ["grid", "residual"])
def test_a_population_learns_on_a_gpu(encoder, tmp_path):
    env = board if encoder == "grid" else camera
    run = train(tmp_path, env, encoder=encoder, channels=(4,), device="cuda", population=2, **ONE_UPDATE)

    assert run.device == "cuda:0"
    assert corral.evaluate(run.folder, 1, backend="inline").mean_length == 5
