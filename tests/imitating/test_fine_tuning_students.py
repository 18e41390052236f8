"""A run that starts from a student acts as it does, and moves the actor only once the critic is ready."""

import numpy as np
import pytest
from imitation_envs import Glimpse, best_for_glimpse, mirror_of_glimpse
from minari_files import played, write_episodes
from senses import FindTheSquare
from short_runs import throwaway

import corral

MARKS = np.linspace(-1, 1, 9, dtype="f4")[:, None]
SEEN = {"policy": np.hstack([MARKS, np.ones_like(MARKS)]), "critic": 100 + MARKS}
SAC = {"warm_up_steps": 32, "batch": 16, "critic_hidden": (8,), "fragment_steps": 8, "updates_per_step": 0.25}


@pytest.fixture(scope="module")
def sighted(teacher, imitate, tmp_path_factory):
    """A student with no memory, which reads both groups."""
    settings = {"fragment_steps": 8, "hidden": (16,), "activation": "elu", "learning_rate": 1e-2}
    out = tmp_path_factory.mktemp("sighted")
    return imitate(out, teacher=teacher, read_as={"critic": "vector"}, steps=2000, imitate=settings)


def config_from(student, **settings):
    return corral.Config(env=Glimpse, init=student, backend="inline", num_envs=4, threads=1, **settings)


def answers(policy):
    """The values, and then the means and deviations of the actions."""
    distribution = policy.distribution(SEEN)
    normal = getattr(distribution, "base_dist", distribution)
    return policy.value(SEEN), np.hstack([normal.mean, normal.stddev])


@pytest.mark.parametrize(
    ("has_memory", "settings"),
    [
        (False, {"engine": "fused", "ppo": {"learning_rate_schedule": "adaptive", "variant": "rsl_rl"}}),
        (False, {"engine": "torch", "ppo": {"weight_decay": 1.0, "deviation_type": "scalar"}}),
        (True, {"population": 2, "pbt": True, "pbt_steps": 32, "ppo": {"entropy_weight": 0.1}}),
        (True, {"symmetry": mirror_of_glimpse, "ppo": {}}),
        (False, {"symmetry": mirror_of_glimpse, "ppo": {}}),
        (True, {"algo": corral.PPO, "algo_settings": {}}),
        (False, {"engine": "fused", "algo": "sac", "sac": SAC}),
        (False, {"engine": "torch", "algo": "sac", "sac": SAC}),
        pytest.param(True, {"device": "cuda:0", "ppo": {}}, marks=pytest.mark.gpu),
    ],
)
def test_only_the_critic_learns_at_first(has_memory, settings, student, sighted):
    section = next(name for name, value in settings.items() if isinstance(value, dict))
    own = settings[section] | ({} if section == "sac" else {"fragment_steps": 8, "epochs": 2})
    config = config_from(student if has_memory else sighted, steps=480, **settings | {section: own})
    with throwaway(config) as training:
        assert training.config.algorithm.critic_warm_up_steps == 96
        held_until = 96 + own.get("warm_up_steps", 0)
        values, actions = answers(training.policy(0))
        for run in training:
            now = answers(training.policy(0))
            assert np.array_equal(now[1], actions) == (run.step <= held_until)
            if run.step == held_until:
                assert not np.array_equal(now[0], values)
            if run.step > held_until:
                break


@pytest.mark.parametrize("memory", ["none", "gru"])
@pytest.mark.parametrize("normalises", [True, False])
def test_an_input_that_only_now_varies_does_not_swing_the_student(memory, normalises, imitate, tmp_path):
    """Every demonstration has the same mark, and the actor does not learn here."""
    dataset = write_episodes(tmp_path / "one-v0", Glimpse(), [played(Glimpse(), best_for_glimpse, 0)])
    own = {"fragment_steps": 4, "normalise_observations": normalises}
    settings = {"read_as": {"critic": "vector"}, "memory": memory, "imitate": own}
    student = imitate(tmp_path / "student", demonstrations=dataset, steps=256, **settings)
    seen = {"policy": np.zeros((2, 2), "f4"), "critic": np.float32([[99], [101]])}
    ppo = {"learning_rate": 0, "critic_warm_up_steps": 0, "fragment_steps": 4}
    with throwaway(config_from(student, steps=32, ppo=ppo)) as training:
        list(training)
        tuned = training.policy()
    actions = tuned(seen)
    for first, second in (actions, tuned.value(seen)):
        assert first == pytest.approx(second, abs=1e-6)
    if not normalises:  # Else the other inputs' statistics have moved a little.
        assert actions == pytest.approx(corral.load(student)(seen), abs=1e-4)


def test_the_warm_up_goes_on_after_a_resume(sighted, tmp_path):
    ppo = {"fragment_steps": 8, "learning_rate_schedule": "adaptive"}
    corral.train(config_from(sighted, steps=480, ppo=ppo, out=tmp_path / "whole"))
    with corral.Training(
        config_from(sighted, steps=480, ppo=ppo, log_steps=32, out=tmp_path / "cut")
    ) as training:
        for _ in training:
            training.stop()
    corral.resume(tmp_path / "cut")
    whole, cut = (answers(corral.load(tmp_path / name, snapshot="last")) for name in ("whole", "cut"))
    assert np.array_equal(whole[1], cut[1])


@pytest.mark.parametrize("activation", ["tanh", "relu", "elu", "silu"])
@pytest.mark.parametrize("bounds", [(3.5, 4.5), (-np.inf, np.inf)], ids=["clipped", "open"])
@pytest.mark.filterwarnings("ignore:The (low|high) of action")
def test_sac_begins_by_acting_as_the_student(activation, bounds, teacher, imitate, tmp_path):
    env = {"env_kwargs": dict(zip(("low", "high"), bounds, strict=True))}
    settings = {"fragment_steps": 4, "hidden": (8,), "activation": activation, "learning_rate": 3e-2}
    student = imitate(
        tmp_path, teacher=teacher, read_as={"critic": "vector"}, steps=640, imitate=settings, **env
    )
    bound = None if np.isfinite(bounds[0]) else 6.0
    with throwaway(
        config_from(student, algo="sac", action_bound=bound, sac={"hidden": (8,)}, **env)
    ) as training:
        actions = training.policy()(SEEN)
    assert np.ptp(actions) > 0.3
    assert actions == pytest.approx(corral.load(student)(SEEN).clip(max=6), abs=0.035 * (bound or 0.5))


@pytest.mark.filterwarnings("ignore:Training made the policy worse")
def test_sac_stays_near_the_student_while_its_critics_know_nothing(sighted):
    """They do not learn at all here, so they would draw a free actor to a bound."""
    sac = SAC | {"critic_learning_rate": 0, "actor_learning_rate": 1e-3, "updates_per_step": 1}
    ends = []
    for engine in ("fused", "torch"):
        with throwaway(
            config_from(sighted, algo="sac", sac=sac, steps=256, engine=engine, population=2)
        ) as training:
            start = training.policy(0)(SEEN)
            list(training)
            ends.append(training.policy(0)(SEEN))
    assert 0.01 < np.abs(ends[0] - start).max() < 0.5
    assert ends[0] == pytest.approx(ends[1], abs=0.01)


def test_sac_keeps_a_students_cnn(train, imitate, tmp_path):
    settings = {"env": FindTheSquare, "env_kwargs": {"reach": 1}, "num_envs": 1, "backend": "inline"}
    teacher = train(tmp_path / "teacher", steps=1, channels=(2,), **settings)
    student = imitate(tmp_path / "student", teacher=teacher, steps=1, channels=(3,), **settings)
    picture = FindTheSquare().reset(seed=0)[0]
    with throwaway(corral.Config(algo="sac", init=student, steps=100, **settings)) as training:
        assert training.policy()(picture) == pytest.approx(corral.load(student)(picture), abs=0.02)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algo": "sac"}, "student in init has a memory, and SAC cannot"),
        ({"read_as": {"critic": "vector"}}, "reads critic as privileged, and read_as says vector"),
        ({"ppo": {"hidden": (7,)}}, r"actor.0.weight is of shape \(18, 32\) there"),
    ],
)
def test_what_would_lose_the_student_is_refused(settings, message, student):
    with pytest.raises(corral.ConfigError, match=message), throwaway(config_from(student, **settings)):
        pass
