"""A run that is ready to go."""

from dataclasses import dataclass
from pathlib import Path

from swiftrl.commands import failures
from swiftrl.commands.memory_estimate import MemoryEstimate, explaining_memory
from swiftrl.commands.report import report_on_finished
from swiftrl.console import is_first_rank, notice, say
from swiftrl.data.splits import Splits
from swiftrl.distributed import collectives
from swiftrl.options.options import Options
from swiftrl.runs import lock
from swiftrl.runs.advice import TITLES
from swiftrl.runs.folder import FINISHED, RunFolder
from swiftrl.runs.signals import handling, stopping_signals
from swiftrl.train.trainer import StepMixin


@dataclass(frozen=True)
class Run:
    options: Options
    splits: Splits
    folder: RunFolder
    trainer: StepMixin
    forecast: MemoryEstimate | None

    def train(self) -> None:
        options, trainer = self.options, self.trainer
        failures.watchdog.doing = self._doing
        try:
            with handling(trainer.stop_request, stopping_signals()):
                with explaining_memory(self.forecast, self._doing):
                    trainer.train(resume_from_checkpoint=options.resume_from_checkpoint)
                self._finish()
        except BaseException:
            if rewards := trainer.method.resources.rewards:
                rewards.scoring.close(patience=0)
            raise
        finally:
            failures.watchdog.doing = None
            if episode_loop := trainer.method.resources.episode_loop:
                episode_loop.close()
            lock.release()
            if options.streaming and self.splits.skipped:
                self.folder.append("skipped_rows.jsonl", self.splits.skipped.records(), "w")
                notice(f"{len(self.splits.skipped):,} rows were skipped:\n{self.splits.skipped.reasons()}")
        trainer.close()

    def _finish(self) -> None:
        options, trainer = self.options, self.trainer
        last, best = trainer.checkpointer.last, trainer.state.best_model_checkpoint
        if last and last.parent == self.folder.path:
            self.folder.link("last-checkpoint", last)
        if last and options.create_checkpoint_symlink:
            self.folder.link("last", last)
            self.folder.link("best", Path(best or last))
        if options.save_final_model:
            trainer.checkpointer.save_final_model(trainer.save_model)
            say(f"Weights: {self.folder.path}")
        elif options.save_strategy == "no":
            say("No checkpoint was saved, as --save_strategy no asks.")
        else:
            say(f"Checkpoint: {last}")
        if options.write_report and is_first_rank():
            report_on_finished(self.folder.path)
        collectives.barrier()
        self.folder.replace(FINISHED, [])

    def _doing(self) -> str:
        clock, step = self.trainer.context.clock, self.trainer.state.global_step
        if self.trainer.timing.is_stepping and clock.current:
            return f"{TITLES[clock.current]}, at step {step + 1}"
        return f"evaluating or saving after step {step}" if step else "the work before the first step"
