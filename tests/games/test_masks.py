"""With `action_mask`, no algorithm chooses an illegal action, wherever the mask comes from. The envs raise on one."""

import functools
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from insides import bare_trainer
from mask_envs import MIXED, Forgiving, Menu, Menus
from mask_learners import Greedy, unlikeliness
from short_runs import updates

import corral
from corral.config.simulators import SimulatorConfig
from corral.diagnosis.exercise import exercise
from corral.runs.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore:This env has no time limit", "ignore:.*Casting input x")

SEVERAL = spaces.MultiDiscrete([4, 2, 3], start=[0, 5, -1])
SMALL = {"fragment_steps": 8, "hidden": (8,), "epochs": 1}
GRADIENT = {"algo": "own_algorithm:PenalisedGradient", "algo_settings": {"fragment_steps": 8, "epochs": 1}}
ALGORITHMS = {
    "ppo": {"ppo": SMALL},
    "torch": {"ppo": SMALL, "engine": "torch"},
    "memory": {"ppo": SMALL | {"sequence_steps": 4}, "memory": "gru", "memory_size": 4},
    "appo": {"algo": "appo", "appo": SMALL},
    "a3c": {"algo": "a3c", "a3c": {"hidden": (8,)}},
    "fragments": GRADIENT,
    "replay": {"algo": Greedy, "algo_settings": {"fragment_steps": 8, "warm_up_steps": 64}},
}


OLD_ENV = """
import gym

class OneWay(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(3)

    def reset(self):
        self.place = 0
        return 0

    def step(self, action):
        assert action == self.place
        self.place += 1
        return self.place % 3, 1.0, self.place == 3, {}

    def action_masks(self):
        return [way == self.place for way in range(3)]
"""


def config_for(env, **chosen):
    usual = {
        "action_mask": True,
        "backend": "inline",
        "threads": 1,
        "num_envs": 4,
        "max_restarts": 0,
    }
    return corral.Config(env=env, **usual | chosen)


def last_metrics(env, fragments=4, **chosen):
    metrics = updates(config_for(env, **chosen), fragments)[-1].metrics
    # The scores have no value until an episode has ended.
    assert all(np.isfinite(values).all() for name, values in metrics.items() if not is_a_score(name))
    return metrics


def is_a_score(name):
    return name.startswith(("return", "length", "info/"))


def test_no_illegal_action_in_a_million_steps():
    menus = Menus(4096, actions=SEVERAL)
    own = {
        "fragment_steps": 31,
        "hidden": (),
        "epochs": 1,
        "minibatches": 1,
        "learning_rate_schedule": "linear",
    }
    last_metrics(lambda: menus, fragments=8, num_envs=4096, ppo=own)
    assert menus.checked_steps > 1_000_000


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_keeps_to_the_mask(algorithm):
    metrics = last_metrics(Menu, population=2, **ALGORITHMS[algorithm])
    if algorithm == "replay":
        assert (metrics["legal"] == 1).all() and (metrics["allowed"] < 0.6).all()
    elif algorithm != "fragments":  # A mask leaves two of the five options, on average.
        assert (metrics["entropy"] < np.log(2.4)).all() and (metrics["entropy"] > 0.3).all()


@pytest.mark.parametrize("actions", [None, SEVERAL])
def test_a_users_loss_sees_the_distribution_that_acted(actions):
    """Each takes one gradient step, so the weights are still those that acted."""
    env = functools.partial(Menu, actions=actions)
    assert last_metrics(env, ppo=SMALL, extra_loss=unlikeliness, population=2)["extra_loss"].max() < 1e-5
    if actions is None:
        assert last_metrics(env, population=2, **GRADIENT)["ratio_distance"].max() < 1e-5


def test_without_masks_a_batch_allows_everything():
    assert last_metrics("CartPole-v1", action_mask=None, **ALGORITHMS["replay"])["allowed"] == 1


def test_warm_up_is_uniform_over_the_legal_actions():
    own = {"fragment_steps": 40, "warm_up_steps": 10**6}
    with bare_trainer(config_for(Menus, num_envs=500, algo=Greedy, algo_settings=own)) as trainer:
        fragment = trainer.collect()
    masks, taken = (
        fragment.observations[0][:, :, :-1][fragment.valid],
        fragment.actions[0][fragment.valid] - 2,
    )
    has_three = masks.sum(axis=1) == 3
    ranks = masks.cumsum(axis=1)[np.arange(len(taken)), taken][has_three]
    np.testing.assert_allclose(np.bincount(ranks)[1:] / len(ranks), 1 / 3, atol=0.03)


def by_choice(mask):
    return tuple(np.split(mask.astype(np.int8), [4, 6]))


def by_key(mask):
    gear, *tools = np.split(mask, [3, 5])
    return {"aim": None, "gear": (gear, None), "tools": tuple(tools)}


FORMS = {
    "observation": {"source": "observation"},
    "method": {"source": "method"},
    "list": {"form": np.ndarray.tolist},
    "floats": {"form": np.float32, "actions": SEVERAL},
    "by choice": {"form": by_choice, "actions": SEVERAL},
    "table": {"form": lambda mask: mask.reshape(2, 3), "actions": spaces.MultiDiscrete([3, 3])},
    "mixed": {"actions": MIXED},
    "by key": {"form": by_key, "actions": MIXED},
}


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
@pytest.mark.parametrize("form", FORMS)
def test_a_mask_may_come_in_any_usual_form(form, mode):
    def make():
        single = functools.partial(Menu, **FORMS[form])
        return gymnasium.vector.SyncVectorEnv([single] * 4, autoreset_mode=mode) if mode else single()

    assert last_metrics(make, fragments=2, ppo=SMALL)["entropy"] > 0


@pytest.mark.parametrize("device", [None, "cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("mode", "source"),
    [("NextStep", "method"), ("SameStep", "info"), ("SameStep", "observation"), ("Disabled", "info")],
)
def test_batched_simulators_keep_each_mask_with_its_observation(mode, source, device):
    env = functools.partial(Menus, mode=mode, source=source, device=device)
    metrics = last_metrics(env, **ALGORITHMS["replay"])
    assert metrics["legal"] == 1 and metrics["other_next_mask"] == 0
    assert last_metrics(functools.partial(env, actions=MIXED), algo="appo", appo=SMALL)["entropy"] > 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_envs_of_an_asynchronous_vector_env_are_asked_for_their_masks():
    def make():
        return gymnasium.vector.AsyncVectorEnv([functools.partial(Menu, "method")] * 2)

    assert last_metrics(make, num_envs=2, ppo=SMALL)["entropy"] > 0


def test_a_last_step_needs_no_mask():
    def make():
        single = functools.partial(Menu, form=lambda mask: mask if mask.any() else None)
        return gymnasium.vector.SyncVectorEnv([single])

    assert last_metrics(make, num_envs=1, ppo=SMALL)["entropy"] > 0


class MenusWithEmptyFinalInfos(Menus):
    """As before Gymnasium 1.0, each row has a final info of its own."""

    def step(self, actions):
        *outcomes, info = super().step(actions)
        return *outcomes, info | {"final_info": np.full(self.num_envs, {})}


def test_an_empty_final_info_is_one_without_a_mask():
    env = functools.partial(MenusWithEmptyFinalInfos, mode="SameStep", source="method")
    assert last_metrics(env, ppo=SMALL)["entropy"] > 0


@pytest.mark.parametrize("make", [Menu, functools.partial(Menus, 4)], ids=["single", "batched"])
def test_an_attribute_that_is_named_like_the_method_is_left_alone(make):
    def with_attribute():
        env = make()
        env.action_masks = np.ones((4, 5), bool)
        return env

    assert last_metrics(with_attribute, ppo=SMALL)["entropy"] > 0
    (said,) = mentions(with_attribute, action_mask=None)
    assert "info[" in said


@pytest.mark.filterwarnings("ignore:The simulator has 9 envs")
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_the_idle_rows_of_a_larger_simulator_act_legally_too(mode):
    menus = Menus(9, mode, actions=MIXED)
    last_metrics(lambda: menus, ppo=SMALL)
    assert menus.checked_steps == 9 * 32


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"form": np.zeros_like}, r"In info\['action_mask'\], env 0 \(Menu\) .* no legal action.* invert it"),
        (
            {"form": lambda mask: mask[1:], "source": "method"},
            r"action_masks\(\), env 0 .* shape \(4,\), not \(5,\)",
        ),
        ({"form": lambda mask: np.where(mask, 0, -np.inf)}, r"env 0 \(Menu\) .* holds -inf"),
        ({"form": lambda mask: ["yes"] * 5}, "no array of booleans"),
        ({"form": lambda mask: {"tools": None}, "actions": MIXED}, r"nothing for action\['gear'\]\[0\]"),
        ({"form": lambda mask: mask & (np.arange(9) < 6), "actions": SEVERAL}, "leaves no legal action"),
        ({"source": "nowhere"}, r"env 0 \(Menu\) gave no mask at a reset"),
        ({"actions": spaces.Box(0, 1)}, "action_mask is for discrete actions"),
    ],
)
def test_a_bad_mask_names_the_env_and_is_not_retried(options, problem):
    with pytest.raises(corral.ConfigError, match=problem):
        last_metrics(functools.partial(Menu, **options), max_restarts=10)


@pytest.mark.parametrize("device", [None, "cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_batched_simulators_bad_mask_names_its_row(device):
    with pytest.raises(corral.ConfigError, match=r"env 2 \(Menus\) .* leaves no legal action"):
        last_metrics(functools.partial(Menus, stuck_row=2, device=device), ppo=SMALL)


def mentions(env, **chosen):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            last_metrics(env, ppo=SMALL, **chosen)
        except corral.CorralError as error:
            assert "an illegal action" in str(error)
    return [str(one.message) for one in caught if "--no-action-mask" in str(one.message)]


@pytest.mark.parametrize("env", [Menu, Menus])
def test_an_unused_mask_is_mentioned_once_though_no_fragment_is_ever_finished(env):
    (said,) = mentions(env, action_mask=None, max_restarts=2)
    assert "info[" in said


@pytest.mark.filterwarnings("ignore::corral.CorralWarning")
@pytest.mark.parametrize("env", [Menu, Menus, functools.partial(Menus, device="cpu")])
def test_a_run_that_fails_without_its_mask_is_advised_to_start_anew(env, tmp_path):
    with pytest.raises(corral.SimulatorError) as failure:
        corral.train(corral.Config(env=env, backend="inline", max_restarts=1, ppo=SMALL, out=tmp_path))
    assert "start a new run with --action-mask" in "".join(failure.value.__notes__)


def test_a_worker_that_learns_names_an_unused_mask_in_its_failure():
    with pytest.raises(corral.SimulatorError, match=r"(?s)an illegal action.*Start it with --action-mask"):
        last_metrics(functools.partial(Menus, device="cpu"), action_mask=None, max_restarts=0)


@pytest.mark.filterwarnings("ignore::corral.CorralWarning")
@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize("fatal_steps", [[1], [2, 2, 2], [1, 2, 1]])
def test_a_crash_beside_an_unused_mask_is_survived(fatal_steps, is_batched):
    left = list(fatal_steps)

    def make():
        single = functools.partial(Forgiving, left)
        return gymnasium.vector.SyncVectorEnv([single]) if is_batched else single()

    last_metrics(make, action_mask=None, num_envs=1, max_restarts=3, ppo=SMALL)
    assert not left


def test_only_a_run_that_was_told_nothing_mentions_a_mask():
    assert len(mentions("Taxi-v4", action_mask=None)) == 1
    assert not mentions("Taxi-v4", action_mask=False) and not mentions("CartPole-v1", action_mask=None)


def test_the_doctor_plays_legal_actions_if_told_to_and_else_mentions_the_mask():
    config = SimulatorConfig(env="mask_envs:Menu")
    outcome = exercise(config, render=False)
    assert "an illegal action" in outcome["failure"] and "--action-mask" in outcome["faults"][0]
    outcome = exercise(config, render=False, action_mask=True)
    assert outcome["steps"] > 100 and not outcome["faults"]


def test_the_doctor_shows_no_stack_for_a_mistake_that_it_can_name():
    outcome = exercise(SimulatorConfig(env="CartPole-v1"), render=False, action_mask=True)
    assert "gave no mask" in outcome["failure"] and not outcome["output"]


def test_masks_come_from_an_old_gym_env_in_another_python(old_python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "one_way.py").write_text(OLD_ENV)
    metrics = last_metrics("one_way:OneWay", backend="process", python=old_python, workers=1, ppo=SMALL)
    assert metrics["entropy"] == 0


@pytest.mark.filterwarnings("ignore:(?s).*a crash")
def test_a_population_learns_through_a_crash_and_pbt(tmp_path):
    config = config_for(
        "mask_envs:Menu",
        env_kwargs={"marker": str(tmp_path / "failed")},
        max_restarts=1,
        population=2,
        pbt=True,
        epoch_steps=512,
        steps=2048,
        ppo={"fragment_steps": 32, "hidden": (), "learning_rate": 0.03},
        out=tmp_path / "run",
    )
    corral.train(config)
    assert (tmp_path / "failed").exists()
    assert corral.evaluate(tmp_path / "run", 20).mean_return > 4.5  # Guessing earns 2.8, and the best 5.


@pytest.mark.filterwarnings("error::corral.CorralWarning", "ignore:This env has no time limit")
@pytest.mark.parametrize(("algorithm", "actions"), [("appo", MIXED), ("replay", None)])
def test_a_resumed_run_equals_an_unbroken_one(algorithm, actions, tmp_path):
    env = functools.partial(Menu, actions=actions)
    chosen = {**ALGORITHMS[algorithm], "steps": 256, "log_steps": 32}
    corral.train(config_for(env, out=tmp_path / "whole", **chosen))
    with corral.Training(config_for(env, out=tmp_path / "broken", **chosen)) as training:
        next(run for run in training if run.step >= 128)
    corral.resume(tmp_path / "broken", env=env)
    whole, broken = (RunFolder.open(tmp_path / name).snapshots.open() for name in ("whole", "broken"))
    assert broken.step == 256
    np.testing.assert_array_equal(*(one.groups["learner"]["parameters"] for one in (whole, broken)))


@pytest.mark.filterwarnings("ignore::corral.CorralWarning")
def test_a_run_whose_first_mask_is_refused_is_not_told_to_resume(tmp_path):
    env = functools.partial(Menu, form=np.zeros_like)
    with pytest.raises(corral.ConfigError, match="Nothing was learned") as refusal:
        corral.train(corral.Config(env=env, action_mask=True, backend="inline", out=tmp_path))
    assert "corral resume" not in "".join(refusal.value.__notes__)


def test_a_mask_in_the_place_of_deterministic_is_refused(tmp_path):
    settings = {"action_mask": True, "backend": "inline", "steps": 1, "num_envs": 1, "ppo": SMALL}
    corral.train(corral.Config(env="Taxi-v4", out=tmp_path, **settings))
    with pytest.raises(corral.ConfigError, match="Give a mask by name"):
        corral.load(tmp_path)(0, np.ones(6, bool))
