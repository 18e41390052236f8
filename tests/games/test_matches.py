"""Judging: a run against a random player, a function, another run or a snapshot, and the report on a league."""

import json

import numpy as np
import pytest
from game_envs import Cues, Flawed, Nim, perfect_nim
from insides import trainer_in
from needs import need_module

import corral
from corral.cli import main
from corral.training.evaluation.matches import wilson_interval

USUAL = {"backend": "inline", "threads": 1, "self_play": True}


@pytest.fixture(scope="module")
def nim(tmp_path_factory):
    """A run that has learned Nim by playing itself."""
    ppo = {"fragment_steps": 16, "learning_rate": 0.005}
    out = tmp_path_factory.mktemp("nim")
    return corral.train(corral.Config(env=Nim, steps=8000, ppo=ppo, out=out, **USUAL)).folder


@pytest.mark.parametrize(("sticks", "winner"), [(9, "player_0"), (8, "player_1")])
def test_self_play_wins_against_perfect_play_wherever_that_can_be_done(nim, sticks, winner):
    match = corral.play(nim, perfect_nim, 6, deterministic=True, env_kwargs={"sticks": sticks})
    assert match.by_side == {side: (3, 0, 0) if side == winner else (0, 0, 3) for side in Nim.possible_agents}
    assert (match.wins, match.draws, match.losses, match.score) == (3, 0, 3, 0.5)


def test_a_random_player_chooses_evenly_among_the_legal_moves(nim):
    """Of two sticks, the first player wins by taking both."""
    match = corral.play(nim, "random", 400, deterministic=True, env_kwargs={"sticks": 2})
    assert match.by_side["player_0"] == (200, 0, 0)
    assert match.by_side["player_1"][0] == pytest.approx(100, abs=22)
    assert match.interval[0] < 0.75 < match.interval[1]


def test_the_command_plays_a_run_against_its_first_snapshot_and_itself(nim, capsys):
    main(["eval", str(nim), "--against", str(nim / "snapshots/step-0"), "--json"])
    assert json.loads(capsys.readouterr().out)["interval"][0] > 0.6
    main(["eval", str(nim), "--against", str(nim), "--deterministic", "--episodes", "20"])
    assert "10 won, 0 drawn, 10 lost" in capsys.readouterr().out


def test_a_game_without_a_winner_is_a_draw(nim):
    match = corral.play(nim, "game_envs:perfect_nim", 4, env_kwargs={"sticks": 9}, eval_max_episode_steps=2)
    assert (match.wins, match.draws, match.losses) == (0, 4, 0)


@pytest.mark.filterwarnings("ignore:.*not finite")
def test_a_game_that_pays_a_nan_earns_no_points(tmp_path):
    sizes = {"steps": 1, "num_envs": 2, "ppo": {"fragment_steps": 8}}
    corral.train(corral.Config(env=Flawed, env_kwargs={"flaw": None}, out=tmp_path, **sizes, **USUAL))
    match = corral.play(tmp_path, tmp_path, 80, deterministic=True, env_kwargs={"flaw": "nan"})
    assert 0 < match.unfinished == 80 - match.wins - match.draws - match.losses
    assert match.wins == match.losses
    assert match.score == (match.wins + match.draws / 2) / 80
    assert match.interval[1] > match.score + match.unfinished / 80


def test_groups_are_the_sides_and_an_opponent_may_have_other_networks(tmp_path):
    sizes = {"steps": 1, "num_envs": 2, "ppo": {"fragment_steps": 8}}
    plain = corral.train(corral.Config(env=Cues, out=tmp_path / "a", **sizes, **USUAL))
    sizes["ppo"] |= {"hidden": (4,)}
    central = corral.train(corral.Config(env=Cues, central_critic=True, out=tmp_path / "b", **sizes, **USUAL))
    one, other = (
        corral.play(first.folder, second.folder, 8, deterministic=True)
        for first, second in ((plain, central), (central, plain))
    )
    assert one.by_side["seer"] == other.by_side["walker"][::-1]
    assert sum(one.by_side["seer"]) == 4
    with pytest.raises(corral.ConfigError, match=r"chose \[1.5\], which is no legal action"):
        corral.play(plain.folder, lambda agent, observation, mask: 0 if agent == "seer" else [1.5], 2)


def test_a_video_shows_the_first_game(nim, tmp_path):
    need_module("imageio", "imageio_ffmpeg")
    import imageio.v2 as imageio

    file = tmp_path / "game.gif"
    corral.play(nim, perfect_nim, 2, deterministic=True, env_kwargs={"sticks": 5}, video=file)
    assert [np.max(frame[..., 0]) // 25 for frame in imageio.mimread(file)] == [5, 4, 3]


@pytest.mark.parametrize(
    ("against", "message"),
    [
        ("rand", "Give random, the folder of a run or of a snapshot, or module:function"),
        ("game_envs:perfect_nin", "Did you mean perfect_nim"),
        (lambda observation: 0, r"must take \(agent, observation, mask\)"),
        (lambda agent, observation, mask: 2, r"chose 2, which is no legal action for player_\d"),
        (lambda agent, observation, mask: 0.5, "chose 0.5, which is no legal action"),
        (lambda agent, observation, mask: None, "chose None"),
    ],
)
def test_a_wrong_opponent_is_refused(nim, against, message):
    with pytest.raises(corral.ConfigError, match=message):
        corral.play(nim, against, 2, env_kwargs={"sticks": 2})


def test_a_snapshot_or_a_policy_in_the_wrong_place_is_told_where_it_goes(nim):
    newest = max(nim.glob("snapshots/step-*"), key=lambda folder: int(folder.name.removeprefix("step-")))
    with pytest.raises(corral.ConfigError, match=f"That run has: .*{newest.name}"):
        corral.play(nim, nim / "snapshots/step-1")
    with pytest.raises(corral.ConfigError, match=f"set snapshot to {newest.name}"):
        corral.play(newest, "random")
    with pytest.raises(corral.ConfigError, match="Give the folder of its run"):
        corral.play(nim, corral.load(nim, snapshot=newest.name))


def test_the_interval_is_wilsons():
    assert wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert wilson_interval(1, 10) == pytest.approx((0.7225, 1), abs=1e-4)


def test_the_report_shows_ratings_and_who_beats_whom(nim, tmp_path):
    main(["report", str(nim), "--out", str(tmp_path / "report.html")])
    page = (tmp_path / "report.html").read_text()
    assert "Rating, against time" in page and "with self-play" in page
    assert "Who beats whom" in page and "<td>Member 0 at step 2,560</td>" in page


def test_pettingzoos_tic_tac_toe_is_won_by_who_completes_a_line(tmp_path):
    """With equal logits, both players take the first free square, and X completes a diagonal."""
    need_module("pettingzoo")
    sizes = {"steps": 1, "num_envs": 1, "ppo": {"fragment_steps": 8}, "out": tmp_path}
    with corral.Training(
        corral.Config(env="pettingzoo.classic.tictactoe_v3:env", **sizes, **USUAL)
    ) as training:
        trainer_in(training).learner.change_members({0: {"parameters": 0}})
        training.set(learning_rate=0)
        list(training)
    match = corral.play(tmp_path, lambda agent, observation, mask: mask.argmax(), 2, deterministic=True)
    assert match.by_side == {"player_1": (1, 0, 0), "player_2": (0, 0, 1)}
