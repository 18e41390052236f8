"""Corral as clusters start it: as a Ray job, under `uv run`, and where no node is up yet."""

import ipaddress
import os
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from on_cluster import SMALL_NODE, head, on_cluster
from pbt_envs import events

import corral
from corral import cli
from corral.runs.folder import RunFolder

UV_RUN_PYTHON = ["uv", "run", "--no-project", "--python", sys.executable, "python"]
UPLOADS = "*/session_latest/runtime_resources/working_dir_files/*/"
"""Where each node unpacks working folders, below the test's home folder."""
OWN_ENV = """
import os, gymnasium

def make():
    assert os.environ["HOME"] == {home!r}
    return gymnasium.make("CartPole-v1")
"""


def wait_for(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def new_project(folder):
    """A folder with the env `own:make`, and with the results of an earlier run."""
    project = folder / "project"
    (project / "runs").mkdir(parents=True)
    (project / "runs/earlier").touch()
    (project / "own.py").write_text(OWN_ENV.format(home=os.environ["HOME"]))
    return project


def put_uv_on_the_path():
    import uv

    os.environ["PATH"] = f"{Path(uv.find_uv_bin()).parent}{os.pathsep}{os.environ['PATH']}"


def listening_addresses():
    processes = {one.pid for one in psutil.Process().children(recursive=True)}
    listening = [one for one in psutil.net_connections() if one.status == "LISTEN" and one.pid in processes]
    return {ipaddress.ip_address(one.laddr.ip.removeprefix("::ffff:")) for one in listening}


class Job:
    """A `corral` command, submitted with `ray job submit`."""

    def __init__(self, server, name, words, options):
        from ray.job_submission import JobSubmissionClient

        self._address = f"http://{server}"
        self._client = JobSubmissionClient(self._address)
        self._name = name
        self._command = [sys.executable, "-m", "corral", *words]
        self._ray_job("submit", "--submission-id", name, *options, "--", *self._command)

    def output(self):
        return self._client.get_job_logs(self._name)

    def has_ended(self):
        return self._client.get_job_status(self._name).is_terminal()

    def wait_for(self, condition):
        wait_for(lambda: condition() or self.has_ended())
        assert not self.has_ended(), self.output()
        return condition()

    def freeze_and_stop(self):
        """Returns the frozen process, which is to Ray as one that takes long to save."""
        processes = psutil.process_iter(["cmdline", "environ"])
        (process,) = [
            one
            for one in processes
            if one.info["cmdline"] == self._command and one.info["environ"]["HOME"] == os.environ["HOME"]
        ]
        process.suspend()
        self._ray_job("stop", self._name)
        return process

    def _ray_job(self, verb, *words):
        command = [sys.executable, "-m", "ray.scripts.scripts", "job", verb]
        subprocess.run([*command, "--address", self._address, "--no-wait", *words], check=True)


def check_an_empty_cluster_is_asked_for_nodes(started, folder):
    """The test plays the autoscaler: it reads the demand that Ray reports, and adds a node."""
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status

    def demand():
        groups = get_cluster_status(started.address).resource_demands.placement_group_demand
        return [one.bundle for group in groups for one in group.bundles_by_count]

    with (
        pytest.warns(corral.CorralWarning, match="has no CPU. Waiting"),
        pytest.raises(corral.PlacementError, match="still has no CPU"),
    ):
        corral.make_vec("CartPole-v1", backend="ray", start_timeout_s=0.5)
    wait_for(lambda: not demand())

    words = "spread CartPole-v1 --population 2 --groups 2 --steps 1 --start-timeout-s 120 --out all"
    with ThreadPoolExecutor() as threads:
        status = threads.submit(cli.main, words.split())
        wait_for(lambda: status.done() or len(demand()) == 2)
        assert demand() == [{"CPU": 1}] * 2
        # Nodes that share a temporary folder unpack a job's upload over each other.
        started.add_node(num_cpus=2, temp_dir=str(Path.home() / "new"), **SMALL_NODE)
        wait_for(lambda: status.done() or len(list(folder.glob("all/logs/*"))) == 2)
        wait_for(lambda: status.done() or not ray.available_resources().get("CPU"))
        assert not status.done(), "The groups never reserved their CPUs."
        assert status.result() == 0
    assert (folder / "all/report.html").exists()


def check_a_job_keeps_its_results_through_each_kind_of_stop(server, project):
    words = "train own:make --steps 1e9 --epoch-steps 512 --workers 1"
    first = Job(server, "first", words.split(), ["--working-dir", project])
    (run,) = first.wait_for(lambda: list(Path.home().glob("corral-runs/*")))
    first.wait_for(lambda: list(run.glob("snapshots/best*")))
    assert list(Path.home().glob(UPLOADS))
    assert {address.is_loopback for address in listening_addresses()} == {True}

    first.freeze_and_stop()
    wait_for(first.has_ended)
    assert events(run, "stop") == []  # Ray killed it first.
    wait_for(lambda: not list(Path.home().glob(UPLOADS)))
    output = first.output()
    assert f"the results go to {run}" in output

    advice = shlex.split(output[output.index("--runtime-env-json") :].partition("\n")[0])
    words = f"resume {run} --backend ray"
    second = Job(server, "second", words.split(), ["--working-dir", project, *advice])
    (resumed,) = second.wait_for(lambda: events(run, "resume"))
    assert resumed["step"] > 0
    process = second.freeze_and_stop()
    time.sleep(3.5)  # Longer than Ray waits by default.
    process.resume()
    wait_for(second.has_ended)
    assert "RAY_JOB_STOP_WAIT_TIME_S" not in second.output()
    (stop,) = events(run, "stop")
    assert stop["cause"] == "SIGTERM" and stop["saved"]
    assert RunFolder.open(run).snapshots.open().step == stop["step"]
    assert events(run, "incident") == []


def check_uv_uploads_no_results(project):
    source = f"""if True:
        import corral, pathlib
        with corral.make_vec("own:make", backend="ray"):
            uploaded = [path.name for path in pathlib.Path.home().glob("{UPLOADS}*")]
        assert "own.py" in uploaded and "runs" not in uploaded, uploaded
    """
    subprocess.run([*UV_RUN_PYTHON, "-c", source], cwd=project, check=True)


@on_cluster(needs=("aiohttp", "uv"))
def test_an_empty_cluster_grows_and_then_serves_uv_and_jobs(folder):
    put_uv_on_the_path()
    project = new_project(folder)
    os.environ["RAY_RUNTIME_ENV_WORKING_DIR_CACHE_SIZE_GB"] = "0"  # Ray then deletes an upload after its job.
    with head(serves_jobs=True, num_cpus=0) as started:
        check_an_empty_cluster_is_asked_for_nodes(started, folder)
        check_uv_uploads_no_results(project)
        check_a_job_keeps_its_results_through_each_kind_of_stop(started.webui_url, project)


@on_cluster(needs=("uv",))
def test_without_a_cluster_a_private_one_is_started_and_ended_even_under_uv(folder):
    put_uv_on_the_path()
    project = new_project(folder)
    words = "-m corral train own:make --backend ray --workers 1 --steps 4096 --out run"
    subprocess.run([*UV_RUN_PYTHON, *words.split()], cwd=project, check=True)
    assert events(project / "run", "start")[0]["workers"][0]["node"]
    assert (Path.home() / "ray/session_latest").exists()
    assert list(Path.home().glob(UPLOADS)) == []
    left = [one for one in psutil.process_iter(["cwd"]) if one.info["cwd"] == str(project)]
    assert not psutil.wait_procs(left, 20)[1]


def test_a_run_in_the_folder_that_ray_deletes_is_refused(tmp_path, monkeypatch):
    upload = tmp_path / "runtime_resources/working_dir_files/_ray_pkg_0"
    upload.mkdir(parents=True)
    monkeypatch.chdir(upload)
    small = {"env": "CartPole-v1", "steps": 1, "backend": "inline"}
    with pytest.raises(corral.ConfigError, match="_ray_pkg_0/run is in a job's working folder"):
        corral.train(corral.Config(out="run", **small))
    assert list(upload.iterdir()) == []
    corral.train(corral.Config(out=tmp_path / "run", **small)).folder.rename("run")
    with pytest.raises(corral.ConfigError, match="results would be lost"):
        corral.resume("run", steps=5000)
