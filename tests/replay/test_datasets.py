"""The reader of Minari's datasets, on files that Minari wrote."""

import json
import re
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from demonstration_envs import Medley, Stairs
from gymnasium import spaces
from mask_envs import Menu
from minari_files import played, write_dataset, write_episodes
from needs import need_module
from short_runs import started

import corral
from corral.data.masks import with_mask
from corral.data.spaces import describe
from corral.learning.datasets import Dataset
from corral.learning.learner import common_spec

FORMATS = ["hdf5", "arrow", "parquet"]
ACTION = {"aim": np.float32([0.5, 4]), "keys": np.array([2, 1])}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    need_module("minari", "h5py", "pyarrow")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


def read(name, env, options=0, **settings):
    observed = describe(env.observation_space)
    config = corral.Config(env=Stairs, encoder="cnn" if isinstance(env, Medley) else "flat", **settings)
    spec = common_spec(
        config, with_mask(observed, options) if options else observed, describe(env.action_space)
    )
    return list(Dataset(str(name), spec).read())


def stairs(**changes):
    return played(Stairs(), lambda _: np.float32([3]), 0) | changes


def require_medleys(episodes, is_lossy):
    for seed, episode in enumerate(episodes):
        truth = played(Medley(), lambda _: ACTION, seed)
        camera, *others = episode.observations
        seen = truth["observations"]
        for found, due in zip(others, [*seen["pair"], seen["seed"], seen["switches"]], strict=True):
            np.testing.assert_array_equal(found, due, strict=True)
        error = np.abs(camera.astype(int) - seen["camera"]).mean()
        assert (0 < error < 3) if is_lossy else error == 0
        assert episode.samples.tolist() == [[1, 1, -0.5, 1]] * 3
        assert episode.reward.tolist() == [4.5] * 3
        assert episode.terminated.tolist() == [False, False, seed == 0]
        assert episode.truncated.tolist() == [False, False, seed == 1]
    assert len(episodes) == 2


@pytest.mark.parametrize("is_lossy", [False, True])
@pytest.mark.parametrize("data_format", FORMATS)
def test_every_kind_of_leaf_is_read_from_every_format(data_format, is_lossy, root):
    options = {"data_format": data_format, "jpeg_encoding": is_lossy}
    write_dataset(root / "medley-v0", Medley(has_text=True), lambda _: ACTION, 2, **options)
    require_medleys(read("medley-v0", Medley()), is_lossy)


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("data_format", FORMATS)
def test_what_a_data_collector_wrote_is_read(data_format):
    pytest.importorskip("jax")
    import minari

    collector = minari.DataCollector(Medley(has_text=True), data_format=data_format)
    for seed in range(2):
        played(collector, lambda _: ACTION, seed)
    collector.create_dataset("some/medley-v0")
    require_medleys(read("some/medley-v0", Medley()), is_lossy=True)

    menu = Menu(actions=spaces.MultiDiscrete([2, 3]), form=lambda mask: tuple(np.split(mask, [2])))
    collector = minari.DataCollector(menu, record_infos=True, data_format=data_format)
    collector.reset(seed=0)
    masks = [menu.mask]
    collector.step(np.array([menu.mask[:2].argmax(), menu.mask[2:].argmax()]))
    collector.create_dataset("menu-v0")
    (episode,) = read("menu-v0", menu, options=5)
    np.testing.assert_array_equal(episode.observations[-1], [*masks, menu.mask])
    assert episode.truncated.tolist() == [True]


def test_it_is_found_by_its_folder_its_data_or_its_id(root):
    write_episodes(root / "stairs-v0", Stairs(), [stairs()])
    for name in (root / "stairs-v0", root / "stairs-v0/data", "stairs-v0"):
        assert read(name, Stairs())[0].reward.tolist() == [1, 2, 3]
    with pytest.raises(corral.ConfigError, match=r"no Minari dataset .* downloads nothing"):
        read("D4RL/door/human-v2", Stairs())


def test_an_episode_ends_at_its_first_termination_or_else_is_cut_off_at_its_last_step(root):
    never, early = [False] * 3, [False, True, True]
    episodes = [stairs(truncations=never), stairs(terminations=early), stairs(truncations=early)]
    found = read(write_episodes(root / "stairs-v0", Stairs(), episodes), Stairs())
    assert [(one.terminated.tolist(), one.truncated.tolist()) for one in found] == [
        (never, [False, False, True]),
        ([False, True], [False, False]),
        (never, [False, False, True]),
    ]
    assert found[1].observations[0].ravel().tolist() == [0, 1, 2]


def test_other_widths_of_numbers_and_rounded_actions_are_taken(root):
    actions = np.array([[4.0001], [-1e-7], [1]])
    episode = played(Stairs(dtype="f8"), lambda _: [0], 0) | {"actions": actions}
    (found,) = read(write_episodes(root / "stairs-v0", Stairs(dtype="f8"), [episode]), Stairs())
    assert found.observations[0].dtype == np.float32
    assert found.samples.ravel().tolist() == [1, -1, -0.5]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"observations": np.float32([[0], [np.nan], [2], [3]])},
            "episode 1 has nan in observation at step 1",
        ),
        ({"observations": np.float64([[0], [1], [1e300], [3]])}, "1e\\+300 in observation at step 2"),
        ({"rewards": [1, 2, np.inf]}, "inf in rewards at step 2"),
        ({"actions": np.float32([[0], [np.nan], [0]])}, "nan in action at step 1"),
        (
            {"actions": np.float32([[0], [4.1], [0]])},
            "4.1 in action at step 1, where the env takes values from 0 to 4",
        ),
        ({"observations": np.float32([[0], [1], [2]])}, r"shape \(3, 1\), and needs \(4, 1\)"),
    ],
)
def test_a_flawed_episode_is_refused(changes, words, root):
    with pytest.raises(corral.ConfigError, match=words):
        read(write_episodes(root / "stairs-v0", Stairs(), [stairs(), stairs(**changes)]), Stairs())


def test_a_choice_that_the_env_lacks_is_refused(root):
    env = Stairs(discrete=True)
    with pytest.raises(corral.ConfigError, match=r"has 0 in action at step 0, .* Discrete\(3, start=5\)"):
        read(write_dataset(root / "stairs-v0", env, lambda _: 0, 1), env)


@pytest.mark.parametrize(
    ("name", "space", "words"),
    [
        (
            "observation",
            spaces.Box(0, 9, (2,)),
            r"shape=\(1,\).* the env has observation as a Box\(shape=\(2,\)",
        ),
        ("observation", spaces.Box(0, 9, (1,), np.uint8), "float32.* the env has .*uint8"),
        (
            "observation",
            spaces.Dict(x=spaces.Box(0, 9, (1,))),
            r"It has observation as .* observation\['x'\]",
        ),
        ("action", spaces.Box(-1, 1, (1,)), "from 0 to 4, and the env has action from -1 to 1"),
        ("action", spaces.Discrete(4), r"a Box.* the env has action as a Discrete\(4\)"),
    ],
)
def test_a_dataset_of_another_env_is_refused_with_both_sides(name, space, words, root):
    env = Stairs()
    setattr(env, f"{name}_space", space)
    with pytest.raises(corral.ConfigError, match=words):
        read(write_episodes(root / "stairs-v0", Stairs(), [stairs()]), env)


def test_pictures_on_another_scale_are_refused(root):
    recorded, env = Medley(), Medley()
    recorded.observation_space["camera"] = spaces.Box(0, 255, (36, 36, 3))
    env.observation_space["camera"] = spaces.Box(0, 1, (36, 36, 3))
    dataset = write_episodes(root / "medley-v0", recorded, [played(recorded, lambda _: ACTION, 0)])
    with pytest.raises(corral.ConfigError, match=r"from 0 to 255, and the env has .*camera.* from 0 to 1"):
        read(dataset, env)


@pytest.mark.parametrize("source", ["info", "observation"])
def test_masks_are_read_and_must_allow_the_actions(source, root):
    env = Menu(source)
    episodes = [played(env, lambda _: 2 + env.mask.argmax(), seed) for seed in range(4)]
    found = read(write_episodes(root / "menu-v0", env, episodes), env, options=5)
    given = [one["infos" if source == "info" else "observations"]["action_mask"] for one in episodes]
    for episode, masks in zip(found, given, strict=True):
        np.testing.assert_array_equal(episode.observations[-1][:-1], masks[:-1])
        assert episode.observations[-1][-1].any()
    episodes[0]["actions"] = 2 + np.argmin(given[0][:-1], axis=1)
    with pytest.raises(corral.ConfigError, match="episode 0 takes an action that its mask forbids"):
        read(write_episodes(root / "illegal-v0", env, episodes), env, options=5)
    if source == "info":
        with pytest.raises(corral.ConfigError, match="has no action_mask in its infos"):
            read(write_episodes(root / "bare-v0", env, [episodes[1] | {"infos": {}}]), env, options=5)


def with_metadata(root, **changes):
    file = Path(write_episodes(root / "stairs-v0", Stairs(), [stairs()]), "data/metadata.json")
    metadata = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in metadata.items() if value is not None}))
    return root / "stairs-v0"


@pytest.mark.parametrize("has_spaces", [True, False])
def test_the_env_that_it_names_is_never_imported(has_spaces, root, monkeypatch):
    (root / "named_by_a_dataset.py").write_text("")
    monkeypatch.syspath_prepend(root)
    spec = gymnasium.envs.registration.EnvSpec("Named-v0", "named_by_a_dataset:Env").to_json()
    if has_spaces:
        assert read(with_metadata(root, env_spec=spec), Stairs())
    else:
        with pytest.raises(corral.ConfigError, match="does not store its spaces"):
            read(with_metadata(root, env_spec=spec, action_space=None), Stairs())
    assert "named_by_a_dataset" not in sys.modules


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"total_steps": 10**13}, "10,000,000,000,000 steps of the demonstrations would need"),
        ({"total_steps": 2}, "more than the 2 steps"),
        ({"total_episodes": 2}, "cannot be read"),
        ({"total_episodes": 0}, "has no steps"),
    ],
)
def test_a_run_refuses_a_dataset_that_is_too_large_or_damaged(changes, words, root):
    config = corral.Config(
        env=Stairs, algo="sac", backend="inline", demonstrations=with_metadata(root, **changes)
    )
    with pytest.raises(corral.ConfigError, match=words):
        started(config)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_manual_converts_a_trajectory_file_of_maniskill(root):
    import h5py

    manual = (Path(__file__).parents[2] / "docs/robots.md").read_text()
    (code,) = (block for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "h5py" in block)
    with h5py.File(root / "trajectory.h5", "w") as file:
        file["traj_0/obs"], file["traj_0/actions"] = np.float32([[0], [1], [2]]), np.float32([[9], [1]])
        file["traj_0/rewards"] = np.float32([0, 1])
        file["traj_0/terminated"], file["traj_0/truncated"] = [False, True], [False, False]
    exec(code, names := {})
    env = Stairs()
    names["convert"](root / "trajectory.h5", "converted-v0", env.observation_space, env.action_space)
    (episode,) = read("converted-v0", env)
    assert (episode.samples.tolist(), episode.terminated.tolist()) == ([[1], [-0.5]], [False, True])
