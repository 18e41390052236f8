"""Seeds the process-wide generators of `random`, NumPy and torch, from which many envs draw."""

from __future__ import annotations

import importlib.util
import random
import sys
from importlib.machinery import ModuleSpec
from typing import Any, Callable, NamedTuple

import numpy as np

IMPORT, CONSTRUCTION, EPISODES = range(3)
"""What a seed is for. Each purpose gets a stream of its own."""

_WATCHED_REQUESTS = 100


class _Generator(NamedTuple):
    seed: Callable[[int], Any]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    fingerprint: Callable[[Any], Any]
    """A state as something that `==` can compare."""


def _loaded() -> dict[str, _Generator]:
    found = {
        "random": _Generator(random.seed, random.getstate, random.setstate, tuple),
        "numpy": _Generator(np.random.seed, np.random.get_state, np.random.set_state, _numpy_fingerprint),
    }
    torch: Any = sys.modules.get("torch")
    own = getattr(torch, "default_generator", None)
    if own is None:
        return found
    if torch.backends.cuda.is_built():  # Before the CPU's, whose seed it reads.
        found["cuda"] = _of_the_gpus(torch)
    found["torch"] = _Generator(own.manual_seed, own.get_state, own.set_state, _bytes_of)
    return found


def _of_the_gpus(torch: Any) -> _Generator:
    """All GPUs' generators as one. Until CUDA has started, their state is the seed that they will get."""
    cuda = torch.cuda

    def get_state() -> Any:
        return cuda.get_rng_state_all() if cuda.is_initialized() else torch.initial_seed()

    def set_state(state: Any) -> None:
        (cuda.manual_seed_all if isinstance(state, int) else cuda.set_rng_state_all)(state)

    def fingerprint(state: Any) -> Any:
        return state if isinstance(state, int) else [_bytes_of(one) for one in state]

    return _Generator(cuda.manual_seed_all, get_state, set_state, fingerprint)


def _bytes_of(state: Any) -> bytes:
    return state.numpy().tobytes()


def _numpy_fingerprint(state: Any) -> Any:
    return (state[1].tobytes(), *state[2:]) if isinstance(state, tuple) else repr(state)


def fingerprints() -> dict[str, Any]:
    """By library, a value that changes whenever something draws from its generator."""
    return {name: one.fingerprint(one.get_state()) for name, one in _loaded().items()}


def _seeds(purpose: int, numbers: tuple[int, ...]) -> dict[str, int]:
    """The three use one algorithm, so with one seed they would draw the same numbers."""
    words = np.random.SeedSequence(numbers, spawn_key=(purpose,)).generate_state(3).tolist()
    return dict(zip(("random", "numpy", "torch"), words), cuda=words[2])


class Generators:
    """The generators of a worker process, which belong to its envs. Run the envs' code inside `with`."""

    def __init__(self) -> None:
        self._torch_seed = 0
        self._is_finding = False

    def seed(self, purpose: int, *numbers: int) -> None:
        seeds = _seeds(purpose, numbers)
        random.seed(seeds["random"])
        np.random.seed(seeds["numpy"])
        self._torch_seed = seeds["torch"]
        if "torch" in sys.modules:
            sys.modules["torch"].manual_seed(self._torch_seed)
        elif self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        """As an import hook, seeds torch the moment that it has been imported."""
        if name != "torch" or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_seed(module: Any) -> None:
                execute(module)
                module.manual_seed(self._torch_seed)

            spec.loader.exec_module = execute_and_seed
        return spec

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


class BorrowedGenerators(Generators):
    """For envs in the user's own process: once seeded, they draw from states that are swapped in and out.

    A swap costs more than many a step. So after the first requests, it is kept up only for the generators
    that the envs have used.
    """

    def __init__(self) -> None:
        self._own: dict[str, Any] = {}
        """By library, the envs' states, while the user's are in place."""
        self._users: dict[str, Any] = {}
        """The user's states, while the envs' are in place."""
        self._used: set[str] = set()
        """The libraries from which the envs have drawn."""
        self._unchanged: dict[str, Any] = {}
        """The fingerprints that the generators keep unless an env draws. Empty if nobody is watching."""
        self._requests = 0

    def seed(self, purpose: int, *numbers: int) -> None:
        self._note_use()
        seeds = _seeds(purpose, numbers)
        for name, generator in _loaded().items():
            if name not in self._users:
                self._users[name] = generator.get_state()
            generator.seed(seeds[name])
        self._unchanged = fingerprints()

    def __enter__(self) -> None:
        if not self._own:
            return
        self._requests += 1
        is_watching = self._requests <= _WATCHED_REQUESTS
        for name, generator in _loaded().items() if is_watching or self._used else ():
            if name in self._own and (is_watching or name in self._used):
                self._users[name] = generator.get_state()
                generator.set_state(self._own[name])
        self._unchanged = fingerprints() if is_watching else {}

    def __exit__(self, *_: object) -> None:
        if not self._users:
            return
        self._note_use()
        generators = _loaded()
        for name in list(self._users):
            self._own[name] = generators[name].get_state()
            generators[name].set_state(self._users.pop(name))

    def _note_use(self) -> None:
        if self._unchanged:
            now = fingerprints()
            self._used.update(name for name, before in self._unchanged.items() if now[name] != before)
            self._unchanged = {}


def episode_seed(key: int, episode: int) -> int:
    """The seed of an env's episode. It has 31 bits, because some simulators keep their seed in a C int."""
    return int(np.random.SeedSequence([key, episode]).generate_state(1)[0]) >> 1


def own_seed(placement: dict[str, Any], env_index: int) -> int | None:
    """For a simulator that takes a seed when it is built. It has 31 bits, and differs from env to env."""
    seed = placement["seed"]
    return None if seed is None else _seeds(CONSTRUCTION, (seed, env_index))["numpy"] >> 1


def for_placement(placement: dict[str, Any]) -> Generators:
    return BorrowedGenerators() if placement["inline"] else Generators()
