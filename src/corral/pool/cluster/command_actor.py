"""The Ray actor that runs one `corral` command on its node, for as long as its owner lives."""

import os
import socket
import sys
from collections.abc import Mapping
from pathlib import Path

from corral.pool.cluster.node_actor import NodeActor


class CommandActor(NodeActor):
    def start(self, words: list[str], log_file: Path, keyring: Mapping[str, str]) -> str | None:
        """Returns what is wrong, if it cannot. The log is made beforehand, to show that its folder is shared."""
        if not log_file.exists():
            return f"{socket.gethostname()} does not see {log_file.parent.parent}."
        # The command looks for the user's modules in the current folder by itself.
        folders = [folder for folder in self._module_folders if Path(folder) != Path.cwd()]
        search_path = [*folders, *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = {**os.environ, **keyring, "PYTHONPATH": os.pathsep.join(search_path)}
        with log_file.open("ab") as log:
            command = [sys.executable, "-m", "corral", *words]
            self._process = self._warden.start(command, variables, stdout=log, stderr=log)
        return None

    def status(self) -> int | None:
        """The command's exit status, once it has one."""
        return self._process.poll()

    def interrupt(self, patience_s: float) -> None:
        self._process.terminate()
        self._process.wait(patience_s)
