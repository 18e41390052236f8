"""`doctor`: the check-up from Python."""

from typing import Any

from corral.diagnosis.checkup import DoctorConfig, check_up
from corral.diagnosis.text import as_text


class CheckUp(dict[str, Any]):
    """What `corral doctor --json` gives, such as `healthy`. Printed, it is the command's text."""

    def __repr__(self) -> str:
        return as_text(self)


def doctor(env: Any = None, **settings: Any) -> CheckUp:
    """Check the machine's GPUs and drivers, and with an `env`, run it and check it against its contract.

    `settings` are the flags of `corral doctor`, such as `render=True`, or `command=["python", "train.py"]`.
    """
    return CheckUp(check_up(DoctorConfig.from_mapping({"env": env, **settings}), announce=lambda _: None))
