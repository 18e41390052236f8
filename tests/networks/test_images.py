import numpy as np
import pytest
import torch
from insides import bare_trainer
from needs import need_module
from senses import FindTheSquare, metrics, picture, score, train

import corral
from corral.config.files import read_settings

QUICK = {"fragment_steps": 16, "minibatch": 64, "epochs": 2, "learning_rate": 1e-3}
SMALL = {"channels": (8, 8), "steps": 2048}


@pytest.mark.parametrize("layout", ["first", "last", "stacked", "grey", "metres", "millimetres"])
def test_an_image_task_is_solved_in_every_layout(layout, tmp_path):
    run = train(tmp_path, FindTheSquare, env_kwargs={"layout": layout}, ppo=QUICK, **SMALL)

    policy = corral.load(run.folder)
    assert [policy(picture(corner, layout)) for corner in range(4)] == [0, 1, 2, 3]
    assert read_settings(run.folder / "config.toml")["encoder"] == "cnn"


def test_both_channel_orders_are_the_same_picture(tmp_path):
    runs = [
        train(tmp_path / layout, FindTheSquare, env_kwargs={"layout": layout}, ppo=QUICK, steps=256)
        for layout in ("first", "last")
    ]

    first, last = (metrics(run)[-1] for run in runs)
    assert first["gradient_norm"] == pytest.approx(last["gradient_norm"], rel=1e-3)


@pytest.mark.parametrize("algo", ["ppo", "appo"])
def test_an_image_is_combined_with_a_vector_beside_it(algo, tmp_path):
    settings = {"algo": algo, algo: QUICK | {"epochs": 4}, "channels": (8, 8), "steps": 8192}

    assert score(train(tmp_path, FindTheSquare, env_kwargs={"mirror": True}, **settings)) == 1


def test_every_member_of_a_population_learns_by_its_own_rate(tmp_path):
    rates = {"learning_rate": (1e-3, 0, 1e-3)}
    run = train(
        tmp_path, FindTheSquare, population=3, backend="process", workers=2, ppo=QUICK | rates, **SMALL
    )

    assert [score(run, member) == 1 for member in range(3)] == [True, False, True]


def test_a_member_learns_the_same_alone_as_stacked(tmp_path):
    runs = [
        train(tmp_path / str(size), FindTheSquare, population=size, ppo=QUICK, steps=256) for size in (1, 3)
    ]

    alone, stacked = (metrics(run)[0] for run in runs)
    for name in ("value_loss", "gradient_norm", "approximate_kl"):
        assert alone[name] == pytest.approx(stacked[name], rel=1e-2)


def test_a_sac_population_learns_from_pixels(tmp_path):
    rates = {"actor_learning_rate": 1e-3, "critic_learning_rate": 3e-3}
    sac = {"hidden": (64, 64), "batch": 16, "warm_up_steps": 64, "reward_scale": 5, **rates}
    settings = {"algo": "sac", "sac": sac, "steps": 512, "channels": (8, 8), "population": 2}
    run = train(tmp_path, FindTheSquare, env_kwargs={"reach": 1}, **settings)

    assert all(score(run, member) > 0.75 for member in range(2))  # Blind, the best is 0.5.


def test_frames_stay_bytes_in_fragments_batches_and_replay():
    settings = {"env": FindTheSquare, "env_kwargs": {"reach": 1, "side": 192}, "backend": "inline"}
    with bare_trainer(corral.Config(**settings, num_envs=2, ppo={"fragment_steps": 4})) as trainer:
        fragment = trainer.collect()
        batch = trainer.learner.prepare(fragment)
        assert fragment.observations[0].dtype == batch.tables["raw.0"].dtype == np.uint8
    with bare_trainer(corral.Config(**settings, algo="sac", steps=100)) as trainer:
        trainer.learn(trainer.collect())
        frames = trainer.learner.replay.tables["raw.0"]
        assert (frames.dtype, frames.shape[1:], int(frames.max())) == (torch.uint8, (64, 64, 3), 255)


def test_replay_keeps_depth_in_millimetres_exactly():
    kwargs = {"reach": 1, "layout": "millimetres"}
    config = corral.Config(env=FindTheSquare, env_kwargs=kwargs, algo="sac", steps=100, backend="inline")
    with bare_trainer(config) as trainer:
        trainer.learn(trainer.collect())
        sampled = trainer.learner.experience.sample(range(1))["raw.0"].numpy()

    assert sampled.dtype == np.uint16 and set(np.unique(sampled)) == {500, 40_000}


def test_images_change_only_the_defaults_that_the_user_left_alone(tmp_path):
    run = train(tmp_path, FindTheSquare, ppo={"epochs": 10, "fragment_steps": 2}, steps=32)

    written = read_settings(run.folder / "config.toml")["ppo"]
    assert (written["epochs"], written["minibatch"], written["entropy_weight"]) == (10, 256, 0.01)


def test_a_flattened_image_trains_on_the_fused_engine(tmp_path):
    run = train(tmp_path, FindTheSquare, encoder="flat", engine="fused", ppo=QUICK, steps=4096)

    assert (run.engine, score(run)) == ("fused", 1)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (FindTheSquare, {"engine": "fused"}, "need torch"),
        ("CartPole-v1", {"encoder": "cnn"}, "has no image"),
        (FindTheSquare, {"channels": ()}, "at least one layer"),
        ("ALE/Pong-v5", {"env_kwargs": {"frameskip": 4}}, "skips frames by itself"),
    ],
)
def test_mistakes_name_their_fix(env, settings, message, tmp_path):
    with pytest.raises(corral.ConfigError, match=message):
        train(tmp_path, env, **settings)


def test_atari_gets_the_standard_preprocessing_in_training_and_evaluation(tmp_path):
    need_module("ale_py", "cv2")
    settings = {"num_envs": 1, "steps": 8, "ppo": {"fragment_steps": 8}, "eval_max_episode_steps": 20}
    run = train(tmp_path, "ALE/Pong-v5", backend="process", **settings)

    assert corral.load(run.folder)(np.zeros((4, 84, 84), np.uint8)) in range(6)
    assert corral.evaluate(run.folder, 1).mean_length == 20


@pytest.mark.gpu
@pytest.mark.parametrize("memory", ["none", "lstm"])
def test_a_population_learns_from_pixels_on_a_gpu(memory, tmp_path):
    run = train(tmp_path, FindTheSquare, device="cuda", memory=memory, population=2, ppo=QUICK, **SMALL)

    assert (run.device, score(run, 0), score(run, 1)) == ("cuda:0", 1, 1)


@pytest.mark.heavy
def test_ppo_learns_to_shoot_in_vizdoom(tmp_path, monkeypatch):
    need_module("vizdoom")
    monkeypatch.chdir(tmp_path)  # The game leaves its settings in the current folder.
    config = corral.Config(env="VizdoomBasic-v1", env_kwargs={"frame_skip": 4}, steps=60_000)

    assert corral.train(config).returns[0] > 50  # Random play earns about -150.
