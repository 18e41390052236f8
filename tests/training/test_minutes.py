"""A budget of wall-clock time. The clock here is the test's own, and moves only when the test says so."""

import tomllib
import types

import pytest
from tensor_toys import Aiming

import corral
from corral.learning import clock

FRAGMENT = 32
SMALL = {"fragment_steps": 16, "epochs": 1, "hidden": (8,), "learning_rate": 0.01}
PPO = {"env": "CartPole-v1", "num_envs": 2, "ppo": SMALL, "backend": "inline", "log_steps": 1}


class Timekeeper(corral.TD3):
    def loss(self, batch):
        self.log(done=self.settings.progress)
        return super().loss(batch)


@pytest.fixture
def wall(monkeypatch):
    wall = types.SimpleNamespace(now_s=0.0)
    wall.monotonic = lambda: wall.now_s
    monkeypatch.setattr(clock, "time", wall)
    return wall


def rows_of(training, wall, lap_s=15, start_s=0, most=100):
    """The run's rows, if it takes `start_s` to start and `lap_s` for each later update."""
    rows = []
    with training:
        wall.now_s += start_s
        for run in training:
            rows.append(run)
            wall.now_s += lap_s
            if len(rows) == most:
                training.stop()
    return rows


def rates(rows):
    return [100 * run.metrics["learning_rate"][0] for run in rows]


@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_the_rate_and_the_users_schedules_follow_the_clock(tmp_path, wall, engine):
    rows = rows_of(corral.Training(corral.Config(**PPO, minutes=1, engine=engine, out=tmp_path)), wall)

    assert rates(rows) == pytest.approx([1, 1, 0.75, 0.5, 0.25])
    assert [run.step / run.steps for run in rows] == pytest.approx([0, 0.25, 0.5, 0.75, 1], abs=0.01)
    assert [run.remaining_s for run in rows] == [60, 45, 30, 15, 0]
    assert "finish" in (tmp_path / "events.jsonl").read_text().splitlines()[-1]
    assert "steps" not in tomllib.loads((tmp_path / "config.toml").read_text())


def test_the_loop_in_the_worker_follows_the_clock(tmp_path, wall):
    config = corral.Config(**PPO | {"env": Aiming}, loop="worker", minutes=1, out=tmp_path)

    assert rates(rows_of(corral.Training(config), wall)) == pytest.approx([1, 1, 0.75, 0.5, 0.25])


def test_a_slow_start_uses_up_time_but_skips_no_part_of_a_schedule(tmp_path, wall):
    rows = rows_of(corral.Training(corral.Config(**PPO, minutes=1, out=tmp_path)), wall, start_s=30)

    assert rates(rows) == pytest.approx([1, 1, 0.5])


@pytest.mark.parametrize(("updates", "expected"), [(2, [1, 0.5]), (8, [1, 0.875, 0.75, 0.5, 0.25])])
def test_the_first_of_steps_and_minutes_to_end_counts(tmp_path, wall, updates, expected):
    config = corral.Config(**PPO, minutes=1, steps=updates * FRAGMENT, out=tmp_path)

    assert rates(rows_of(corral.Training(config), wall)) == pytest.approx(expected)


def test_minutes_count_across_resumes_but_not_between_them(tmp_path, wall):
    rows_of(corral.Training(corral.Config(**PPO, minutes=1, out=tmp_path)), wall, most=3)
    wall.now_s += 3600

    assert rates(rows_of(corral.Training.resume(tmp_path), wall)) == pytest.approx([0.5, 0.5, 0.25])
    with pytest.warns(corral.CorralWarning, match=r"already taken 1 minute\b"):
        assert not rows_of(corral.Training.resume(tmp_path), wall)
    with pytest.raises(corral.ConfigError, match="give more minutes"):
        corral.resume(tmp_path, minutes=0.5)
    with pytest.warns(corral.CorralWarning, match=r"over 2 minutes, not 1 minute\b"):
        assert rates(rows_of(corral.Training.resume(tmp_path, minutes=2), wall))[-1] == pytest.approx(1 / 8)


@pytest.mark.filterwarnings("ignore:The learning rate now falls")
@pytest.mark.parametrize("steps", [None, 1_000_000])
def test_minutes_in_a_resume_lift_only_steps_that_nobody_gave(tmp_path, wall, steps):
    rows_of(
        corral.Training(corral.Config(**PPO, **{"steps": steps} if steps else {}, out=tmp_path)), wall, most=1
    )

    with corral.Training.resume(tmp_path, minutes=5) as training:
        assert training.config.steps == steps


def test_pbt_holds_its_rounds_by_the_clock(tmp_path, wall):
    config = corral.Config(**PPO, population=2, pbt=True, pbt_episodes=0, minutes=1, out=tmp_path / "run")
    config = config.with_values(
        {"workspace": tmp_path / "shared", "ppo": {"fragment_steps": 16, "epochs": 1}}
    )
    rows_of(corral.Training(config), wall, lap_s=1, most=12)

    published = sorted(int(path.name.removeprefix("step-")) for path in tmp_path.glob("shared/*/step-*"))
    assert published == [5 * FRAGMENT, 8 * FRAGMENT, 11 * FRAGMENT]  # Each 3 s, and one fragment later.


@pytest.mark.parametrize(("algo", "last"), [("appo", 0.25), ("a3c", 0.5)])  # A3C's actors are a report ahead.
def test_algorithms_that_collect_ahead_follow_the_clock(tmp_path, wall, algo, last):
    own = {"learning_rate": 0.01, "learning_rate_schedule": "linear", "hidden": (8,), "fragment_steps": 50}
    settings = {"env": "CartPole-v1", "num_envs": 1, "backend": "inline", "log_steps": 1, algo: own}
    rows = rows_of(corral.Training(corral.Config(**settings, algo=algo, minutes=1, out=tmp_path)), wall)

    assert len(rows) == 5
    assert rates(rows)[-1] == pytest.approx(last)


def test_a_run_with_replay_tells_its_own_loss_the_time(tmp_path, wall):
    own = {"hidden": (8,), "batch": 8, "warm_up_steps": 0, "updates_per_step": 0.1}
    settings = {"env": "Pendulum-v1", "max_episode_steps": 10, "backend": "inline", "log_steps": 1}
    config = corral.Config(**settings, algo=Timekeeper, algo_settings=own, minutes=1, out=tmp_path)
    rows = rows_of(corral.Training(config), wall)

    assert [run.metrics["done"][0] for run in rows] == pytest.approx([0, 0, 0.25, 0.5, 0.75], abs=1e-6)


@pytest.mark.parametrize("minutes", [0, -1, float("inf"), "soon"])
def test_minutes_must_be_a_length_of_time(minutes):
    with pytest.raises(corral.ConfigError, match="minutes is"):
        corral.Config(env="CartPole-v1", minutes=minutes)
