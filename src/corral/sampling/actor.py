"""The entry object of an actor: a worker that holds a policy beside its envs, and collects whole fragments."""

from collections.abc import Mapping
from typing import Any

from corral.host import steps
from corral.host.envs import Host
from corral.host.shared import Arrays, map_arrays
from corral.sampling.collector import Collector, FinalInfos, PolicyFactory


class Actor(Host):
    def attach(self, fragment: Arrays, make_policy: PolicyFactory, rows: slice) -> None:  # type: ignore[override]
        layout = steps.step_layout(self.description["observation_space"], self.description["action_space"])
        # The episode counters are shared, so that a replacement goes on to new seeds.
        own = map_arrays(-1, layout, len(self.envs)) | {
            name: fragment[name] for name in ("seed_key", "episode")
        }
        super().attach(own, same_step=True, info_format="training")
        self._collector = Collector(_Embedded(self), fragment, make_policy(rows), self.progress)

    def collect(self, weights: Any, first_step: int, start: int, restart: bool) -> FinalInfos:
        self._collector.policy.load(weights)
        if restart:
            self._collector.restart()
        return self._collector.collect(first_step, start)


class _Embedded:
    """The actor's own envs, as the collector's `Simulators`."""

    def __init__(self, host: Host) -> None:
        self._host, self.arrays = host, host.arrays

    def reset(self) -> None:
        self.arrays["command"][:] = steps.RESET
        self._host.step(None, [{}] * len(self._host.envs))
        self.arrays["command"][:] = steps.STEP

    def step(self) -> Mapping[int, Mapping[str, float]]:
        reply = self._host.step()
        return reply["final_info"] if reply else {}
