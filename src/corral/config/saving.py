"""When a run is saved."""

from dataclasses import dataclass

from corral.config import values
from corral.config.settings import Settings, setting
from corral.errors import ConfigError

MODES = ("all", "last", "gap", "gap_overwrite", "gap_and_last", "none")


@dataclass(frozen=True, kw_only=True)
class SavingConfig(Settings):
    epoch_steps: int | None = setting(
        None,
        values.whole(1),
        "Steps per member in an epoch, which may end in a snapshot. Default: about 45 seconds.",
    )
    snapshot_mode: str = setting("last", values.choice(*MODES), f"Which epochs to keep: {', '.join(MODES)}.")
    snapshot_gap: int = setting(
        1, values.whole(1), "The gap modes save every epoch whose number this divides."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.snapshot_mode == "gap_overwrite" and self.snapshot_gap == 1:
            raise ConfigError(
                "snapshot_mode gap_overwrite needs a snapshot_gap above 1. With 1, use the mode last."
            )
        if "gap" not in self.snapshot_mode and self.snapshot_gap != 1:
            raise ConfigError(
                f"snapshot_gap has no effect in the mode {self.snapshot_mode}. Choose a gap mode."
            )
