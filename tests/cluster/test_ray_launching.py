"""Corral as clusters start it: as a Ray job, under `uv run`, and where no node is up yet."""

import ipaddress
import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from needs import need_module
from on_cluster import SMALL_NODE, head, on_cluster
from pbt_envs import events

import corral

SLOW_TO_STOP = '''
import pathlib, time, gymnasium

class Env(gymnasium.Wrapper):
    """Once the file `flag` exists, one step takes longer than Ray waits by default."""

    def __init__(self, flag):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.flag = pathlib.Path(flag)

    def step(self, action):
        if self.flag.exists():
            self.flag.unlink()
            time.sleep(5)
        return super().step(action)
'''


def wait_for(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def listening_addresses():
    processes = {one.pid for one in psutil.Process().children(recursive=True)}
    listening = [one for one in psutil.net_connections() if one.status == "LISTEN" and one.pid in processes]
    return {ipaddress.ip_address(one.laddr.ip.removeprefix("::ffff:")) for one in listening}


class Jobs:
    """The `ray job` commands, for jobs that upload `project`."""

    def __init__(self, server, project):
        self.address = f"http://{server}"
        self.project = project

    def submit(self, name, words, *options):
        command = shlex.join([sys.executable, "-m", "corral", *words])
        options = ["--no-wait", "--submission-id", name, "--working-dir", self.project, *options]
        self._run("submit", *options, "--", *shlex.split(command))

    def stop(self, name):
        """Asks through the client that `ray job stop` uses, which spares the time that a command takes to start."""
        from ray.job_submission import JobStatus, JobSubmissionClient

        client = JobSubmissionClient(self.address)
        client.stop_job(name)
        wait_for(lambda: client.get_job_status(name) == JobStatus.STOPPED)
        return client.get_job_logs(name)

    def _run(self, verb, *words):
        command = [sys.executable, "-m", "ray.scripts.scripts", "job", verb, "--address", self.address]
        subprocess.run([*command, *words], check=True)


@on_cluster
def test_a_job_keeps_its_results_and_resumes_after_each_kind_of_stop(folder):
    (project := folder / "project").mkdir()
    (project / "slow_to_stop.py").write_text(SLOW_TO_STOP)
    flag = folder / "flag"
    os.environ["RAY_RUNTIME_ENV_WORKING_DIR_CACHE_SIZE_GB"] = "0"  # Ray then deletes the upload at once.

    def stop_in_a_slow_step(name):
        flag.touch()
        wait_for(lambda: not flag.exists())
        return jobs.stop(name)

    with head(serves_jobs=True, num_cpus=1) as started:
        jobs = Jobs(started.webui_url, project)
        words = f"train slow_to_stop:Env --env-kwargs flag={flag} --steps 1e9 --epoch-steps 512 --workers 1"
        jobs.submit("first", words.split())
        (run,) = wait_for(lambda: list(Path.home().glob("corral-runs/*")))
        wait_for(lambda: list(run.glob("snapshots/best*")))
        (upload,) = Path.home().glob("ray/session_latest/runtime_resources/working_dir_files/*/")
        assert {address.is_loopback for address in listening_addresses()} == {True}

        output = stop_in_a_slow_step("first")
        assert f"the results go to {run}" in output
        assert "RAY_JOB_STOP_WAIT_TIME_S" in output
        assert events(run, "stop") == []  # Ray killed it first.
        wait_for(lambda: not upload.exists())

        advice = shlex.split(output[output.index("--runtime-env-json") :].partition("\n")[0])
        jobs.submit("second", ["resume", str(run)], *advice)
        (resumed,) = wait_for(lambda: events(run, "resume"))
        assert resumed["step"] > 0
        assert "RAY_JOB_STOP_WAIT_TIME_S" not in stop_in_a_slow_step("second")

    (stop,) = events(run, "stop")
    assert stop["cause"] == "SIGTERM" and stop["saved"]
    assert events(run, "incident") == []
    sys.path.insert(0, str(project))
    with corral.Training.resume(run) as training:
        assert training.run.step == stop["step"] > resumed["step"]


def test_a_run_in_the_folder_that_ray_deletes_is_warned_of(tmp_path, monkeypatch):
    upload = tmp_path / "runtime_resources/working_dir_files/_ray_pkg_0"
    upload.mkdir(parents=True)
    monkeypatch.chdir(upload)
    config = corral.Config(env="CartPole-v1", steps=1, backend="inline", out="run")
    with pytest.warns(corral.CorralWarning, match="_ray_pkg_0/run is in a job's working folder"):
        corral.train(config)
    with pytest.warns(corral.CorralWarning, match="results will be lost"):
        corral.resume("run", steps=5000)


@on_cluster
def test_an_empty_cluster_is_asked_for_nodes(folder):
    """The test plays the autoscaler: it reads the demand that Ray reports, and adds a node."""
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status

    def demand():
        groups = get_cluster_status(started.address).resource_demands.placement_group_demand
        return [one.bundle for group in groups for one in group.bundles_by_count]

    with head(num_cpus=0) as started:
        with (
            pytest.warns(corral.CorralWarning, match="has no CPU. Waiting"),
            pytest.raises(corral.PlacementError, match="still has no CPU"),
        ):
            corral.make_vec("CartPole-v1", backend="ray", start_timeout_s=0.5)
        wait_for(lambda: not demand())

        words = "spread CartPole-v1 --population 2 --groups 2 --steps 1 --out all"
        process = subprocess.Popen([sys.executable, "-m", "corral", *words.split()])
        wait_for(lambda: process.poll() is not None or len(demand()) == 2)
        assert demand() == [{"CPU": 1}] * 2
        started.add_node(num_cpus=2, **SMALL_NODE)
        wait_for(lambda: process.poll() is not None or len(list(folder.glob("all/logs/*"))) == 2)
        wait_for(lambda: process.poll() is not None or not ray.available_resources().get("CPU"))
        assert process.poll() is None, "The groups never reserved their CPUs."
        assert process.wait() == 0
    assert (folder / "all/report.html").exists()


@on_cluster
def test_under_uv_a_private_cluster_uploads_and_installs_nothing(folder):
    need_module("uv")
    import uv

    source = """if True:
        import json, os, corral, gymnasium
        def make():
            env = gymnasium.make("CartPole-v1")
            env.home = os.environ["HOME"]
            return env
        with corral.make_vec(make, backend="ray", start_timeout_s=30) as envs:
            import ray
            print(json.dumps([*envs.get_attr("home"), dict(ray.get_runtime_context().runtime_env)]))
    """
    command = [uv.find_uv_bin(), "run", "--no-project", "--python", sys.executable, "python", "-c", source]
    home, runtime_env = json.loads(subprocess.check_output(command).splitlines()[-1])
    assert runtime_env == {}
    assert home == os.environ["HOME"]
