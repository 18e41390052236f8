"""`Training`: the one loop, for every algorithm, which the user can steer. `train` and `resume` run it to its end."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from corral import storage
from corral.algorithms.config import Config
from corral.collection.env_calls import EnvCall
from corral.config.literals import from_literal
from corral.config.population import checked_member
from corral.errors import ConfigError, warn
from corral.interrupts import Interrupts
from corral.learning.clock import Stopwatch
from corral.pbt.selector import Selector
from corral.policy.loaded import Policy
from corral.policy.trained import Trained
from corral.pool.incident import Incident
from corral.pool.supervisor import warn_of_incident
from corral.runs.commands import warn_of_finished
from corral.runs.folder import group_names
from corral.terminal import forgiving_output
from corral.training import notebook, resuming, steering
from corral.training.building import build
from corral.training.ending import Ending
from corral.training.evaluation.evaluator import Evaluation
from corral.training.observers.advance import Advance
from corral.training.observers.cautions import Cautions
from corral.training.observers.journal import Journal
from corral.training.observers.live_evaluation import LiveEvaluation
from corral.training.observers.videos import Videos
from corral.training.repeating import FinishedUnsaved
from corral.training.run import Run
from corral.training.saving import Saver
from corral.training.starting import RunStart, begin, begin_again, require_config
from corral.training.trackers.sending import Trackers, require_clients
from corral.training.trainer import Observer, Trainer

OnProgress = Callable[[Run], None] | None


class Training:
    """A run in progress. Enter it with `with`, and iterate over it to train: it yields a `Run` for each row of metrics.

    Leaving the block in any way saves the run and closes its simulators. If the config's `out` holds a run that the
    same settings and code began, it goes on with that one.
    """

    state: dict[str, Any]
    """The user's own data. Snapshots keep it, and a resumed run has it back."""
    _trainer: Trainer | None = None
    _last_run: Run | None = None
    """Where the run stood when its `with` block was left."""
    _chosen_before: int | None = None
    """The best member of a run that was found finished."""
    _stack: contextlib.ExitStack | None = None
    """What is to be closed. It is set only within the `with` block."""

    def __init__(self, config: Config, *, trust: bool = False) -> None:
        require_config(config, "Training")
        self._prepare(functools.partial(begin, config, trust))

    @classmethod
    def resume(
        cls, folder: str | Path, *, snapshot: str | int | None = None, trust: bool = False, **settings: Any
    ) -> Self:
        """Go on from a run's newest sound snapshot, or the one given. `settings` may change `steps`, or how it runs."""
        training = cls.__new__(cls)
        training._prepare(
            functools.partial(begin_again, resuming.open_run(folder, settings), snapshot, settings, trust)
        )
        return training

    @property
    def config(self) -> Config:
        """The run's settings, with every default decided."""
        return self._entered().config

    @property
    def run(self) -> Run:
        """Where the run stands."""
        self._entered()
        run, choice = self._last_run or self._journal.standing(), self._ending.choice
        chosen = choice.best_member if choice and choice.earlier else self._chosen_before
        return run if chosen is None else dataclasses.replace(run, best_member=chosen)

    def __iter__(self) -> Iterator[Run]:
        self._open()
        # A signal waits for the end of the user's turn, so that no snapshot has half of what they do in it.
        with self._interrupts.held():
            while run := next(self._rows, None):
                yield run

    def set(self, *, member: int | None = None, **settings: Any) -> None:
        """Change settings in which members may differ, such as `learning_rate`, for one member or for all."""
        trainer = self._open()
        if not trainer.population.is_whole:
            raise ConfigError("An error cut an update short, so this run cannot be changed. Resume it.")
        changes = steering.settings_by_member(trainer.learner, settings, member)
        with self._revising(), trainer.population.changing(), trainer.rollouts.following_settings():
            trainer.population.set(changes)

    def call(self, method: str, /, *arguments: Any, member: int | None = None, **keywords: Any) -> list[Any]:
        """Call a method of every training env, or of one member's, and return each env's result.

        The call is made again on envs that are built after a crash or a resume.
        """
        trainer = self._open()
        if not isinstance(method, str):
            raise ConfigError(f"call takes the name of the env's method, not {method!r}.")
        if self._has_failed:
            raise ConfigError("This run has stopped on an error, so its envs cannot be called. Resume it.")
        if member is not None:
            member = checked_member(member, trainer.config.population)
        with self._revising():
            return trainer.rollouts.call(EnvCall.of(method, arguments, keywords, member))

    def log(self, **values: Any) -> None:
        """Add numbers to the present row of metrics: one for all members, or one for each."""
        if metrics := steering.as_metrics(values, self._open().config.population):
            with self._interrupts.held():
                self._journal.add_users(metrics)

    def policy(self, member: int | None = None, *, agent: str | None = None) -> Policy:
        """A copy of the best member's policy as it is now, or of the one given. In a game, that of an `agent`."""
        trainer = self._entered()
        member = self._sound_member(member)
        learner = trainer.learner
        weights = learner.weights(trainer.population.fragments)
        return Policy(Trained.of_member(learner.policy, weights, learner.read_state(), member, agent), member)

    def evaluate(
        self, episodes: int = 10, *, member: int | None = None, deterministic: bool = True, **settings: Any
    ) -> Evaluation:
        """Score that policy on separate envs, which no `call` reaches. `settings` are those of `corral.evaluate`."""
        self._open()
        return self._evaluation.on_request(episodes, self._sound_member(member), deterministic, settings)

    def save(self, *, keep: bool = True) -> Path:
        """Write a snapshot now, and return its folder. Unless `keep` is false, newer ones never replace it."""
        if not self._open().population.is_whole:
            raise ConfigError("An error cut an update short, so this run cannot be saved. Resume it.")
        with self._interrupts.held():
            self._keep_state()
            return self._saver.save_on_request(keep)

    def stop(self) -> None:
        """End the loop after this row."""
        self._is_stopping = True

    def __enter__(self) -> Self:
        if self._trainer:
            raise ConfigError(
                "A Training runs once. To go on with its run, use corral.Training.resume(folder)."
            )
        self._stopwatch = Stopwatch()
        with contextlib.ExitStack() as stack:
            stack.enter_context(forgiving_output())
            stack.enter_context(self._interrupts)
            self._notebook = stack.enter_context(notebook.Progress())
            self._start(stack.enter_context(self._begin(self._interrupts)), stack)
            self._notebook.show(self.run)
            stack.enter_context(self._interrupts.interruptible())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        stack, self._stack = self._stack, None
        assert stack is not None
        stack.callback(self._note_last_run)
        stack.__exit__(*error)

    def _note_last_run(self) -> None:
        self._last_run = self._journal.standing()

    def _prepare(self, start: Callable[[Interrupts], contextlib.AbstractContextManager[RunStart]]) -> None:
        self._begin = start
        self._interrupts = Interrupts()
        self._is_stopping = False
        self._has_failed = False

    def _start(self, run_start: RunStart, stack: contextlib.ExitStack) -> None:
        """Build the trainer and its observers. `stack` takes what must be closed."""
        folder = run_start.folder
        stack.callback(run_start.note_end)

        def on_incident(incident: Incident, replacing: bool) -> None:
            folder.record_incident(incident, self._trainer.step if self._trainer else 0, replacing)
            warn_of_incident(incident, replacing)

        with self._interrupts.interruptible():
            require_clients(run_start.config.log_to)
            callbacks = [steering.find_callback(source) for source in run_start.config.callbacks]
            trainer = stack.enter_context(build(run_start.config, run_start.origin, folder.logs, on_incident))
            self._trainer = trainer
            run_start.check_env(trainer)
            cautions = Cautions(trainer)
            self._saver = Saver(folder.snapshots, trainer, run_start.origin.resumed)
            self._evaluation = stack.enter_context(LiveEvaluation(trainer, on_incident, self._interrupts))
            self._videos = stack.enter_context(Videos(folder, trainer, on_incident, self._interrupts))
        self.state = from_literal(self._saver.user_state)
        assumed = run_start.assumptions(trainer)
        was_finished = run_start.finds_it_finished(trainer)
        if was_finished:
            warn_of_finished(folder.path, trainer.step)
            self._chosen_before = folder.snapshots.open().best_member
        else:
            run_start.record(trainer, self._saver, assumed)
        trackers = stack.enter_context(Trackers(folder, trainer.config))  # The run is saved before it waits.
        self._ending = stack.enter_context(
            Ending(folder, trainer, self._saver, self._interrupts, was_finished)
        )
        stack.push(self._keep_state_at_exit)

        if not was_finished:
            with self._interrupts.interruptible():
                trackers.start()

        self._journal = Journal(folder, trainer, assumed, trackers)
        self._selector = Selector(trainer.population, trainer.rollouts, folder.record_event)
        if not (self._saver.unlogged or was_finished):
            self._selector.act()  # A round is still due if the run had ended on it.
        observers: list[Observer] = [self._saver.observations.observe, cautions.check, self._log]
        self._rows = self._train(trainer, observers, callbacks)

    def _log(self, update: Advance) -> None:
        """Evaluate, film, write the row and select, as far as each is due.

        A signal may cut the first two short. Nothing is logged before them, so that a resumed run can do it all again.
        """
        self._saver.unlogged = update
        evaluated = self._evaluation.if_due(update)
        self._videos.if_due(update)
        self._saver.unlogged = None
        self._journal.add_evaluation(evaluated)
        self._saver.add_evaluation(evaluated)
        self._journal.record(update)
        self._selector.act()

    def _train(self, trainer: Trainer, observers: list[Observer], callbacks: list[Callable]) -> Iterator[Run]:
        while (self._saver.unlogged or not trainer.population.is_finished) and not self._is_stopping:
            self._has_failed = True  # Until the update is through.
            if self._saver.unlogged:
                self._saver.is_revised = True
                self._log(self._saver.unlogged)
            else:
                trainer.advance(observers, self._interrupts, self._stopwatch)
            self._has_failed = False
            if self._journal.has_row:
                run = self._journal.standing()
                self._notebook.show(run)
                for callback in callbacks:
                    callback(self, run)
                yield run
                self._keep_state()
            self._saver.after_update(self._journal.has_row)
        self._ending.conclude()

    @contextlib.contextmanager
    def _revising(self) -> Iterator[None]:
        with self._interrupts.held():
            self._saver.is_revised = True
            yield

    def _keep_state(self) -> None:
        text = steering.state_as_text(self.state)
        self._saver.is_revised |= text != self._saver.user_state
        self._saver.user_state = text

    def _keep_state_at_exit(self, kind: object, *_: object) -> None:
        """A state that cannot be kept does not hide another error. The run is then saved with the last that could."""
        with contextlib.suppress(ConfigError) if kind else contextlib.nullcontext():
            self._keep_state()

    def _sound_member(self, member: int | None) -> int:
        trainer = self._entered()
        if member is None:
            member = trainer.population.best_member()
        member = checked_member(member, trainer.config.population)
        if trainer.learner.diverged()[member]:
            raise ConfigError(f"Member {member} has diverged, so it has no policy.")
        return member

    def _entered(self) -> Trainer:
        if self._trainer is None:
            raise ConfigError(
                "This Training has not begun. Write: with corral.Training(config) as training: ..."
            )
        return self._trainer

    def _open(self) -> Trainer:
        trainer = self._entered()
        if self._stack is None:
            raise ConfigError("This Training has ended. Do this inside its with block, or resume the run.")
        return trainer


def train(config: Config, on_progress: OnProgress = None, *, trust: bool = False) -> Run:
    """Train for the config's `steps` or `minutes`, and return where the run ended.

    The same call again goes on with the run in `config.out`, or only warns if that is finished.
    `on_progress` is called once before the first step, and then after every row of metrics.
    """
    require_config(config, "train")
    return _run_to_end(Training(config, trust=trust), on_progress)


def resume(
    folder: str | Path,
    *,
    snapshot: str | int | None = None,
    on_progress: OnProgress = None,
    trust: bool = False,
    **settings: Any,
) -> Run:
    """Go on from a run's newest sound snapshot, or the one given. `settings` may change `steps`, or how it runs.

    A spread population gives only the last `Run`, which is that of the group with the best member.
    """
    if group_names(folder):
        from corral.training.spreading import resume_spread  # Other runs start sooner without it.

        chosen = {} if snapshot is None else {"snapshot": snapshot}
        run = resume_spread(storage.real_path(storage.given_path("folder", folder)), chosen | settings, trust)
        if on_progress:
            on_progress(run)
        return run
    return _run_to_end(Training.resume(folder, snapshot=snapshot, trust=trust, **settings), on_progress)


def _run_to_end(training: Training, on_progress: OnProgress) -> Run:
    if on_progress is not None and not callable(on_progress):
        raise ConfigError(
            f"on_progress is {on_progress!r}. Pass a function that takes a Run, or leave it out."
        )
    report = on_progress or (lambda _: None)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(training)
        except FinishedUnsaved as finished:
            warn(str(finished))
            return finished.run
        report(training.run)
        for run in training:
            report(run)
    return training.run
