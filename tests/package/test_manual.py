"""The examples, and the code, settings, commands and links in the manual."""

import argparse
import importlib
import math
import re
import shlex
import tomllib
from pathlib import Path

import pytest
from needs import need_module

import corral
from corral.cli import COMMANDS, train
from corral.config.files import read_settings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
TOY = ROOT / "examples/walkers.py"
NEEDS_MORE = re.compile(
    r"my_envs|--gpus|--python|RAY_ADDRESS|Vizdoom|mjlab/|playground/|brax/|connect_four|--log-to"
)
"""Marks an example that needs one's own env, a GPU, a cluster, a tracker or a slow simulator. It is only parsed."""
MODULES = {
    "Panda": "panda_gym",
    "Hopper": "mujoco",
    "optuna": "optuna",
    "stable_baselines3": "stable_baselines3",
}
"""What an example needs, by a word in it."""
SHORT_RUNS = {"crossq": "1600", "fine_tuning": "8192", "optuna_study": "3", "sac_panda": "1100"}
"""The examples that take their length as an argument."""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def having(language):
    """The tutorial's blocks build on each other, so it has a test of its own."""
    pages = [page for page in PAGES if page != TUTORIAL and blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@pytest.mark.parametrize("example", sorted({*ROOT.glob("examples/*.py")} - {TOY}), ids=lambda file: file.stem)
def test_an_example_runs(example, script):
    need_module(*(module for sign, module in MODULES.items() if sign in example.read_text()))
    length = [SHORT_RUNS[example.stem]] if example.stem in SHORT_RUNS else []
    assert "return" in script(example, *length)


def test_the_robot_sized_toy_is_learned(tmp_path):
    returns = []
    sizes = {"num_envs": 128, "steps": 80_000, "log_steps": 4096, "env_kwargs": {"episode_steps": 16}}
    config = corral.Config(env="walkers:Walkers", backend="inline", out=tmp_path / "run", **sizes)
    corral.train(config, lambda run: returns.append(run.returns[0]))
    first, *_, last = filter(math.isfinite, returns)
    assert last > 1.2 * first > 0


@having("python")
def test_the_python_runs(page, script):
    """A page's blocks build on each other, but one with a `__main__` guard is a script of its own."""
    need_module("mujoco", "stable_baselines3", "envpool")
    for block in blocks(page, "python"):
        compile(block, page.name, "exec")
    runnable = [block for block in blocks(page, "python") if not NEEDS_MORE.search(block)]
    whole = [block for block in runnable if "__main__" in block]
    for source in ["\n".join(block for block in runnable if block not in whole), *whole]:
        script("-c", source)


@having("toml")
def test_the_settings_are_valid(page, tmp_path):
    for block in blocks(page, "toml"):
        (tmp_path / "settings.toml").write_text(block)
        assert corral.Config.from_mapping({"env": "CartPole-v1", **read_settings(tmp_path / "settings.toml")})


@having("sh")
def test_the_commands_run(page, cli):
    """Training is cut to one update. A block that starts from an earlier run is only parsed."""
    need_module("mujoco")
    for block in blocks(page, "sh"):
        lines = re.findall(r"^(?:\w+=\w+ |exec )?corral (.*?)&?$", block.replace("\\\n", ""), re.MULTILINE)
        runs = lines and lines[0].startswith("train") and not NEEDS_MORE.search(block)
        for line in lines:
            name, *words = shlex.split(re.sub(r"\$\w+", "0", line).partition(" -- ")[0], comments=True)
            parser = argparse.ArgumentParser(allow_abbrev=False)
            importlib.import_module(f"corral.cli.{COMMANDS[name][0]}").add_arguments(parser)
            arguments = parser.parse_args(words)
            if runs:
                cli(name, *words, *["--steps", 1, "--workers", 1] * (name == "train"))
            elif name in ("train", "spread"):
                assert corral.Config.from_mapping(train.settings_of(arguments)).env


def test_the_tutorial_ends_with_a_policy_that_moors_the_boat(cli, script, tmp_path):
    env, *scripts = blocks(TUTORIAL, "python")
    (tmp_path / "boat.py").write_text(env)
    printed = ""
    for line in "".join(blocks(TUTORIAL, "sh")).splitlines():
        _, *words = shlex.split(line)
        shorter = ["--steps", 1] if "--population" in words else []
        printed += cli(*words, *shorter).stdout
    assert "Checked its contract" in printed
    assert "is_success: 1\n" in printed
    assert (tmp_path / "runs/seeds/report.html").exists()

    check = "astern, ahead = policy(at_rest)\nassert astern < 0 < ahead"
    source = "\n".join([*scripts, check])
    assert "Moored: True" in script("-c", source)


def test_the_reference_has_every_public_name():
    listed = re.findall(
        r"^\.\. auto\w+:: corral\.(\w+)(?![.\w])", (ROOT / "docs/api.md").read_text(), re.MULTILINE
    )
    assert sorted(listed) == sorted(corral.__all__)


def test_every_extra_is_explained():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert [extra for extra in extras if f"`{extra}`" not in (ROOT / "docs/install.md").read_text()] == [
        "dev"
    ]


def test_the_pages_that_the_code_names_exist():
    files = [file for folder in ("src", "benchmarks", "examples") for file in ROOT.glob(f"{folder}/**/*.py")]
    named = {page for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda one: one.stem)
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in titles]
