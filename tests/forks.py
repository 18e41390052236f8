"""Runs Python commands in forks of a process that has Corral imported, since imports take most of a short one's time.

A fork has its own folder, variables and output, and ends as Python does. Its workers are fresh interpreters.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import types
from pathlib import Path

TESTS = Path(__file__).parent
_READ_AT_THE_START = ("PYTHON", "LD_PRELOAD", "OMP_", "OPENBLAS_", "MKL_", "LC_", "LANG")


def with_test_envs(variables):
    search_path = [str(TESTS), str(TESTS.parent / "examples"), *filter(None, [variables.get("PYTHONPATH")])]
    return {**variables, "PYTHONPATH": os.pathsep.join(search_path)}


class ForkServer:
    def __init__(self, modules, variables):
        self._variables = variables
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, *modules],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, words, folder, variables, timeout_s):
        """As `run_afresh`, to which it falls back if the variables would have made Python start differently."""
        if _at_the_start(variables) != _at_the_start(self._variables):
            return run_afresh(words, folder, variables, timeout_s)
        with tempfile.TemporaryDirectory() as scratch:
            outputs = [f"{scratch}/stdout", f"{scratch}/stderr"]
            request = [words, str(folder), variables, timeout_s, outputs]
            print(json.dumps(request), file=self._process.stdin, flush=True)
            status = int(self._process.stdout.readline())
            return subprocess.CompletedProcess(words, status, *(Path(file).read_text() for file in outputs))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()


def run_afresh(words, folder, variables, timeout_s):
    """Run `python WORDS` to its end, and return its status and output."""
    command = [sys.executable, *words]
    return subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, timeout=timeout_s
    )


def _at_the_start(variables):
    """Importing OpenCV adds a folder of its own to the loader's path. That does not count."""
    folders = [one for one in variables.get("LD_LIBRARY_PATH", "").split(":") if one and "/cv2/" not in one]
    return folders, {name: value for name, value in variables.items() if name.startswith(_READ_AT_THE_START)}


def _serve():
    """Returns only in a fork, with the request that it is to carry out."""
    with contextlib.redirect_stdout(sys.stderr):
        for module in sys.argv[1:]:
            importlib.import_module(module)
    gc.freeze()
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    sys.exit()


def _carry_out(words, folder, variables, timeout_s, outputs):
    signal.alarm(timeout_s)
    for descriptor, (file, mode) in enumerate(zip([os.devnull, *outputs], "rww", strict=True)):
        with Path(file).open(mode) as stream:
            os.dup2(stream.fileno(), descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.modules["numpy"].random.seed()
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    match words:
        case ["-m", module, *arguments]:
            sys.argv[:] = ["-m", *arguments]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", source]:
            sys.argv[:] = ["-c"]
            sys.path.insert(0, "")
            exec(source, vars(main))
        case [script, *_]:
            sys.argv[:] = words
            sys.path.insert(0, str(Path(script).parent))
            main.__file__ = script
            exec(compile(Path(script).read_text(), script, "exec"), vars(main))


if __name__ == "__main__":
    _carry_out(*_serve())
