"""A network sees what the env shows, and a run says how it reads it."""

import json

import numpy as np
import pytest
from gymnasium import spaces
from senses import metrics, train
from unusual_envs import Drawn, Guess, Thermostat, with_critic

import corral
from corral.data.spaces import describe
from corral.policy.readings import choose_readings

ONE_UPDATE = {"steps": 8, "num_envs": 2, "ppo": {"fragment_steps": 4, "epochs": 1}}
PIXELS = (0, 255)
OPEN = (-np.inf, np.inf)


@pytest.mark.parametrize(
    ("bounds", "shape", "dtype", "expected", "is_doubtful"),
    [
        (PIXELS, (4, 84, 84), "u1", "first", False),
        (PIXELS, (210, 160, 3), "u1", "last", False),
        (PIXELS, (84, 84, 12), "u1", "last", False),
        (PIXELS, (2, 32, 32, 3), "u1", "last", False),
        (PIXELS, (16, 16), "u1", "first", False),
        ((0, 1), (84, 84), "f4", "first", False),
        ((0, np.inf), (16, 16, 1), "f4", "last", False),
        (OPEN, (3, 64, 64), "f4", "first", False),
        ((0, 1), (48, 19, 19), "f4", "first", True),
        ((0, 1), (19, 19, 48), "f4", "last", True),
        (OPEN, (20, 16), "f4", "vector", True),
        (OPEN, (64, 64), "f4", "vector", True),
        (OPEN, (1, 50, 20), "f4", "vector", True),
        ((0, 1), (20, 16), "f4", "vector", True),
        ((0, np.tile(np.arange(1, 41, dtype="f4"), (40, 1))), (40, 40), "f4", "vector", True),
        (PIXELS, (4, 4, 3), "u1", "vector", False),
    ],
)
def test_only_what_clearly_is_a_picture_is_taken_for_one(bounds, shape, dtype, expected, is_doubtful):
    (reading,) = choose_readings(describe(spaces.Box(*bounds, shape, dtype)))

    axis = "last" if reading.channels_last else "first"
    assert (axis if reading.kind == "picture" else reading.kind) == expected
    assert bool(reading.ambiguity) == is_doubtful


@pytest.mark.filterwarnings("ignore:.*read as an image")
@pytest.mark.parametrize(
    ("shape", "high", "preference"),
    [
        ((19, 19, 3), 1, {}),
        ((2, 21, 18), 1, {}),
        ((50, 67, 1), 255, {}),
        ((131, 200), 255, {}),
        ((260, 257, 1), 1, {}),
        ((3, 3, 2), 1, {"observation": "channels-last"}),
    ],
)
def test_every_row_and_column_of_a_picture_reaches_the_output(shape, high, preference, tmp_path):
    space = spaces.Box(0, high, shape, np.uint8, seed=0)
    run = train(
        tmp_path,
        lambda: Drawn(space),
        read_as=preference,
        encoder="cnn",
        channels=(32, 32, 32),
        **ONE_UPDATE,
    )
    first = shape[0] == 2
    height, width = shape[1:] if first else shape[:2]

    pictures = np.stack([space.sample()] * (max(height, width) + 1))
    for index, picture in enumerate(pictures[1:]):
        pixel = (..., index % height, index % width) if first else (index % height, index % width)
        picture[pixel] = np.where(picture[pixel] > high / 2, 0, high)
    actions = corral.load(run.folder)(pictures)

    assert (actions[1:] != actions[0]).any(axis=1).all()


def test_a_run_says_how_it_reads_each_leaf_and_a_setting_overrides_that(tmp_path):
    board, table = spaces.Box(0, 1, (20, 16, 16)), spaces.Box(*OPEN, (20, 16))
    observed = spaces.Dict(
        board=board,
        other=board,
        prices=table,
        chart=table,
        mode=spaces.Discrete(3),
        state=spaces.Dict(mass=table),
    )
    preferences = {"other": "channels-last", "chart": "picture", "state": {"mass": "privileged"}}
    with pytest.warns(corral.CorralWarning) as caught:
        run = train(
            tmp_path, lambda: Drawn(observed, spaces.Box(2, 5, (2,))), read_as=preferences, **ONE_UPDATE
        )

    assert run.assumed == json.loads((run.folder / "run.json").read_text())["assumed"]
    assert sorted(run.assumed["observations"].split("; ")) == [
        "board is a picture of 16x16 with 20 channels (first)",
        "chart is a picture of 20x16 with one channel",
        "mode is one-hot",
        "other is a picture of 20x16 with 16 channels (last)",
        "prices is a normalised vector of 320",
        "state.mass is a normalised vector of 320, privileged: only critics read it",
    ]
    assert run.assumed["actions"] == "2 continuous, mapped from [-1, 1] onto [2, 5]"
    assert run.assumed["episodes"].startswith("at most 5 steps (the env's own limit)")
    assert run.assumed["defaults"].endswith("; for pictures, ppo.minibatch=256, ppo.entropy_weight=0.01")
    doubts = [str(one.message) for one in caught if "read_as" in str(one.message)]
    assert [doubt.split()[0] for doubt in doubts] == ["board", "prices"]


def test_asking_for_a_cnn_makes_a_table_a_picture(tmp_path):
    run = train(tmp_path, lambda: Drawn(spaces.Box(*OPEN, (20, 16))), encoder="cnn", **ONE_UPDATE)

    assert "a picture of 20x16" in run.assumed["observations"]


@pytest.mark.parametrize(
    ("preferences", "message"),
    [
        ({"bord": "picture"}, "Did you mean board"),
        ({"board": "image"}, "one of vector"),
        ({"speed": "picture"}, "two to four axes"),
        ({"speed": "one-hot"}, "Use vector"),
        ({"observation": "privileged"}, "Leave the policy something"),
    ],
)
def test_a_mistaken_reading_is_refused(preferences, message, tmp_path):
    observed = spaces.Dict(board=spaces.Box(0, 1, (3, 3)), speed=spaces.Box(0, 1, (2,)))
    with pytest.raises(corral.ConfigError, match=message):
        train(tmp_path, lambda: Drawn(observed), read_as=preferences, **ONE_UPDATE)


@pytest.mark.parametrize("settings", [{}, {"algo": "a3c"}, {"algo": "sac"}, {"memory": "gru"}])
def test_a_critic_group_is_privileged_on_single_envs_at_any_depth(settings, tmp_path):
    box = spaces.Box(-1, 1, (2,))
    observed = spaces.Dict(critic=box, robot=spaces.Dict(critic=box, joints=box))
    env = lambda: Drawn(observed, box)  # noqa: E731
    run = train(tmp_path, env, steps=64, num_envs=2, **settings)
    policy = corral.load(run.folder)

    public = policy({"robot": {"joints": [0.5, 0.1]}})
    policy.reset()
    assert (public == policy({"critic": [9, 9], "robot": {"critic": [9, 9], "joints": [0.5, 0.1]}})).all()
    deployed = lambda: Drawn(spaces.Dict(robot=spaces.Dict(joints=box)), box)  # noqa: E731
    assert corral.evaluate(run.folder, 2, env=deployed).mean_length == 5


def test_a_critic_group_can_be_given_to_the_policy(tmp_path):
    run = train(tmp_path, with_critic, read_as={"critic": "vector"}, **ONE_UPDATE)

    one, other = corral.load(run.folder)({"critic": [[0, 0], [1, 1]], "policy": np.zeros((2, 3))})
    assert (one != other).all()


QUICK_SAC = {"hidden": (32,), "batch": 32, "warm_up_steps": 200, "actor_learning_rate": 3e-3, "gamma": 0.5}
LEARNERS = {
    "ppo": {"steps": 6000, "num_envs": 4},
    "appo": {"steps": 8000, "num_envs": 4, "algo": "appo"},
    "a3c": {"steps": 6000, "num_envs": 4, "algo": "a3c"},
    "sac": {"steps": 2500, "algo": "sac", "sac": QUICK_SAC | {"normalise_observations": True}},
}


def trained_score(folder, algo, **kwargs):
    run = train(folder, Guess, env_kwargs={"box": algo == "sac", **kwargs}, **LEARNERS[algo])
    return corral.evaluate(run.folder, env_kwargs={"spike_at": []}).mean_return


@pytest.mark.parametrize(("algo", "dtype"), [*((algo, "float64") for algo in LEARNERS), ("ppo", "int64")])
def test_a_bit_on_top_of_a_time_stamp_is_learned(algo, dtype, tmp_path):
    assert trained_score(tmp_path, algo, offset=1_700_000_000, dtype=dtype) == 10


def test_a_time_stamp_that_nothing_normalises_is_named(tmp_path):
    with pytest.warns(corral.CorralWarning, match=r"reaches 1e\+09.*sac.normalise_observations"):
        sac = {"normalise_observations": False}
        train(tmp_path, Guess, env_kwargs={"offset": 1e9, "box": True}, algo="sac", sac=sac, steps=32)


@pytest.mark.parametrize("algo", LEARNERS)
@pytest.mark.parametrize(("spike", "at"), [(-1e6, 3), (1e12, 250)])
def test_learning_goes_on_after_a_huge_reward(algo, spike, at, tmp_path):
    with pytest.warns(corral.CorralWarning, match="got a reward of"):
        assert trained_score(tmp_path, algo, spike_at=[at], reward_spike=spike) == 10


@pytest.mark.parametrize("at", [3, 253])
def test_learning_goes_on_after_a_huge_observation(at, tmp_path):
    with pytest.warns(corral.CorralWarning, match=r"observation\[0\] of member 0 was 1e\+12"):
        assert trained_score(tmp_path, "ppo", spike_at=[at], observation_spike=1e12) == 10


@pytest.mark.parametrize(
    ("limits", "count", "is_limited"), [(True, 1, True), (True, 50, False), (False, 1, False)]
)
@pytest.mark.filterwarnings("ignore:By step")
def test_huge_rewards_count_in_full_if_they_recur_or_the_user_says_so(limits, count, is_limited, tmp_path):
    kwargs = {"spike_at": [499 - 17 * index for index in range(count)], "reward_spike": 1e6}
    ppo = {"fragment_steps": 50, "epochs": 1, "normalise_rewards": False}
    run = train(tmp_path, Guess, env_kwargs=kwargs, limit_outliers=limits, steps=500, num_envs=1, ppo=ppo)

    assert (metrics(run)[-1]["value_loss"] < 1e5) == is_limited


@pytest.mark.parametrize(("low", "high"), [(5, np.inf), (-np.inf, -20), (0, 1e30)])
def test_a_one_sided_action_is_learned(low, high, tmp_path):
    run = train(tmp_path, Thermostat, env_kwargs={"low": low, "high": high}, steps=8000, num_envs=4)

    assert corral.evaluate(run.folder, 1).mean_return > -0.2


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"speed": [0, np.nan]}, r"observation\['speed'\] holds nan"),
        ({"speed": [[0, 0], [-np.inf, 0]], "gear": [1, 1]}, "holds -inf"),
        ({"speed": [0, 1e300]}, "holds 1e\\+300"),
        ({"gear": 4}, "holds 4, but must be a whole number from 1 to 3"),
        ({"gear": 1.5}, "holds 1.5"),
        ({"gear": np.nan}, "holds nan"),
        ({"speed": [0, 0, 0]}, r"of shape \(2,\).*has shape \(3,\)"),
    ],
)
def test_a_loaded_policy_gives_no_action_for_a_value_outside_its_space(observation, message, tmp_path):
    observed = spaces.Dict(speed=spaces.Box(-1, 1, (2,)), gear=spaces.Discrete(3, start=1))
    policy = corral.load(train(tmp_path, lambda: Drawn(observed), **ONE_UPDATE).folder)

    with pytest.raises(corral.ConfigError, match=message):
        policy({"speed": [0, 0], "gear": 1} | observation)


def test_an_env_with_a_mission_in_words_is_pointed_to_minigrids_wrapper(tmp_path):
    observed = spaces.Dict(image=spaces.Box(0, 255, (7, 7, 3), np.uint8), mission=spaces.Text(9))
    with pytest.raises(corral.ConfigError, match=r"minigrid\.wrappers:ImgObsWrapper"):
        train(tmp_path, lambda: Drawn(observed))
