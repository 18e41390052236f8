"""Workers are fresh interpreters that leave nothing behind, whatever the parent is or does."""

import ctypes.util
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from needs import missing, need_module
from toys import Counter, Sampled

import corral

VARIABLES = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}


def run_python(tmp_path, source, piped=False, **variables):
    (tmp_path / "script.py").write_text(source := textwrap.dedent(source))
    command = [sys.executable, "-" if piped else "script.py"]
    result = subprocess.run(
        command,
        input=source,
        cwd=tmp_path,
        env=VARIABLES | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize(
    "use", ["make_vec(make, 2, workers=2).reset()", "train(corral.Config(env=make, num_envs=2, workers=2))"]
)
def test_no_process_or_file_outlives_the_parent(number, use, tmp_path):
    source = f"""
        import os, subprocess, corral, toys

        class Stuck(toys.Counter):
            def reset(self, **_):
                subprocess.Popen(["sleep", "600"])
                subprocess.Popen(["sleep", "600"], start_new_session=True)
                with open("ready", "w") as pipe:
                    pipe.write("x")
                toys.fail("hang")

        make = Stuck
        corral.{use}
    """
    os.mkfifo(tmp_path / "ready")
    ready = os.open(tmp_path / "ready", os.O_RDWR)
    (tmp_path / "temporary").mkdir()
    variables = VARIABLES | {"TMPDIR": str(tmp_path / "temporary")}
    parent = subprocess.Popen([sys.executable, "-c", textwrap.dedent(source)], cwd=tmp_path, env=variables)
    assert os.read(ready, 1) + os.read(ready, 1) == b"xx"
    os.close(ready)
    family = psutil.Process(parent.pid).children(recursive=True)
    assert len(family) == 7  # The reaper, and two workers with two children each.
    named = [m.path for one in family for m in one.memory_maps() if m.path.startswith("/dev/shm")]
    parent.send_signal(number)
    _, alive = psutil.wait_procs(family, timeout=5)
    assert [one for one in alive if one.status() != psutil.STATUS_ZOMBIE] == []
    assert parent.wait(10) != 0
    assert named == list((tmp_path / "temporary").iterdir()) == []


def test_a_script_needs_no_main_guard(tmp_path):
    source = """
        import corral
        open("runs.txt", "a").write("ran\\n")
        corral.train(corral.Config(env="CartPole-v1", steps=2048, workers=2))
    """
    run_python(tmp_path, source)
    assert (tmp_path / "runs.txt").read_text() == "ran\n"


def test_code_typed_into_an_interpreter_works_twice(tmp_path):
    source = """
        import dataclasses, corral, toys

        @dataclasses.dataclass
        class Note:
            text: str

        class Typed(toys.Counter):
            def reset(self, **arguments):
                return super().reset(**arguments)[0], {"note": Note("hello")}

        for factory in (Typed, lambda: Typed(5)) * 2:
            with corral.make_vec(factory, 2) as envs:
                print(envs.reset()[1]["note"][1] == Note("hello"), envs.get_attr("length")[0])
    """
    assert run_python(tmp_path, source, piped=True).splitlines() == ["True 3", "True 5"] * 2


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_daemonic_child_can_have_workers_under_any_start_method(method, tmp_path):
    source = f"""
        import torch.multiprocessing as multiprocessing
        import corral

        def child():
            with corral.make_vec("CartPole-v1", 2) as envs:
                print(envs.reset()[0].shape, flush=True)

        if __name__ == "__main__":
            multiprocessing.set_start_method({method!r})
            with corral.make_vec("CartPole-v1", 3) as envs:
                process = multiprocessing.Process(target=child, daemon=True)
                process.start()
                process.join()
                print(envs.reset()[0].shape, envs.incidents, multiprocessing.get_start_method())
    """
    assert run_python(tmp_path, source).splitlines() == ["(2, 4)", f"(3, 4) [] {method}"]


def test_workers_render_after_the_parent_has_rendered(tmp_path):
    need_module("mujoco")
    if not ctypes.util.find_library("EGL_mesa"):
        missing("Mesa's EGL driver is not installed")
    source = """
        import corral, gymnasium
        arguments = dict(render_mode="rgb_array", width=48, height=48)
        own = gymnasium.make("InvertedPendulum-v5", **arguments)
        own.reset(seed=0)
        expected = own.render()
        with corral.make_vec("InvertedPendulum-v5", 2, workers=2, env_kwargs=arguments) as envs:
            envs.reset(seed=0)
            print(expected.any(), (envs.render()[0] == expected).all())
        own.close()
    """
    assert run_python(tmp_path, source, MUJOCO_GL="egl").split()[-2:] == ["True", "True"]


def test_no_env_is_built_in_the_parent_or_thrown_away(tmp_path):
    def logged():
        with (tmp_path / "pids").open("a") as log:
            print(os.getpid(), file=log)
        return Counter()

    corral.make_vec(logged, 4, workers=2).close()
    pids = (tmp_path / "pids").read_text().split()
    assert (len(pids), len(set(pids))) == (4, 2)
    assert str(os.getpid()) not in pids


def test_large_buffers_take_nothing_from_dev_shm():
    frame = spaces.Box(0, 255, (1024, 1024, 4), np.uint8)
    before = shutil.disk_usage("/dev/shm").used
    with corral.make_vec(lambda: Sampled(frame, spaces.Discrete(2)), 16, workers=2) as envs:
        assert envs.reset(seed=0)[0].nbytes == 64 << 20
        assert shutil.disk_usage("/dev/shm").used - before < 1 << 20


@pytest.mark.parametrize("wanted", [None, "2"])
def test_maths_libraries_get_one_thread_or_the_users_number(wanted, monkeypatch):
    class Reporting(Counter):
        def threads(self):
            import torch

            return torch.get_num_threads(), os.environ["OPENBLAS_NUM_THREADS"]

    for name in [name for name in os.environ if name.endswith("_NUM_THREADS")]:
        monkeypatch.delenv(name)
    if wanted:
        monkeypatch.setenv("OMP_NUM_THREADS", wanted)
    before = dict(os.environ)
    with corral.make_vec(Reporting) as envs:
        assert envs.call("threads") == ((int(wanted or 1), wanted or "1"),)
    assert dict(os.environ) == before


def test_output_goes_to_the_log_folder(tmp_path, capfd):
    with corral.make_vec(lambda: print("built") or Counter(), 2, workers=2, log_dir=tmp_path / "logs"):
        pass
    assert [file.read_text() for file in (tmp_path / "logs").iterdir()] == ["built\n"] * 2
    assert capfd.readouterr().out == ""


def test_an_envs_module_that_starts_workers_is_refused_in_the_worker(tmp_path, monkeypatch):
    source = """if True:
        import os, corral, gymnasium
        def make():
            return gymnasium.make("CartPole-v1")
        depth = os.environ["DEPTH"] = os.environ.get("DEPTH", "") + "x"
        if len(depth) < 3:  # So that this test ends even if nothing refuses.
            corral.make_vec("unguarded:make", 1)
    """
    (tmp_path / "unguarded.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(corral.CorralError, match="Importing unguarded starts Corral's workers"):
        corral.make_vec("unguarded:make", 1)


def test_workers_go_to_sleep_when_the_steps_stop():
    with corral.make_vec("CartPole-v1", 2, workers=2) as envs:
        envs.reset(seed=0)
        for _ in range(50):
            envs.step([0, 1])
        workers = [one for one in psutil.Process().children() if "start.py" in " ".join(one.cmdline())]
        assert len(workers) == 2
        deadline = time.monotonic() + 20
        while any(worker.status() != psutil.STATUS_SLEEPING for worker in workers):
            assert time.monotonic() < deadline
            time.sleep(0.01)
