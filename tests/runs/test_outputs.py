"""The report, the video and the exported policy."""

import functools
import html
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces
from needs import need_module, need_program
from toys import HitTheMark, Sampled

import corral

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")
MARKUP = "<img src=x onerror=alert(1)> $x^ & <b>"


def test_the_report_shows_runs_in_a_browser_and_text_stays_text(cli, tmp_path):
    need_program("chromium")

    def shouting():
        from toys import failing_cue

        print(MARKUP, "\x1b[31m")
        return failing_cue(fault="abort", at=200, marker=tmp_path / "failed")

    corral.train(corral.Config(env=shouting, steps=6000, population=2, out=tmp_path / MARKUP))
    corral.train(
        corral.Config(env="Pendulum-v1", algo="sac", steps=100, backend="inline", out=tmp_path / "other")
    )
    with (tmp_path / "other/metrics.jsonl").open("a") as log:
        log.write('{"step": 99, "mem')  # As if the run were writing.
    cli("report", MARKUP, "other", "--out", "both.html")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    flags += [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path / 'profile'}",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    command = ["chromium", *flags, "--dump-dom", (tmp_path / "both.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert (
        page.count(html.escape(MARKUP, quote=False)) >= 4
    )  # The table, the legend, the heading and the log.
    assert not any(text in page for text in ("<img", "<script", "<link", "\x1b"))
    for words in ("SIGABRT", "incident</span>", "value_loss", "Steps per second", "python=", "Pendulum-v1"):
        assert words in page
    cli("report", MARKUP)
    assert "2 seeds</td>" in (tmp_path / MARKUP / "report.html").read_text()


def test_a_run_with_no_metrics_yet_has_a_report(cli, tmp_path):
    corral.train(
        corral.Config(env="CartPole-v1", steps=1, backend="inline", out=tmp_path / "run"),
        lambda run: run.step or cli("report", "run"),
    )
    assert "none yet" in (tmp_path / "run/report.html").read_text()
    assert "must end in .html" in cli("report", "run", "--out", "run/config.toml", status=2).stderr


@pytest.mark.parametrize("name", ["episode.mp4", "episode.gif"])
def test_the_video_shows_the_first_episode(name, cli, tmp_path):
    need_module("imageio", "imageio_ffmpeg", "pygame")
    import imageio.v2 as imageio

    corral.train(
        corral.Config(
            env="Pendulum-v1", steps=1, max_episode_steps=12, backend="inline", out=tmp_path / "run"
        )
    )
    result = json.loads(cli("eval", "run", "--episodes", 2, "--video", name, "--json").stdout)
    frames = imageio.mimread(tmp_path / name)
    assert (len(frames), result["episodes"]) == (12, 2)
    assert (frames[0] != frames[-1]).any()


def test_the_export_needs_no_corral_and_gives_the_trainers_actions(cli, tmp_path):
    need_module("onnxruntime", "onnxscript")
    corral.train(
        corral.Config(env=HitTheMark, steps=8000, population=2, backend="inline", out=tmp_path / "run")
    )
    cli("export", "run", "--out", "policy.onnx", "--member", 1)
    observations = np.linspace(990, 1010, 41)[:, None]
    expected = corral.load(tmp_path / "run", member=1)(observations)
    shutil.rmtree(tmp_path / "run")
    source = f"""
import sys; sys.modules.update(corral=None, torch=None)
import onnxruntime
session = onnxruntime.InferenceSession("policy.onnx")
print(session.run(["action"], {{"observation": {observations.tolist()}}})[0].tolist())
"""
    actions = np.array(json.loads(subprocess.check_output([sys.executable, "-c", source], cwd=tmp_path)))
    np.testing.assert_allclose(actions, expected, atol=1e-5, rtol=0)
    assert 2 <= actions.min() < 3 < 4 < actions.max() <= 5


@pytest.mark.parametrize(
    ("actions", "settings"),
    [
        (
            spaces.MultiDiscrete([3, 4], start=[1, -2]),
            {"memory": "lstm", "num_envs": 2, "ppo": {"fragment_steps": 16}},
        ),
        (spaces.Box(-3, 1, (2, 2)), {"algo": "sac"}),
    ],
)
def test_nested_images_memory_and_every_head_are_exported(actions, settings, tmp_path):
    need_module("onnxruntime", "onnxscript")
    import onnxruntime

    from corral.cli import main

    space = spaces.Dict(
        camera=spaces.Box(0, 255, (24, 24, 3), np.uint8), rest=spaces.Tuple([spaces.Discrete(3)])
    )
    corral.train(
        corral.Config(
            env=functools.partial(Sampled, space, actions),
            steps=1,
            backend="inline",
            out=tmp_path,
            **settings,
        )
    )
    assert main(["export", str(tmp_path), "--out", str(tmp_path / "policy.onnx")]) == 0
    session, policy = onnxruntime.InferenceSession(tmp_path / "policy.onnx"), corral.load(tmp_path)
    memory = {
        one.name: np.zeros((1, one.shape[1]), "f4") for one in session.get_inputs() if one.name == "memory"
    }
    space.seed(0)
    for observation in [space.sample() for _ in range(6)]:
        inputs = {
            "observation.camera": observation["camera"][None],
            "observation.rest.0": np.array(observation["rest"]),
        }
        action, *following = session.run(["action", *(f"next_{name}" for name in memory)], inputs | memory)
        memory = dict(zip(memory, following, strict=True))
        assert action[0] in actions
        np.testing.assert_allclose(action[0], policy(observation), atol=1e-5)
    assert bool(memory) == ("memory" in settings)
