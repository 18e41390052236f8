"""The `ray` backend and `corral spread`, on real clusters of two nodes."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from on_cluster import cluster, on_cluster
from pbt_envs import PPO, check_batched_rounds, events
from toys import Counter

import corral
from corral.runs.folder import RunFolder

TWO_NODES = {"num_cpus": 2}, {"num_cpus": 2}


def learnt(run):
    return RunFolder.open(run.folder).snapshots.open().groups["learner"]


def check_same_trajectories():
    class Reporting(gymnasium.Wrapper):
        def step(self, action):
            observation, *outcome, _ = super().step(action)
            return observation, *outcome, {"position": observation[0], "action": int(action)}

    results = {}
    for backend in ("process", "ray"):
        with corral.make_vec("CartPole-v1", 5, workers=2, backend=backend, wrappers=[Reporting]) as envs:
            envs.action_space.seed(0)
            results[backend] = [envs.reset(seed=3)] + [
                envs.step(envs.action_space.sample()) for _ in range(60)
            ]
            assert envs.get_attr("gravity") == (9.8,) * 5
    np.testing.assert_equal(results["ray"], results["process"])


def check_same_training(folder):
    settings = {"env": "Pendulum-v1", "population": 2, "num_envs": 3, "steps": 1536, "workers": 3}
    runs = [
        corral.train(corral.Config(**settings, backend=one, out=folder / one)) for one in ("process", "ray")
    ]
    np.testing.assert_equal(*map(learnt, runs))
    assert len({worker["node"] for worker in events(runs[1].folder, "start")[0]["workers"]}) == 2
    resumed = [corral.resume(run.folder, steps=2304) for run in runs]
    np.testing.assert_equal(*map(learnt, resumed))


def check_same_league(folder):
    ppo = {"hidden": (8,), "epochs": 1, "fragment_steps": 5}
    settings = {"self_play": True, "population": 2, "num_envs": 3, "steps": 180, "workers": 3, "ppo": ppo}
    runs = [
        corral.train(corral.Config(env="game_envs:Nim", **settings, backend=one, out=folder / f"nim-{one}"))
        for one in ("process", "ray")
    ]
    np.testing.assert_equal(*map(learnt, runs))
    assert learnt(runs[1])["league.games"].any()
    crashing = {"sticks": 9, "crashes_once": str(folder / "crashed")}
    with pytest.warns(corral.CorralWarning, match="replaced"):
        match = corral.play(runs[1].folder, "random", 4, backend="ray", workers=1, env_kwargs=crashing)
    assert match.wins + match.losses == 4


def check_one_agent_learns_in_the_workers_of_two_nodes(folder):
    """Each worker's simulator wants another action, so only the mean gradient leads to the cue."""
    options = {"offsets": {"0": -0.6, "16": 0.6}}
    ppo = {"fragment_steps": 8, "hidden": (16,), "epochs": 2, "minibatches": 2, "learning_rate": 0.01}
    settings = {
        "num_envs": 32,
        "workers": 2,
        "threads": 1,
        "steps": 10_240,
        "log_steps": 256,
        "backend": "ray",
        "loop": "worker",
    }
    config = corral.Config(
        env="tensor_toys:Aiming", env_kwargs=options, ppo=ppo, out=folder / "one", **settings
    )
    with pytest.warns(corral.CorralWarning, match="SIGKILL"), corral.Training(config) as training:
        for run in training:
            if run.step == 2560:
                os.kill(training.call("set_bonus", 0.0)[-1], signal.SIGKILL)
    assert run.restarts == 1 and "average their gradients" in run.assumed["loop"]
    policy = corral.load(run.folder)
    assert [policy([cue])[0] for cue in (-0.5, 0.5)] == pytest.approx([-0.5, 0.5], abs=0.3)


def check_learning_stays_here_unless_the_user_asks(folder):
    """Ray's token guards Ray's own ports, and would not guard those of workers that learn together."""
    settings = {"ppo": {"fragment_steps": 8, "hidden": (16,)}, "num_envs": 8, "threads": 1, "steps": 256}
    config = corral.Config(env="tensor_toys:Aiming", backend="ray", out=folder / "unasked", **settings)
    assert "since the simulator runs on Ray" in corral.train(config).assumed["loop"]


def check_segfault(folder):
    failure = {"fault": "segfault", "at": 2, "marker": str(folder / "failed")}
    with corral.make_vec("toys:failing_counter", 1, backend="ray", env_kwargs=failure) as envs:
        envs.reset(seed=0)
        with pytest.warns(corral.CorralWarning, match="SIGSEGV"):
            assert [envs.step(np.zeros((1, 1)))[3][0] for _ in range(4)] == [False, True, False, False]
        (incident,) = envs.incidents
    assert "toys.py" in incident.stack and "native last words" in incident.output
    assert incident.placement["node"] and incident.episode


def check_nothing_outlives_a_killed_driver():
    source = """if True:
        import corral, os, signal, subprocess, toys
        def make():
            env = toys.Counter()
            env.helper = subprocess.Popen(["sleep", "100"], start_new_session=True).pid
            return env
        envs = corral.make_vec(make, 1, backend="ray")
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        print(*envs.get_attr("helper"), flush=True)
        input()
    """
    with subprocess.Popen(
        [sys.executable, "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as driver:
        helper = psutil.Process(int(driver.stdout.readline()))
        driver.kill()
    with contextlib.suppress(psutil.NoSuchProcess):
        deadline = time.monotonic() + 60
        while helper.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.1)


def check_sampler():
    import torch

    class Constant(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.push = torch.nn.Parameter(torch.zeros(1))

        def forward(self, observation, state):
            masked = torch.full((len(observation),), os.environ.get("CUDA_VISIBLE_DEVICES") == "")
            return self.push.expand(len(observation), 1), {"masked": masked}, state

    policy = Constant()
    with corral.Sampler("Pendulum-v1", policy, workers=2, backend="ray", fragment_steps=8) as sampler:
        assert (sampler.fragment().action == 0).all()
        policy.push.data += 0.5
        sampler.update_policy()
        steps = sampler.fragment()
        assert (steps.action == 0.5).all() and steps.extras["masked"].all()


def check_a_fault_of_two_actors_is_one_warning(folder):
    config = corral.Config(
        env="faulty_envs:NoInfo", backend="ray", workers=2, num_envs=2, steps=768, out=folder / "no-info"
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        corral.train(config)
    assert [one.category for one in caught if "None as its info" in str(one.message)] == [
        corral.CorralWarning
    ]


def check_a_worker_outlasts_interrupts_a_flood_and_a_slow_close(folder):
    def make():
        env = Counter(10**6)
        env.flood = lambda: sys.stdout.write("x" * (20 << 20))
        env.close = lambda: (time.sleep(4), Path(folder, "closed").touch())
        return env

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    delays = random.Random(0)
    with corral.make_vec(make, backend="ray", log_dir=folder / "logs") as envs:
        for _ in range(40):
            try:
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-4, 0.02))
                envs.reset()
                while True:
                    envs.step([[0]])
            except KeyboardInterrupt:
                assert [envs.reset()[0].item(), envs.step([[0]])[0].item()] == [0, 1]
        envs.call("flood")
    assert envs.incidents == []
    assert (folder / "closed").exists()
    assert 0 < (folder / "logs" / "worker-0.log").stat().st_size <= 16 << 20


@on_cluster
def test_ray_gives_what_process_gives(folder):
    with cluster(*TWO_NODES):
        check_same_trajectories()
        check_same_training(folder)
        check_same_league(folder)
        check_segfault(folder)
        check_sampler()
        check_nothing_outlives_a_killed_driver()
        check_batched_rounds(folder, backend="ray")
        check_one_agent_learns_in_the_workers_of_two_nodes(folder)
        check_learning_stays_here_unless_the_user_asks(folder)
        check_a_fault_of_two_actors_is_one_warning(folder)
        check_a_worker_outlasts_interrupts_a_flood_and_a_slow_close(folder)
        for impossible, words in (({"workers": 5}, "has 4"), ({"workers": 1, "gpus": "all"}, "0 GPUs")):
            with pytest.raises(corral.PlacementError, match=words):
                corral.make_vec("CartPole-v1", 8, backend="ray", **impossible)


@on_cluster
def test_sac_learns_pendulum_through_the_loss_of_a_node(folder):
    own = {"hidden": [64, 64], "batch": 128, "warm_up_steps": 1000, "actor_learning_rate": 1e-3}
    settings = {"algo": "sac", "sac": own, "num_envs": 4, "workers": 4, "steps": 12_800, "max_restarts": 1}
    with cluster(*TWO_NODES) as removers, warnings.catch_warnings(record=True):

        def remove_once(run):
            if run.step > 4000 and removers:
                removers.popitem()[1]()

        config = corral.Config(env="Pendulum-v1", backend="ray", out=folder / "run", **settings)
        run = corral.train(config, remove_once)
    assert run.restarts == 2 and len(events(run.folder, "incident")) == 2
    last = json.loads((run.folder / "metrics.jsonl").read_text().splitlines()[-1])
    assert 0 < run.step - last["transitions"] <= 2 * 8  # A fragment of each lost env.
    assert corral.evaluate(run.folder, 20).mean_return > -300


@on_cluster
def test_a_local_module_and_a_share_of_a_gpu_reach_each_worker(folder):
    """The GPUs are those of the stand-in drivers, whose CUDA order is B, C, A."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "devices"))
    import fake_machines

    fake_machines.compile_drivers(folder)
    os.environ.update(fake_machines.install(fake_machines.MACHINES["three"], folder, folder))
    (own := folder / "own").mkdir()
    (own / "helper.py").write_text("from device_envs import Reporter")
    (own / "mine.py").write_text("import helper\nmake = helper.Reporter")
    with cluster({"num_cpus": 2, "num_gpus": 0}, {"num_cpus": 4, "num_gpus": 2}):
        os.chdir(own)
        with corral.make_vec("mine:make", 4, backend="ray", gpu_share=0.5) as envs:
            cards = [{one["name"] for one in report.values()} for report in envs.call("reached")]
            assert sorted(map("".join, cards)) == ["B", "B", "C", "C"]
            # Here all nodes share a disk. Without the files, a new worker has only what Corral sent.
            for file in own.glob("*.py"):
                file.unlink()
            envs.reset()
            os.kill(envs.call("evaluate", "os.getpid()")[0], 9)
            with pytest.warns(corral.CorralWarning, match="SIGKILL"):
                assert envs.step([0] * 4)[4]["restarted"].tolist() == [True, False, False, False]
        (own / "plain.py").write_text("import gymnasium\nmake = lambda: gymnasium.make('CartPole-v1')")
        with corral.make_vec("plain:make", backend="ray", python=sys.executable) as envs:
            envs.reset()
            (own / "plain.py").unlink()
            for worker in psutil.Process().children(recursive=True):
                if "start.py" in " ".join(worker.cmdline() if worker.status() != "zombie" else ""):
                    worker.kill()
            with pytest.warns(corral.CorralWarning, match="SIGKILL"):
                assert envs.step([0])[4]["restarted"].all()
        with pytest.raises(corral.PlacementError, match="hold 2"):
            corral.make_vec("CartPole-v1", 3, workers=3, backend="ray", gpu_share=0.6)


@on_cluster
def test_spread_restarts_a_lost_group_and_gives_one_report(folder):
    words = "spread pbt_envs:SlowCue --population 4 --steps 6400 --pbt-steps 640 --epoch-steps 320 --out all"
    words += f" --num-envs {PPO['num_envs']} --ppo.fragment-steps 16 --max-episode-steps 4"
    with cluster(*TWO_NODES) as removers:
        process = subprocess.Popen(
            [sys.executable, "-m", "corral", *words.split()], stderr=subprocess.PIPE, text=True
        )
        while len(list(folder.glob("all/workspace/group-*/step-1280"))) < 2:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        removers.popitem()[1]()
        assert "It goes on from its snapshot" in process.communicate()[1] and process.returncode == 0
        assert sorted(len(events(group, "resume")) for group in folder.glob("all/group-?")) == [0, 1]
        for more, status, said in (("", 0, "is finished already"), ("--seed 5", 2, "seed is 5, but it was")):
            command = [sys.executable, "-m", "corral", *words.split(), *more.split()]
            again = subprocess.run(command, capture_output=True, text=True)
            assert again.returncode == status and said in again.stderr
        for steps, status in (("64", 2), ("6528", 0)):
            command = [sys.executable, "-m", "corral", "resume", "all", "--steps", steps]
            assert subprocess.run(command).returncode == status
    groups = [folder / "all/group-0", folder / "all/group-1"]
    assert [events(group, "finish")[-1]["step"] for group in groups] == [6528, 6528]
    assert any(one["donor_group"] != seed for seed in (0, 1) for one in events(groups[seed], "copy"))
    assert "group 1, member 1" in (folder / "all/report.html").read_text()
    assert corral.evaluate(folder / "all").mean_return == 4
