"""A run's micro-batch setting: chosen or resumed, tried before step 1, lowered after an OOM, and stored."""

from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy

from swiftrl import ranks
from swiftrl.commands.memory_estimate import MemoryEstimate
from swiftrl.console import notice
from swiftrl.data.encode import Example
from swiftrl.data.tokenised import Tokenised
from swiftrl.errors import UserError
from swiftrl.model.oom import is_oom, release_memory
from swiftrl.options import environment
from swiftrl.options.options import Options
from swiftrl.planning.free_memory import raising_on_host_oom
from swiftrl.planning.hardware import GIB
from swiftrl.planning.micro_batches import FLAGS, SPARE, MicroBatchSetting, last_resorts
from swiftrl.planning.plan import measures
from swiftrl.planning.states import gathered, passing_gradients, trained_states
from swiftrl.rollout.offload import optimizer_tensors
from swiftrl.runs.checkpoints import read_record
from swiftrl.runs.folder import RunFolder
from swiftrl.runs.memory import PeakMemory
from swiftrl.trainers import memory_trial

# A trial that would take longer than this is left out, if the run is planned to need under a third of the free memory.
SLOW_TRIAL_SECONDS, AMPLE = 1.0, 3


class MicroBatching:
    def __init__(
        self,
        options: Options,
        forecast: MemoryEstimate | None,
        rows: Tokenised,
        folder: RunFolder,
        peak_memory: PeakMemory,
    ) -> None:
        self.options, self.forecast, self.rows = options, forecast, rows
        self.folder, self.peak_memory = folder, peak_memory
        self.is_open = any(getattr(options, flag) is None for flag in FLAGS)
        resumed = _stored_setting(options)
        if forecast:
            setting = resumed or forecast.chooser.choose()
            self._fallbacks = forecast.chooser.fallbacks(setting)
            self.reason = f"chosen for {forecast.cluster.free / GIB:.1f} GiB of free memory"
        else:
            setting = resumed or last_resorts(options)[0]
            self._fallbacks = [other for other in last_resorts(options) if other != setting]
            self.reason = "since there is no memory plan"
        if resumed or not self.is_open:
            self.reason = "as in the checkpoint's run" if self.is_open else "as the flags say"
        self._use(setting)

    def __str__(self) -> str:
        return f"{self._describe(self.setting)}, {self.reason}"

    def prove(self, trainer: Any) -> None:
        """Every rank must call it, once the models and vLLM are in place."""
        trainer.step_down = lambda: self._step_down_in_training(trainer)
        first = self.setting
        trainer.use_checkpointing(first.checkpointing)
        if not self._needs_trial():
            return
        order = numpy.argsort(-self.rows.sizes, kind="stable")
        while not self._fits(trainer, order):
            if not self._fallbacks:
                self._require_one_row(trainer, int(order[0]), int(order[-1]))
                break
            self._step_down(trainer)
        if self.setting != first:
            self.reason = "after an OOM"
            lost = " The run is no longer bit for bit the same." if self.options.resume_from_checkpoint else ""
            notice(f"{self._describe(first)}, do not fit. Using {self._describe(self.setting)}.{lost}")
        trainer.load_rows([])  # which frees the images that the loader kept from the trial
        self.peak_memory.reset()

    def _step_down_in_training(self, trainer: Any) -> bool:
        if not self._fallbacks:
            return False
        self._step_down(trainer)
        notice(f"out of memory at step {trainer.state.global_step + 1}. Going on with {self._describe(self.setting)}.")
        return True

    def _step_down(self, trainer: Any) -> None:
        self._use(self._fallbacks.pop(0))
        trainer.use_checkpointing(self.setting.checkpointing)
        self.folder.write_args(self.options)

    def _use(self, setting: MicroBatchSetting) -> None:
        """The options are what the trainer reads, and what each checkpoint's args.json stores."""
        self.setting = setting
        self.options.max_tokens_per_micro_batch = setting.max_tokens
        self.options.gradient_checkpointing = setting.checkpointing
        if self.forecast:
            self.forecast.given = self.forecast.chooser.estimate(setting)
            self.peak_memory.planned_gib = round(self.forecast.given.memory.peak / GIB, 2)
            self.folder.append("plan.json", [measures(self.forecast.given)], "w")

    def _describe(self, setting: MicroBatchSetting) -> str:
        return setting.describe(self.options.per_device_train_batch_size)

    def _needs_trial(self) -> bool:
        if not (forecast := self.forecast):
            return True
        is_ample = AMPLE * forecast.given.memory.peak < forecast.cluster.free
        return ranks.on_any_rank(not is_ample or forecast.micro_batch_seconds < SLOW_TRIAL_SECONDS)

    def _fits(self, trainer: Any, order: Iterable[int]) -> bool:
        """On every rank. Where a rank cannot run a pass alone, the planned memory is allocated in its place."""
        if memory_trial.can_run_alone(trainer):
            examples = memory_trial.largest_micro_batch(trainer, (self.rows.dataset[int(index)] for index in order))
        elif self._fallbacks:
            examples = []
        else:
            return True
        return self._runs(trainer, examples, self._later_bytes(trainer, has_pass=bool(examples)))

    def _runs(self, trainer: Any, examples: list[Example], reserved_bytes: float) -> bool:
        failed = False
        try:
            with raising_on_host_oom(environment.ranks_a_node()) if self.options.use_cpu else nullcontext():
                reserved = memory_trial.reserve(reserved_bytes, trainer.args.device)
                if examples:
                    memory_trial.run_trial(trainer, examples)
        except (RuntimeError, MemoryError) as error:
            if not is_oom(error):
                raise
            failed = True
        reserved = []  # noqa: F841
        release_memory()
        return not ranks.on_any_rank(failed)

    def _later_bytes(self, trainer: Any, has_pass: bool) -> float:
        """What training will hold beside the trial's pass. The last resorts get no margin."""
        if not (forecast := self.forecast):
            return 0
        job, layout = forecast.job, forecast.given.layout
        states, _ = trained_states(job, layout, forecast.cluster.is_cpu)
        held = optimizer_tensors(trainer.optimizer, trainer.scored_models)
        size = states.get("gradients", 0) + states.get("optimizer", 0) * ("paged" not in self.options.optim)
        size = max(0, size - sum(tensor.nbytes for tensor in held if tensor.device.type == trainer.args.device.type))
        if not self._fallbacks or self.setting in forecast.chooser.last_resorts:
            return size
        accumulated, complete = passing_gradients(job, layout, passes=2)
        size += complete if trainer.zero else accumulated
        activations = forecast.chooser.activations(self.setting)
        if has_pass:
            return size + SPARE / 2 * activations
        return size + (1 + SPARE) * activations + gathered(job, layout, job.policy, trains=True)

    def _require_one_row(self, trainer: Any, longest: int, shortest: int) -> None:
        """The worst case does not fit. Stop only for a row that the run is sure to meet."""
        options = self.options
        rows_a_step = options.per_device_train_batch_size * options.gradient_accumulation_steps * options.world_size
        epochs = options.num_train_epochs
        if options.max_steps > 0:
            epochs = options.max_steps * rows_a_step / len(self.rows.dataset)
        meets_all = epochs >= 1 and not (options.streaming or options.dataloader_drop_last or options.has_sampler)
        index = longest if meets_all and not options.resume_from_checkpoint else shortest
        example = memory_trial.smallest_example(trainer, self.rows.dataset[index])
        if self._runs(trainer, [example], self._later_bytes(trainer, has_pass=True)):
            notice(f"the longest rows do not fit, so the run will stop if it meets them. {self._advice()}")
            return
        raise UserError(
            f"out of memory: not even one row of {int(self.rows.sizes[index]):,} tokens fits.\n{self._advice()}"
        )

    def _advice(self) -> str:
        return self.forecast.advice() if self.forecast else "Try a lower --max_length, or --quant_bits 4."


def _stored_setting(options: Options) -> MicroBatchSetting | None:
    """That of the checkpoint which this run resumes, for the flags that it leaves open."""
    if not options.resume_from_checkpoint or options.resume_only_model:
        return None
    stored = read_record(Path(options.resume_from_checkpoint, "args.json"))
    max_tokens, checkpointing = map(stored.get, FLAGS)
    is_ours = "swiftrl_version" in stored and type(checkpointing) is bool and type(max_tokens) in (int, type(None))
    if not is_ours or stored.get("world_size") != options.world_size:
        return None
    if options.gradient_checkpointing is not None:
        checkpointing = options.gradient_checkpointing
    if options.max_tokens_per_micro_batch or not options.has_token_budget:
        max_tokens = options.max_tokens_per_micro_batch
    return MicroBatchSetting(max_tokens, bool(checkpointing))
