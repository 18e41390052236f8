"""A KeyboardInterrupt at any instruction leaves every face usable, and never gives a wrong value."""

import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from needs import need_module
from tally_envs import CRASH, Tallies, Tally, count_update

import corral

pytestmark = [
    pytest.mark.filterwarnings("ignore::corral.CorralWarning"),
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]
SIZES = pytest.mark.parametrize(("info_bytes", "wanted"), [(1, 1000), (2 << 20, 100)])


class Interrupter:
    """Interrupts calls at a random instruction from a trace function, or at a random time from a signal."""

    def __init__(self):
        self.random, self.count = random.Random(0), 0
        self._armed = False
        self._lengths = {}

    def __call__(self, name, function):
        """Whether `function` finished, and its result. Its first call under each name only measures it."""
        by_signal = self.random.random() < 0.5
        length = self._lengths.get((name, by_signal))
        self._seen, self._at = 0, length and self.random.uniform(0, 1.2 * length)
        began, tracer = time.perf_counter(), sys.gettrace()
        try:
            try:
                self._armed = length is not None
                if by_signal:
                    signal.setitimer(signal.ITIMER_REAL, self._at or 0)
                else:
                    sys.settrace(self._trace)
                result = function()
            finally:
                self._armed = False
                sys.settrace(tracer)
                signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            self.count += 1
            return False, None
        self._lengths.setdefault((name, by_signal), time.perf_counter() - began if by_signal else self._seen)
        return True, result

    def strike(self, *_):
        if self._armed:
            self._armed = False
            raise KeyboardInterrupt

    def _trace(self, frame, event, _):
        frame.f_trace_opcodes = True
        self._seen += 1
        if self._armed and self._seen >= self._at:
            self.strike()
        return self._trace


@pytest.fixture
def interrupt(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    interrupter, before = Interrupter(), psutil.Process().children()
    handler = signal.signal(signal.SIGALRM, interrupter.strike)
    yield interrupter
    signal.signal(signal.SIGALRM, handler)
    assert set(psutil.Process().children()) <= set(before)


class GymnasiumFace:
    def __init__(self, envs, seeded=True):
        self.envs, self.seeded = envs, seeded

    def reset(self, seed):
        observations, info = self.envs.reset(seed=seed)
        return checked(observations, info["total"], info["ballast"])

    def step(self, actions):
        return self._read(self.envs.step(actions))

    def send_and_receive(self, actions):
        self.envs.send(actions, np.arange(self.envs.num_envs))
        return self._read(self.envs.recv(self.envs.num_envs))

    def echo(self, value):
        return list(self.envs.call("echo", value))

    def _read(self, results):
        observations, rewards, *_, info = results
        assert rewards.tolist() == observations[:, 0].tolist()
        return checked(observations, info["total"], info["ballast"])


class Sb3Face:
    seeded = True

    def __init__(self, envs):
        self.envs = envs

    def reset(self, seed):
        self.envs.seed(seed)
        return self._read(self.envs.reset(), self.envs.reset_infos)

    def step(self, actions):
        observations, rewards, _, infos = self.envs.step(actions)
        assert rewards.tolist() == observations[:, 0].tolist()
        return self._read(observations, infos)

    send_and_receive = step

    def echo(self, value):
        return self.envs.env_method("echo", value)

    def _read(self, observations, infos):
        return checked(observations, [info["total"] for info in infos], [info["ballast"] for info in infos])


def checked(observations, totals, ballast):
    assert observations[:, 0].tolist() == list(totals)
    ends = [(one, one) if isinstance(one, np.integer) else (one[0], one[-1]) for one in ballast]
    assert ends == [(total % 256, total % 256) for total in totals]
    return np.array(totals)


def play(face, interrupt, wanted, info_bytes, has_calls=True):
    """`possible` lists what the envs may hold, since an interrupted call may or may not have taken effect."""
    choose, possible = interrupt.random, []
    was_whole = False

    def start_of(seed):
        return seed + np.arange(2) if face.seeded else np.zeros(2)

    while interrupt.count < wanted:
        kind = (
            choose.choice(["reset", "step", "send_and_receive", "echo"][: 3 + has_calls])
            if possible
            else "reset"
        )
        seed, actions = choose.randrange(1, 900), np.array([choose.randrange(1, 9) for _ in range(2)])
        argument = {"reset": seed, "echo": bytes([seed % 256]) * info_bytes}.get(kind, actions)
        try:
            finished, result = interrupt(kind, lambda: getattr(face, kind)(argument))  # noqa: B023
        except corral.ConfigError as refusal:
            assert kind != "reset"
            assert not was_whole
            assert "reset()" in str(refusal) or "recv()" in str(refusal)
            possible = []
            continue
        if kind == "echo":
            assert not finished or result == [argument] * 2
            was_whole = was_whole and finished
            continue
        after = [start_of(seed)] if kind == "reset" else [totals + actions for totals in possible]
        if finished:
            assert any(np.array_equal(result, totals) for totals in after)
        possible, was_whole = [result] if finished else possible + after, finished
    assert np.array_equal(face.reset(5), start_of(5))
    assert np.array_equal(face.step(np.array([1, 2])), start_of(5) + np.array([1, 2]))


@SIZES
@pytest.mark.parametrize("library", ["gymnasium", "sb3"])
def test_a_vector_env_stays_true_and_keeps_its_workers(library, info_bytes, wanted, interrupt):
    if library == "sb3":
        need_module("stable_baselines3")
    make_vec, face = (corral.sb3.make_vec, Sb3Face) if library == "sb3" else (corral.make_vec, GymnasiumFace)
    with make_vec(Tally, 2, workers=2, env_kwargs={"info_bytes": info_bytes}, max_restarts=0) as envs:
        play(face(envs), interrupt, wanted, info_bytes)
        assert envs.incidents == []


def test_infos_in_shared_memory_stay_true(interrupt):
    with corral.make_vec(Tally, 2, workers=2, max_restarts=0) as envs:
        play(GymnasiumFace(envs), interrupt, 500, 0)
        assert envs.incidents == []


def test_an_inline_vector_env_stays_true(interrupt):
    with corral.make_vec(Tally, 2, backend="inline", env_kwargs={"info_bytes": 1}, max_restarts=0) as envs:
        play(GymnasiumFace(envs), interrupt, 500, 1)


@SIZES
def test_a_part_stays_true(info_bytes, wanted, interrupt):
    with corral.share(Tallies, [2], env_kwargs={"info_bytes": info_bytes}, max_restarts=0) as parts:
        play(GymnasiumFace(parts[0], seeded=False), interrupt, wanted, info_bytes, has_calls=False)
        assert parts.incidents == parts[0].incidents == []


def test_an_interrupted_recovery_is_finished_by_reset(interrupt):
    with corral.make_vec(Tally, 2, workers=2, env_kwargs={"info_bytes": 1}, max_restarts=999) as envs:
        face, crashes = GymnasiumFace(envs), 0
        while interrupt.count < 10:
            face.reset(1)
            crashes += 1
            envs.send([CRASH, 1])
            if not interrupt("recovery", lambda: envs.recv(2))[0]:
                interrupt("reset", lambda: face.reset(3))
            assert face.reset(7).tolist() == [7, 8]
            assert face.step([1, 2]).tolist() == [8, 10]
            assert len(envs.incidents) == crashes
            workers = [one for one in psutil.Process().children() if "start.py" in " ".join(one.cmdline())]
            assert sorted(one.pid for one in workers) == sorted(envs.get_attr("pid"))


def test_close_after_an_interrupt_still_closes_the_envs(interrupt, tmp_path):
    with corral.make_vec(
        Tally, env_kwargs={"info_bytes": 2 << 20, "closed_file": tmp_path / "closed"}
    ) as envs:
        while interrupt("reset", envs.reset)[0]:
            pass
    assert (tmp_path / "closed").exists()
    assert envs.incidents == []


@pytest.mark.parametrize(("info_bytes", "wanted"), [(1, 1000), (2 << 20, 60)])
def test_a_sampler_stays_true(info_bytes, wanted, interrupt):
    import torch

    class Constant:
        def __init__(self, action):
            self.action, self.ballast = action, bytes(info_bytes)

        def __call__(self, observation, state):
            return torch.full((len(observation),), self.action), {}, state

    def check(steps):
        """Returns how many updates the envs have had."""
        seen, following = steps.observation[..., 0], steps.next_observation[..., 0]
        assert steps.valid.all()
        assert torch.equal(steps.reward.float(), following)
        goes_on = ~steps.truncated[..., :-1]
        assert torch.equal(seen[..., 1:][goes_on], following[..., :-1][goes_on])
        assert (steps.action == 1 + steps.policy_version % 8).all()
        (updates,) = (following - seen - steps.action).unique().tolist()
        return updates

    settings = {
        "workers": 2,
        "max_episode_steps": 5,
        "max_restarts": 0,
        "env_kwargs": {"info_bytes": info_bytes},
    }
    with corral.Sampler(Tally, Constant(1), num_envs=2, fragment_steps=3, **settings) as sampler:
        calls = {
            "fragment": lambda: [sampler.fragment()],
            "sample": lambda: [sampler.sample(10)],
            "episodes": sampler.episodes,
            "update_policy": lambda: sampler.update_policy(Constant(1 + (version + 1) % 8)),
            "update_env": lambda: sampler.update_env(count_update),
        }
        version = updates = 0
        while interrupt.count < wanted:
            name = interrupt.random.choice(list(calls))
            finished, results = interrupt(name, calls[name])
            for steps in results or ():
                assert check(steps) == updates
            if name.startswith("update"):
                interrupt("fragment", calls["fragment"])
                steps = sampler.fragment()
                change = (steps.policy_version - version, check(steps) - updates)
                whole = (1, 0) if name == "update_policy" else (0, 1)
                assert change == whole or (change == (0, 0) and not finished)
                version, updates = version + change[0], updates + change[1]
        assert sampler.incidents == []
