"""Runs the doctor, and pastes its fixes into a real shell."""

import json
import os
import subprocess


def doctor(cli, *arguments, status=0, **variables):
    return json.loads(cli("doctor", "--json", *arguments, status=status, variables=variables).stdout)


def causes(report, severity):
    return " ".join(one["cause"] for one in report["findings"] if one["severity"] == severity)


def paste(lines, command, **variables):
    """What the command prints after these lines. It has to succeed."""
    script = "\n".join([*lines, '"$@"'])
    return subprocess.check_output(
        ["sh", "-c", script, "sh", *command], env={**os.environ, **variables}, text=True
    )
