"""Training on three hosts that share no files, through delay, partitions and the loss of a host.

Ray keeps its own time-outs, so each lost host takes it about a minute to declare.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from hosts import three_hosts
from needs import missing, need_module, need_program
from pbt_envs import events

import corral
from corral.runs.folder import RunFolder

pytestmark = pytest.mark.heavy

OWN_ENVS = """
import os, time, gymnasium, tensor_toys, toys

def dawdle():
    time.sleep(0.02 * os.path.exists({slow!r}))

class Cue(toys.MatchTheCue):
    def step(self, action):
        dawdle()
        return super().step(action)

class Aiming(tensor_toys.Aiming):
    def step(self, actions):
        dawdle()
        return super().step(actions)
"""
CUE = "own:Cue --max-episode-steps 4 --ppo.fragment-steps 16 --threads 1 --log-steps 1"
ON_EACH_HOST = "--backend ray --workers 3 --out run"


@pytest.fixture
def network():
    need_module("ray")
    need_program("unshare", "nsenter", "ip", "ss")
    if os.geteuid() != 0:
        missing("making namespaces needs root")
    with three_hosts() as started:
        for name in ("toys.py", "tensor_toys.py"):
            shutil.copy(Path(__file__).parents[1] / name, started.head.disk)
        (started.head.disk / "own.py").write_text(OWN_ENVS.format(slow=str(started.shared / "slow")))
        yield started


class Command:
    """`corral` on the head. Its envs are slow until `finish`, so that it outlasts what is done to it."""

    def __init__(self, network, words):
        self._slow, self._output = network.shared / "slow", network.head.disk / "output"
        self._slow.touch()
        with self._output.open("w") as output:
            command = network.head.command("-m", "corral", *words.split())
            self._process = subprocess.Popen(command, stdout=output, stderr=output)

    @property
    def output(self):
        return self._output.read_text()

    def wait_for(self, condition):
        deadline = time.monotonic() + 400
        while not condition():
            assert self._process.poll() is None and time.monotonic() < deadline, self.output
            time.sleep(0.2)

    def wait_until_it_says(self, words):
        self.wait_for(lambda: words in self.output)

    def wait_for_progress(self, *runs):
        before = [len(rows(run)) for run in runs]
        self.wait_for(
            lambda: all(len(rows(run)) > count + 1 for run, count in zip(runs, before, strict=True))
        )

    def terminate(self):
        (child,) = Path(f"/proc/{self._process.pid}/task/{self._process.pid}/children").read_text().split()
        os.kill(int(child), signal.SIGTERM)

    def finish(self, status=0):
        self._slow.unlink()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(400)
        print(self.output)
        assert self._process.returncode == status


def rows(run):
    file = run / "metrics.jsonl"
    return file.read_text().splitlines() if file.exists() else []


def hosts_of(run):
    return sorted(worker["host"] for worker in events(run, "start")[0]["workers"])


def incidents(run):
    return [one["summary"].partition(": ")[2] for one in events(run, "incident")]


def learnt(run):
    return RunFolder.open(run).snapshots.open("last").groups["learner"]


def cut_and_heal(network, command, name, breaks_connections=True):
    network.cut(name)
    command.wait_until_it_says(f"The node {name} has not answered")
    if breaks_connections:
        network.reset_connections(name)
    network.heal(name)
    command.wait_until_it_says(f"The node {name} answers again")


def test_delay_and_a_partition_that_heals_change_no_bit_and_a_stop_waits_for_no_lost_host(network):
    words, run = f"train {CUE} --num-envs 3 --steps 4800", network.head.disk / "run"
    network.delay(0.02)
    command = Command(network, f"{words} {ON_EACH_HOST}")
    command.wait_for_progress(run)
    cut_and_heal(network, command, "west")
    command.finish()
    Command(network, f"{words} --backend inline --out alone").finish()
    assert hosts_of(run) == ["east", "head", "west"] and incidents(run) == []
    np.testing.assert_equal(learnt(run), learnt(network.head.disk / "alone"))

    command = Command(network, "resume run --steps 1e6")
    command.wait_for_progress(run)
    network.cut("east")
    command.wait_until_it_says("The node east has not answered")
    command.terminate()
    command.finish(status=128 + signal.SIGTERM)
    assert events(run, "stop")[-1]["saved"] and incidents(run) == []


def test_workers_move_from_a_host_that_is_cut_off_and_from_one_that_is_killed(network):
    run = network.head.disk / "run"
    command = Command(network, f"train {CUE} --num-envs 3 --steps 9600 --max-restarts 2 {ON_EACH_HOST}")
    command.wait_for_progress(run)
    network.cut("west")
    command.wait_until_it_says("west left the cluster")
    command.wait_for_progress(run)
    network.kill("east")
    command.finish()
    assert set(incidents(run)) == {f"the node {name} left the cluster" for name in ("west", "east")}
    logged = [json.loads(row) for row in rows(run)]
    assert logged[-1]["step"] - logged[-1]["transitions"] == len(incidents(run))
    assert not any(row.get("failed_episodes") for row in logged), (
        "A lost host is not the fault of an episode."
    )
    assert logged[-1]["return_mean"] > 3.5  # Guessing earns 1, and the most is 4.


def test_spread_outlasts_a_partition_that_heals_one_that_does_not_and_a_killed_host(network):
    folder = network.shared / "all"
    groups = [folder / f"group-{seed}" for seed in range(3)]
    words = f"spread {CUE} --population 3 --num-envs 2 --workers 1 --steps 9600 --pbt-steps 640"
    network.delay(0.02)
    words += f" --epoch-steps 160 --max-restarts 1 --out {folder}"
    command = Command(network, words)
    command.wait_for_progress(*groups)
    command.terminate()
    command.finish(status=128 + signal.SIGTERM)
    command = Command(network, words)
    command.wait_for_progress(*groups)
    cut_and_heal(network, command, "west")
    assert "goes on from its snapshot" not in command.output

    network.cut("west")  # Its group still reaches the folder, and trains on until its node gives up.
    network.kill("east")
    command.wait_for(lambda: sum(len(events(group, "resume")) for group in groups) == 3 + 2)
    command.finish()
    assert all(f"was lost with the node {name}" in command.output for name in ("west", "east"))
    for group in groups:
        steps = [json.loads(row)["step"] for row in rows(group)]
        assert steps == list(range(32, 9601, 32)), "Each update is logged, and by one process."
        assert all(one["step"] > 0 for one in events(group, "resume"))
    assert json.loads(rows(groups[1])[-1])["return_mean"] > 3.5


def test_one_agent_learns_on_all_hosts_through_partitions_and_the_loss_of_a_host(network):
    """Each worker's simulator wants another action. Only the mean of all three gradients leads to 0."""
    run = network.head.disk / "run"
    (network.head.disk / "aim.toml").write_text(
        'env = "own:Aiming"\n'
        "env_kwargs = { offsets = { 0 = -1.0, 16 = 0.0, 32 = 1.0 } }\n"
        "ppo = { fragment_steps = 8, hidden = [16], epochs = 2, minibatches = 2, learning_rate = 0.01 }\n"
    )
    words = "train --config aim.toml --num-envs 48 --loop worker --steps 38400 --log-steps 1 --threads 1"
    network.delay(0.001)
    command = Command(network, f"{words} --start-timeout-s 120 {ON_EACH_HOST}")
    command.wait_for_progress(run)
    cut_and_heal(network, command, "west", breaks_connections=False)
    assert hosts_of(run) == ["east", "head", "west"] and incidents(run) == []

    network.part("west", "east")  # Ray notices nothing.
    command.wait_until_it_says("lost touch")
    network.part("west", "east", are_parted=False)
    command.wait_for_progress(run)

    network.kill("east")
    command.finish()
    assert incidents(run)[-1] == "the node east left the cluster"
    assert learnt(run)["optimiser_steps"].tolist() == [100 * 4]
    policy = corral.load(run, trust=True)
    assert [policy([cue])[0] for cue in (-0.5, 0.5)] == pytest.approx([-0.5, 0.5], abs=0.25)
