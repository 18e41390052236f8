"""`corral.share`: one simulator, cut into parts that live their own lives."""

import os
import pickle
import signal
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from batch_toys import ACTION, AGE, CONVENTIONS, ROW, Counting, of_fixed_size
from needs import need_module

import corral

LONG = {"length": 10**6, **CONVENTIONS["disabled"]}


def filled(part, value=1):
    return np.full((part.num_envs, 1), value, np.float32)


def step_together(parts):
    for part in parts:
        part.send(filled(part))
    return [part.recv() for part in parts]


def wait_for(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def elsewhere(tmp_path):
    """Runs source in a new Python, with a pickled part as `part`."""
    started = []

    def start(part, source):
        file = tmp_path / f"part-{len(started)}"
        file.write_bytes(pickle.dumps(part))
        prelude = f"import pickle, numpy as np; part = pickle.load(open({str(file)!r}, 'rb'))\n"
        started.append(
            subprocess.Popen([sys.executable, "-c", prelude + source], stdout=subprocess.PIPE, text=True)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.parametrize("convention", ["next", "same, partial", "disabled"])
def test_rows_never_cross_between_parts_in_threads(convention):
    seen = {}

    def drive(number, part):
        part.reset()
        together.wait()
        seen[number] = [part.step(filled(part, 100 * number + step)) for step in range(40)]
        part.close()

    together = threading.Barrier(3)
    with corral.share(Counting, [1, 4, 2], env_kwargs={"length": 4, **CONVENTIONS[convention]}) as parts:
        assert all(isinstance(part, gymnasium.vector.VectorEnv) for part in parts)
        threads = [threading.Thread(target=drive, args=pair) for pair in enumerate(parts)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    for number, rows in enumerate(([0], [1, 2, 3, 4], [5, 6])):
        for step, (observation, reward, _, truncated, info) in enumerate(seen[number]):
            age = (step + 1) % 5
            action = (100 * number + step) * bool(age)
            assert observation.tolist() == [[row, age, action] for row in rows]
            assert (reward == action).all() and (truncated == (age == 4)).all()
            assert info["row"].tolist() == rows


def test_one_thread_steps_the_parts_in_turn_and_a_call_that_would_deadlock_says_so():
    with corral.share(of_fixed_size, 4, env_kwargs={"ballast": 100_000}) as parts:
        assert [part.reset()[0][:, ROW].tolist() for part in parts] == [[0, 1], [2, 3], [4, 5], [6, 7]]
        with pytest.raises(corral.ConfigError, match=r"never end.*parts \[1, 2, 3\].*send\(\)"):
            parts[0].step(filled(parts[0], 9))
        for part in parts[1:]:
            part.send(filled(part))
        results = [part.recv() for part in reversed(parts)]  # Each reply is larger than a socket holds.
        assert [one[0][0, ACTION] for one in results] == [1, 1, 1, 9]
        assert all(one[4]["ballast"].shape == (2, 100_000) for one in results)


def test_a_reset_leaves_the_other_parts_episodes_alone():
    with corral.share(Counting, [2, 2], env_kwargs=LONG) as (first, second):
        first.reset(seed=5), second.reset(seed=6)
        step_together([first, second])
        first.send(filled(first))
        assert second.reset(seed=7)[0][:, AGE].tolist() == [0, 0]
        assert second.step(filled(second))[0][:, AGE].tolist() == [1, 1]
        assert first.recv()[0][:, AGE].tolist() == [2, 2]
        assert first.get_attr("seed") == (5, 5)


def test_without_partial_reset_a_parts_episodes_go_on_and_it_is_told():
    with corral.share(Counting, [2, 2], env_kwargs={"length": 100}) as parts:
        [part.reset() for part in parts]
        step_together(parts)
        with pytest.warns(corral.CorralWarning, match="go on from where they are"):
            assert parts[1].reset()[0][:, AGE].tolist() == [1, 1]
        assert [one[0][0, AGE] for one in step_together(parts)] == [2, 2]
        parts[0].close()
        assert parts[1].reset()[0][:, AGE].tolist() == [0, 0]


def test_a_closed_or_dead_part_holds_nobody_up_and_can_be_attached_again(elsewhere):
    with corral.share(Counting, [1, 1], env_kwargs=LONG, deadline_s=3600) as (own, other):
        own.reset(), other.reset()
        other.close()
        assert own.step(filled(own))[0][0, AGE] == 1
        with pytest.raises(corral.ConfigError, match="attach it again"):
            other.step(filled(other))
        process = elsewhere(
            other, "print(part.reset()[0].tolist(), flush=True); import time; time.sleep(1000)"
        )
        assert process.stdout.readline().strip() == "[[1.0, 0.0, 0.0]]"
        own.send(filled(own))
        process.send_signal(signal.SIGKILL)
        assert own.recv()[0][0, AGE] == 2
        other.reset()
        assert [one[0][0, AGE] for one in step_together([own, other])] == [3, 1]


def test_a_late_part_is_left_behind_and_comes_back_with_a_cut():
    with corral.share(Counting, [1, 1], env_kwargs=LONG, deadline_s=0.2, autoreset_mode="SameStep") as parts:
        prompt, late = parts
        prompt.reset()
        thread = threading.Thread(target=late.reset)
        thread.start(), thread.join()
        assert [prompt.step(filled(prompt))[0][0, AGE] for _ in range(5)] == [1, 2, 3, 4, 5]
        with pytest.warns(corral.CorralWarning, match="missed its deadline"):
            observation, reward, terminated, truncated, info = late.step(filled(late))
        assert (observation[0, AGE], reward[0], terminated[0], truncated[0]) == (0, 0, False, True)
        assert info["restarted"].all() and info["final_obs"][0][AGE] == 0
        assert [one[0][0, AGE] for one in step_together(parts)] == [6, 1]


def test_the_latest_copy_of_a_part_takes_it_over():
    with corral.share(Counting, [1], env_kwargs=LONG) as (part,):
        copy = pickle.loads(pickle.dumps(part))
        part.reset(), copy.reset()
        with pytest.raises(corral.ConfigError, match="attached by another copy"):
            part.step(filled(part, 3))
        assert copy.step(filled(copy, 4))[0].tolist() == [[0, 1, 4]]
        part.reset()
        assert part.step(filled(part, 5))[0].tolist() == [[0, 1, 5]]


@pytest.mark.filterwarnings("ignore::corral.CorralWarning")
@pytest.mark.parametrize("fault", ["segfault", "hang"])
def test_the_parts_survive_the_simulators_crash(fault, tmp_path):
    failure = {**LONG, "fails_at": 2, "fault": fault, "marker": str(tmp_path / "failed")}
    with corral.share(Counting, [1, 2], env_kwargs=failure, step_timeout_s=1) as parts:
        [part.reset() for part in parts]
        step_together(parts)
        assert all(one[3].all() and one[4]["restarted"].all() for one in step_together(parts))
        assert [step_together(parts)[1][0][:, AGE].tolist() for _ in range(2)] == [[0, 0], [1, 1]]
        assert [one.cause for one in parts.incidents] == ["signal" if fault == "segfault" else "hang"]


def test_a_simulator_that_is_not_replaced_gives_each_part_its_cause():
    with corral.share(Counting, [1], env_kwargs={"fails_at": 1}, max_restarts=0) as (part,):
        part.reset()
        with pytest.raises(corral.SimulatorError, match=r"(?s)SIGSEGV.*restarts are off"):
            part.step(filled(part))


def test_closing_ends_the_simulator_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path.parent))
    with corral.share(Counting, [1, 1], env_kwargs={"closed": str(tmp_path / "closed")}) as parts:
        copy, (pid,) = pickle.loads(pickle.dumps(parts[0])), parts[0].get_attr("pid")
        copy.reset()
        with pytest.raises(corral.ConfigError, match="cannot change the simulator"):
            copy.set_attr("lengths", 1)
        with pytest.raises(AttributeError, match="colour"):
            copy.get_attr("colour")
    assert (tmp_path / "closed").exists() and not psutil.pid_exists(pid)
    assert not list(tmp_path.parent.glob("corral-*"))
    with pytest.raises(corral.SimulatorError, match="is closed"):
        copy.step(filled(copy))


def test_only_the_owning_user_can_attach(elsewhere):
    with corral.share(Counting, [1]) as (part,):
        (pid,) = part.get_attr("pid")
        (address,) = {one.laddr for one in psutil.Process(pid).net_connections("all")} - {""}
        folder = Path(address).parent.stat()
        assert (stat.S_IMODE(folder.st_mode), folder.st_uid) == (0o700, os.geteuid())
        if os.geteuid() == 0:  # Only then can a test become another user.
            source = "import os, corral\nos.setuid(65534)\ntry: part.reset()\nexcept corral.ConfigError as e: print(e)"
            assert "only they can attach" in elsewhere(part, source).communicate()[0]


def test_a_simulator_in_python_38_is_shared(old_python, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1])
    with corral.share("batch_toys:Counting", 2, num_envs=4, python=old_python) as parts:
        [part.reset(seed=0) for part in parts]
        observation, *_, info = step_together(parts)[1]
    assert (observation.tolist(), info["row"].tolist()) == ([[2, 1, 1], [3, 1, 1]], [2, 3])


LEARNER = """
import torch, corral.sb3, stable_baselines3
torch.set_num_threads(1)
model = stable_baselines3.PPO("MlpPolicy", corral.sb3.make_vec(part), n_steps=32, batch_size=256, n_epochs=8,
    learning_rate=2e-3, gamma=0.98, gae_lambda=0.8, stats_window_size=20, seed=0)
while True:
    model.learn(1024, reset_num_timesteps=False)
    print(np.mean([episode["r"] for episode in model.ep_info_buffer]), flush=True)
"""


def test_two_stable_baselines_learners_both_learn_and_one_outlives_the_other(elsewhere):
    need_module("stable_baselines3")
    returns = {}

    def follow(process):
        returns[process] = []
        returns[process].extend(map(float, process.stdout))

    with corral.share("vector/CartPole-v1", 2, num_envs=32, deadline_s=3600) as parts:
        first, second = learners = [elsewhere(part, LEARNER) for part in parts]
        [threading.Thread(target=follow, args=(one,), daemon=True).start() for one in learners]
        # Acting at random earns about 22.
        wait_for(lambda: all(max(returns.get(one) or [0]) > 100 for one in learners))
        first.kill()
        rounds = len(returns[second])
        wait_for(lambda: len(returns[second]) > rounds + 2)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {"parts": 1}, "needs a batched simulator"),
        (of_fixed_size, {"parts": 3}, "8 envs do not make 3 equal parts"),
        (Counting, {"parts": 0}, "number of parts"),
        (Counting, {"parts": [2, 0]}, "parts"),
        (Counting, {"parts": [2, 2], "num_envs": 5}, "add up to 4"),
        (Counting, {"parts": 2, "workers": 2}, "Leave workers out"),
        (Counting, {"parts": 2, "deadline_s": 0}, "deadline_s"),
    ],
)
def test_a_mistake_in_sharing_is_refused(env, settings, message):
    with pytest.raises(corral.ConfigError, match=message):
        corral.share(env, **settings)
