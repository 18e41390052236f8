"""Planning, with no simulator: the user's values, the order of the defaults, and where a run learns."""

import dataclasses
import json
import random

import numpy as np
import pytest
from gymnasium import spaces

import corral
from corral.data.spaces import describe
from corral.learning.learner import StepSize
from corral.planning.plan import Given, plan
from corral.planning.site import Machine, quicker_site
from corral.pool.task import Task

VECTOR, FORCE, JOINTS = spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (1,)), spaces.Box(-1, 1, (8,))
CAMERA, BOARD = spaces.Box(0, 255, (32, 32, 3), np.uint8), spaces.Box(0, 1, (6, 6, 2), bool)
SHIPPED = {
    "origin": "rsl_rl",
    "ppo": {"epochs": 7, "minibatches": 4, "fragment_steps": 24, "learning_rate_schedule": "adaptive"},
    "actor_groups": ["sensors"],
    "critic_groups": ["terrain"],
    "memory": "lstm",
    "memory_size": 16,
}


def task_of(observation=VECTOR, action=FORCE, **facts):
    usual = {"batched": False, "time_limit": None, "provenance": {}}
    return Task.of(
        usual | {"observation_space": describe(observation), "action_space": describe(action)} | facts
    )


def batched(observation=VECTOR, action=FORCE, **facts):
    usual = {"batched": True, "rows": 1, "autoreset": "SameStep", "task_defaults": {}}
    return task_of(observation, action, has_ages=False, differs_by_position=False, **usual | facts)


def game(*observations):
    action = describe(spaces.Discrete(2))
    groups = [
        {"name": f"g{n}", "agents": [f"a{n}"], "observation_space": describe(one), "action_space": action}
        for n, one in enumerate(observations)
    ]
    return task_of(game=groups)


ROBOT = batched(
    spaces.Dict(sensors=VECTOR, terrain=VECTOR, debug=VECTOR),
    spaces.Box(-np.inf, np.inf, (8,)),
    device="cpu",
    task_defaults=SHIPPED,
)


def machine_for(config, workers=1, gpu="cpu", has_core=True):
    each = config.population * config.envs_per_member // workers
    return Machine(
        rows=[slice(n * each, (n + 1) * each) for n in range(workers)],
        cores=2,
        has_core=has_core,
        may_have_gpu=gpu != "cpu",
        preferred_device=lambda _: gpu,
        can_send=lambda _: True,
    )


def planned(task, machine=None, **settings):
    config = corral.Config(env="Unbuilt-v0", **settings)
    return plan(Given(config), task, machine_for(config, **machine or {}))


TASKS = [
    task_of(),
    task_of(CAMERA),
    task_of(action=JOINTS),
    batched(device="cuda:0"),
    ROBOT,
    game(VECTOR, CAMERA),
]
RUN_VALUES = {
    "memory": ["none", "gru"],
    "memory_size": [128, 4],
    "encoder": ["flat", "cnn"],
    "action_bound": [1.5],
    "num_envs": [1, 16, 128],
    "engine": ["fused", "torch"],
    "device": ["cpu", "cuda:0"],
    "loop": ["main", "worker"],
    "read_as": [{"terrain": "vector"}],
    "task_defaults": [True, False],
}
ON_POLICY = {
    "gamma": [0.99, 0.9],
    "fragment_steps": [128, 5, 48],
    "learning_rate": [3e-4, 7e-4],
    "hidden": [(64, 64)],
}
PPO = ON_POLICY | {"epochs": [10, 1], "minibatch": [64, 8], "learning_rate_schedule": ["linear", "adaptive"]}
REPLAY = {
    "gamma": [0.99, 0.9],
    "batch": [256, 8],
    "return_steps": [1, 2],
    "normalise_observations": [False, True],
}
SECTION_VALUES = {"ppo": PPO, "appo": PPO, "a3c": ON_POLICY, "sac": REPLAY, "td3": REPLAY}
FEATURES = [
    {},
    {},
    {"pbt": True, "population": 2},
    {"preset": "fast"},
    {"hindsight": True},
    {"self_play": True},
]


def test_whatever_the_user_gave_is_in_effect_or_was_refused():
    draw, accepted = random.Random(0), 0

    def some_of(options, chance):
        return {name: draw.choice(values) for name, values in options.items() if draw.random() < chance}

    for _ in range(1500):
        algo = draw.choice([*SECTION_VALUES])
        section = algo if draw.random() < 0.9 else draw.choice([*SECTION_VALUES])
        general, own = some_of(RUN_VALUES, 0.15), some_of(SECTION_VALUES[section], 0.4)
        first = some_of({name: [value] for name, value in general.items()}, 0.5)
        try:
            config = corral.Config(
                env="Unbuilt-v0", algo=algo, **first, **{section: own}, **draw.choice(FEATURES)
            )
            config = dataclasses.replace(
                config, **{name: general[name] for name in general.keys() - first.keys()}
            )
            result = plan(Given(config), draw.choice(TASKS), machine_for(config, gpu="cuda:0"))
        except corral.ConfigError:
            continue
        accepted += 1
        assert section == algo or not own
        for name, value in own.items():
            assert (getattr(result.config.algorithm, name), result.causes[f"{algo}.{name}"]) == (
                value,
                "given",
            )
        assert general.pop("read_as", {}).items() <= result.config.read_as.items()
        for name, value in general.items():
            assert (getattr(result.config, name), result.causes[name]) == (value, "given")
        for name in general.keys() & {"engine", "device", "loop"} if algo != "a3c" else ():
            assert getattr(result.site, name) == general[name]
        if "minibatch" in own:
            assert result.config.algorithm.minibatches is None
        if "learning_rate" in own and "learning_rate_schedule" not in own:
            assert result.config.algorithm.learning_rate_schedule != "adaptive"
    assert accepted > 300


def test_a_copy_knows_what_was_given_to_it_and_to_its_original():
    original = corral.Config(env="Unbuilt-v0", ppo={"epochs": 10})
    copy = dataclasses.replace(
        original, memory_size=128, ppo=dataclasses.replace(original.ppo, fragment_steps=128)
    )
    config = plan(Given(copy), ROBOT, machine_for(copy)).config
    assert (config.memory_size, config.ppo.epochs, config.ppo.fragment_steps) == (128, 10, 128)
    assert (config.memory, config.ppo.minibatches) == (
        "lstm",
        4,
    )  # The copy passed these on, but nobody chose them.
    assert corral.Config(**dataclasses.asdict(copy)).given == corral.Config(**vars(copy)).given == copy.given


def test_a_config_comes_back_from_json_with_sorted_keys():
    config = corral.Config(env="Unbuilt-v0", ppo={"epochs": 10})
    copy = corral.Config(**json.loads(json.dumps(dataclasses.asdict(config), sort_keys=True)))
    assert copy == config and copy.ppo.chosen() == {"epochs": 10}


def test_another_algorithms_setting_is_refused_even_at_its_usual_value():
    with pytest.raises(corral.ConfigError, match="There are ppo settings, but algo is td3"):
        corral.Config(env="Unbuilt-v0", algo="td3", ppo={"normalise_rewards": True})


def test_each_value_has_the_cause_of_the_strongest_layer():
    causes = planned(task_of(CAMERA), algo="sac", preset="fast", hindsight=True, sac={"tau": 0.005}).causes
    assert {
        name: causes[f"sac.{name}"] for name in ("tau", "return_steps", "batch", "hidden", "activation")
    } == {
        "tau": "given",
        "return_steps": "for hindsight",
        "batch": "for pictures",
        "hidden": "for the preset fast",
        "activation": "the usual default",
    }


def test_another_runs_full_settings_do_not_show_the_actor_what_the_task_hides():
    other = planned(task_of()).config
    readings = plan(Given(other), ROBOT, machine_for(other)).config.read_as
    assert readings == {"terrain": "privileged", "debug": "ignored"}


def test_a_preset_under_another_runs_full_settings_is_refused():
    full = dataclasses.replace(planned(task_of(), algo="sac").config, preset="fast")
    with pytest.raises(corral.ConfigError, match="The preset fast would decide only"):
        plan(Given(full), task_of(), machine_for(full))
    own = planned(task_of(), algo="sac", preset="fast").config
    assert plan(Given(own), task_of(), machine_for(own)).config == own


def test_a_resumed_run_takes_no_defaults():
    stored = planned(task_of()).config
    assert stored.ppo.initial_deviation is None
    assert plan(Given(stored, is_resumed=True), task_of(action=JOINTS), machine_for(stored)).config == stored


@pytest.mark.parametrize("order", [(0, 1), (1, 0), (0, 2), (2, 1), (0, 1, 2), (1, 2, 0)])
def test_each_group_gets_its_own_encoder_in_any_order(order):
    task = game(*[(VECTOR, CAMERA, BOARD)[n] for n in order])
    new = planned(task)
    resumed = plan(Given(new.config, is_resumed=True), task, machine_for(new.config))
    for result in (new, resumed):
        assert [group.encoder for group in result.groups] == [("flat", "cnn", "grid")[n] for n in order]
        assert result.site.engine == "torch"


@pytest.mark.parametrize(
    ("task", "settings", "machine", "site"),
    [
        (task_of(), {}, {"gpu": "cuda:0"}, ("fused", "cpu", "main")),
        (task_of(), {}, {"has_core": False}, ("torch", "cpu", "main")),
        (task_of(CAMERA), {}, {"gpu": "cuda:1"}, ("torch", "cuda:1", "main")),
        (batched(), {}, {}, ("fused", "cpu", "main")),
        (batched(device="cpu"), {}, {}, ("fused", "cpu", "worker")),
        (batched(device="cpu"), {}, {"workers": 2}, ("fused", "cpu", "main")),
        (batched(device="cpu"), {"loop": "worker"}, {"workers": 2}, ("torch", "cpu", "worker")),
        (batched(device="cuda:0"), {}, {}, ("torch", "cuda:0", "worker")),
        (batched(device="cuda:0"), {"engine": "fused"}, {"gpu": "cuda:0"}, ("fused", "cpu", "main")),
        (batched(device="cuda:0"), {"loop": "main"}, {"gpu": "cuda:0"}, ("torch", "cuda:0", "main")),
    ],
)
def test_the_site(task, settings, machine, site):
    found = planned(task, machine, **settings).site
    assert (found.engine, found.device, found.loop) == site


def test_auto_takes_a_gpu_for_heavy_steps_and_a_resumed_run_keeps_its_choice():
    result = planned(task_of())
    machine = machine_for(result.config, gpu="cuda:0")
    light, heavy = StepSize(64, 10**4), StepSize(4096, 10**6)
    cases = [(light, None), (heavy, None), (light, True), (heavy, False)]
    devices = [quicker_site(result.site, result.config, machine, *case).device for case in cases]
    assert devices == ["cpu", "cuda:0", "cuda:0", "cpu"]


@pytest.mark.parametrize(
    ("step", "device"),
    [
        (StepSize(256, 200_000), "cuda:0"),
        (StepSize(4 * 256, 200_000), "cuda:0"),
        (StepSize(4096, 12_500), "cpu"),
    ],
)
def test_auto_counts_only_the_cores_that_a_batch_can_keep_busy(step, device):
    """A GPU is measured to be quicker than 16 cores for the first two. The last is as much work as the first."""
    result = planned(task_of())
    machine = dataclasses.replace(machine_for(result.config, gpu="cuda:0"), cores=16)
    assert quicker_site(result.site, result.config, machine, step, None).device == device


def test_self_play_with_searched_reward_weights_gets_advice_that_can_be_followed():
    settings = {"env": "Unbuilt-v0", "self_play": True, "population": 2}
    with pytest.raises(corral.ConfigError, match="Leave shaping out of search"):
        corral.Config(**settings, search={"shaping.speed": {"low": 0, "high": 1}})


def test_a_reading_goes_to_the_groups_that_it_fits():
    task = game(VECTOR, spaces.Dict(depth=spaces.Box(-np.inf, np.inf, (20, 20))))
    assert [one.encoder for one in planned(task, read_as={"depth": "picture"}).groups] == ["flat", "cnn"]
    with pytest.raises(corral.ConfigError, match="read_as names 'dept'"):
        planned(task, read_as={"dept": "picture"})


def test_no_default_takes_over_a_learning_rate_that_the_user_has_scheduled():
    assert planned(ROBOT).config.ppo.learning_rate_schedule == "adaptive"
    scheduled = planned(ROBOT, schedule=[{"step": 100, "learning_rate": 1e-4}])
    assert scheduled.config.ppo.learning_rate_schedule != "adaptive"


@pytest.mark.parametrize(
    ("size", "layer_off", "task"),
    [
        ({"memory_size": 4}, {"memory": "none"}, ROBOT),
        ({"channels": (4,)}, {"encoder": "flat"}, task_of(CAMERA)),
    ],
)
def test_a_size_is_refused_without_its_layer_unless_that_is_turned_off_by_name(size, layer_off, task):
    (name,) = size
    with pytest.raises(corral.ConfigError, match=f"leave {name} out"):
        planned(task_of(), **size)
    assert not planned(task, **size).warnings
    (said,) = planned(task, **size, **layer_off).warnings
    assert said.startswith(f"{name} has no effect")


def test_the_usual_sizes_of_an_old_stored_config_start_a_run_without_a_warning():
    assert not planned(
        task_of(), memory="none", memory_size=128, encoder="flat", channels=(32, 64, 64)
    ).warnings


def test_a_resumed_run_is_not_warned_of_settings_that_it_cannot_change():
    new = planned(task_of(action=spaces.Discrete(2)), algo="dqn", dqn={"lowest_return": -100.0})
    resumed = plan(Given(new.config, is_resumed=True), new.task, machine_for(new.config))
    assert (len(new.warnings), len(resumed.warnings)) == (1, 0)


def test_the_repr_of_a_config_hides_secrets():
    config = corral.Config(
        env="Unbuilt-v0",
        env_kwargs={"password": "first-of-three", "size": 7},
        member_env_kwargs=[{"api_key": "second-of-three"}],
        eval_env_kwargs={"url": "https://me:third-of-three@localhost"},
        eval_steps=100,
    )
    assert "-of-three" not in repr(config) and "'size': 7" in repr(config)
