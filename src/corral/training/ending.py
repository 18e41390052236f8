"""However a run ends, saves it if its state is whole, and logs the true cause."""

import contextlib
from typing import Self

from corral.config.algorithms import ReplayConfig
from corral.errors import ConfigError, CorralError, SimulatorError, SnapshotError, warn
from corral.host.envs import masking
from corral.interrupts import Interrupts, SecondInterrupt, Stop, time_limit
from corral.runs.choice import Choice
from corral.runs.commands import resuming_line
from corral.runs.folder import RunFolder
from corral.training.play_off import play_off
from corral.training.saving import Saver
from corral.training.trainer import Trainer

_MOST_CHARACTERS_LOGGED = 2000
_HURRIED_PLAY_OFF_S = 3.0
"""How long a run that is stopped by a signal or an error may take to choose its policy, once it is saved."""


class Ending:
    """Enter it around the loop."""

    def __init__(
        self, folder: RunFolder, trainer: Trainer, saver: Saver, interrupts: Interrupts, is_logged: bool
    ) -> None:
        """`is_logged` is true for a run that had finished before this process opened it."""
        self.choice: Choice | None = None
        """The outcome of the play-off, if one was held."""
        self._interrupts = interrupts
        self._folder = folder
        self._trainer = trainer
        self._saver = saver
        self._is_logged = is_logged

    def conclude(self) -> None:
        """For a run that has reached its last step, or that the user stops."""
        trainer = self._trainer
        is_saved = self._may_save()
        if is_saved and (self._saver.is_revised or not self._is_logged):
            self._saver.save_now()
        if self._is_logged:
            return
        self._is_logged = True
        if trainer.population.is_finished:
            self._folder.record_event("finish", trainer.step)
        else:
            self._folder.record_event("stop", trainer.step, cause="request", message="", saved=is_saved)
        self._warn_if_warming_up()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, reason: BaseException | None, _traceback: object) -> None:
        if reason is None:
            self.conclude()
            self._choose_policies(self._interrupts.interruptible())
            return
        if self._folder.is_deleted:
            reason.add_note(f"{self._folder.path} was deleted while the run went on, so nothing is saved.")
            return
        if self._is_logged:  # The error is from the user's code after the loop.
            if self._saver.is_revised:
                self._save(reason)
        else:
            self._log_stop(reason, self._save(reason))
        if not isinstance(reason, SecondInterrupt):
            with contextlib.suppress(KeyboardInterrupt):
                self._choose_policies(time_limit(_HURRIED_PLAY_OFF_S))

    def _choose_policies(self, limit: contextlib.AbstractContextManager[None]) -> None:
        """Of a run that has diverged, the newest policies are those of its last snapshot."""
        if not self._may_save():
            return
        if self._trainer.learner.diverged().all():
            with self._saver.at_last_snapshot() as step:
                self._hold_play_off(step, limit)
        else:
            self._hold_play_off(self._trainer.step, limit)

    def _hold_play_off(self, step: int, limit: contextlib.AbstractContextManager[None]) -> None:
        """For the snapshot of a step, if a member may have become worse. Without one, the newest policy stands."""
        trainer, candidates = self._trainer, self._saver.candidates
        rivals = candidates.rivals(before=step)
        if not (rivals and self._saver.awaits_choice(step)):
            return
        cause = "its envs have stopped"
        try:
            if not trainer.source.pool.closed:
                cause = "the run had to stop quickly"
                with limit:
                    self.choice = play_off(trainer, step, rivals, candidates.lowest)
                self._saver.add_choice(step, self.choice)
        except CorralError as error:
            self.choice, cause = None, f"of an error: {error}"
        finally:
            if self.choice is None:
                member = min(rivals)
                warn(
                    f"Member {member} seems to have become worse since step {rivals[member][0].step:,}. "
                    f"Its newest policy is handed over untested, because {cause.rstrip('.')}. "
                    "For an earlier one, use --snapshot best."
                )
        for member, (policy_step, why) in self.choice.earlier.items() if self.choice else ():
            self._folder.record_event(
                "chosen", trainer.step, member=member, policy_step=policy_step, reason=why
            )
            whose = f"For member {member}, load" if trainer.config.population > 1 else "Load"
            warn(
                f"{why} {whose}, eval, export and init take the earlier one. --snapshot last gives the newest."
            )

    def _log_stop(self, reason: BaseException, saved: bool) -> None:
        cause = reason.name if isinstance(reason, Stop | SecondInterrupt) else type(reason).__name__
        message = str(reason)[:_MOST_CHARACTERS_LOGGED]
        with contextlib.suppress(SnapshotError):  # A full disk must not hide the reason.
            self._folder.record_event("stop", self._trainer.step, cause=cause, message=message, saved=saved)

    def _warn_if_warming_up(self) -> None:
        config, step = self._trainer.config, self._trainer.step
        algorithm, stored = config.algorithm, step * config.members_per_replay
        if isinstance(algorithm, ReplayConfig) and 0 < stored <= algorithm.warm_up_steps:
            warn(
                f"The run ended at step {step:,}, inside its warm-up of {algorithm.warm_up_steps:,} steps, so it has "
                f"learned nothing. Train for longer, or lower {algorithm.prefix}warm_up_steps."
            )

    def _may_save(self) -> bool:
        return self._saver.is_on and self._trainer.population.is_whole

    def _save(self, reason: BaseException) -> bool:
        """Returns whether it did, and adds to `reason` what the user can do next."""
        trainer = self._trainer
        if isinstance(reason, SecondInterrupt):
            return False
        has_diverged = trainer.learner.diverged().all()
        if has_diverged or not self._may_save():
            with contextlib.suppress(SnapshotError, RuntimeError):  # The error in hand is the one to report.
                self._saver.save_best()
            if has_diverged and self._saver.is_on:
                reason.add_note(self._folder.snapshots.advice_after_divergence())
            return False
        if isinstance(reason, ConfigError) and trainer.step == 0:  # A resumed run would be refused again.
            reason.add_note(
                f"Nothing was learned. For another try, remove {self._folder.path} or choose another out."
            )
            return False
        try:
            self._saver.save_now()
        except SnapshotError as problem:
            reason.add_note(f"Step {trainer.step:,} could not be saved. {problem}")
            return False
        except RuntimeError as problem:
            if trainer.learner.engine.device == "cpu":
                raise
            # After a CUDA error nothing can be read from the GPU any more.
            reason.add_note(
                f"Step {trainer.step:,} could not be saved from the GPU ({problem}). The last snapshot stands."
            )
            return False
        reason.add_note(f"Saved at step {trainer.step:,}. {self._way_on(reason)}")
        return True

    def _way_on(self, reason: BaseException) -> str:
        command = resuming_line(self._folder.path)
        told = [*self._trainer.source.pool.warned_topics, str(reason)]
        ignores_mask = any(masking.UNUSED in text for text in told)
        if ignores_mask and isinstance(reason, SimulatorError):
            return (
                "This run ignores the env's action mask, and would again if resumed. If the env fails on an "
                f"illegal action, start a new run with --action-mask. If not, go on with: {command}"
            )
        return f"To go on: {command}"
