"""A run's micro-batch setting: chosen or resumed, tried before step 1, lowered after an OOM, and stored."""

from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy

from swiftrl.checkpoints import read_record
from swiftrl.commands.memory_estimate import MemoryEstimate
from swiftrl.console import notice
from swiftrl.data.tokenised import Tokenised
from swiftrl.distributed import collectives
from swiftrl.errors import UserError
from swiftrl.model.oom import is_oom, release_memory
from swiftrl.options import environment
from swiftrl.options.options import Options
from swiftrl.packing.sequence import Unit
from swiftrl.planning.activations import kept_prefix_bytes
from swiftrl.planning.free_memory import raising_on_host_oom
from swiftrl.planning.hardware import GIB
from swiftrl.planning.micro_batches import FLAGS, SPARE, MicroBatchSetting, last_resorts
from swiftrl.planning.passes import largest_pass
from swiftrl.planning.plan import measures
from swiftrl.planning.states import gathered, passing_gradients, trained_states
from swiftrl.rollout.offload import optimizer_tensors
from swiftrl.runs.folder import RunFolder
from swiftrl.runs.memory import PeakMemory
from swiftrl.train import memory_trial
from swiftrl.train.method import LossInputs, Method
from swiftrl.train.runner import ModelRunner

# A trial that would take longer than this is left out, if the run is planned to need under a third of the free memory.
SLOW_TRIAL_SECONDS, AMPLE = 1.0, 3
ENCODER_TOKENS = {False: [32768, 8192, 2048], True: [4096, 1024]}  # by --use_cpu


class MicroBatching:
    def __init__(
        self,
        options: Options,
        estimate: MemoryEstimate | None,
        rows: Tokenised,
        folder: RunFolder,
        peak_memory: PeakMemory,
        is_encoder: bool,
    ) -> None:
        self.options = options
        self.estimate = estimate
        self.rows = rows
        self.folder = folder
        self.peak_memory = peak_memory
        self.is_open = any(getattr(options, flag) is None for flag in FLAGS)
        resumed = _stored_setting(options)
        if estimate:
            setting = resumed or estimate.chooser.choose()
            self._fallbacks = estimate.chooser.fallbacks(setting)
            self.reason = f"chosen for {estimate.cluster.free / GIB:.1f} GiB of free memory"
        else:
            settings = [*(_encoder_settings(options) if is_encoder else ()), *last_resorts(options)]
            setting = resumed or settings[0]
            self._fallbacks = settings[settings.index(setting) + 1 :] if setting in settings else last_resorts(options)
            self.reason = "the first that fit" if is_encoder else "since there is no memory plan"
        if resumed or not self.is_open:
            self.reason = "as in the checkpoint's run" if self.is_open else "as the flags say"
        self._use(setting)
        self.sampler_rows = options.sampler_max_num_seqs or _sampler_rows(options, estimate)

    def __str__(self) -> str:
        is_limited = self.sampler_rows and not self.options.engine
        sampling = f"; the sampler decodes up to {self.sampler_rows:,} completions at once" if is_limited else ""
        return f"{self._describe(self.setting)}, {self.reason}{sampling}"

    def attach(self, runner: ModelRunner) -> None:
        """Hand the setting to the runner, and store it. The models start to checkpoint only after the parity check."""
        runner.max_tokens, runner.checkpointing = self.setting.max_tokens, self.setting.checkpointing
        runner.sampler_max_num_seqs = self.sampler_rows
        self.folder.write_args(runner.current_options())

    def try_out(self, method: Method[LossInputs]) -> None:
        """Lower the setting until the largest micro-batch fits. Every rank must call it, once vLLM has started."""
        runner = method.runner
        runner.lower_memory = lambda: self._step_down_in_training(runner)
        first = self.setting
        runner.use_checkpointing(first.checkpointing)
        if not self._needs_trial():
            return
        order = numpy.argsort(-self.rows.sizes, kind="stable")
        while not self._fits(method, order):
            if not self._fallbacks:
                self._require_one_row(method, int(order[0]), int(order[-1]))
                break
            self._step_down(runner)
        if self.setting != first:
            self.reason = "after an OOM"
            lost = " The run is no longer bit for bit the same." if self.options.resume_from_checkpoint else ""
            notice(f"{self._describe(first)}, do not fit. Using {self._describe(self.setting)}.{lost}")
        runner.load_rows([])  # which frees the images that the loader kept from the trial
        self.peak_memory.reset()

    def _step_down_in_training(self, runner: ModelRunner) -> bool:
        if not self._fallbacks:
            return False
        self._step_down(runner)
        notice(f"out of memory at step {runner.context.global_step + 1}. Going on with {self._describe(self.setting)}.")
        return True

    def _step_down(self, runner: ModelRunner) -> None:
        self._use(self._fallbacks.pop(0))
        runner.use_checkpointing(self.setting.checkpointing)
        self.attach(runner)

    def _use(self, setting: MicroBatchSetting) -> None:
        self.setting = setting
        if self.estimate:
            self.estimate.given = self.estimate.chooser.estimate(setting)
            self.peak_memory.planned_gib = round(self.estimate.given.memory.peak / GIB, 2)
            self.folder.append("plan.json", [measures(self.estimate.given)], "w")

    def _describe(self, setting: MicroBatchSetting) -> str:
        return setting.describe(self.options.per_device_train_batch_size)

    def _needs_trial(self) -> bool:
        if not (estimate := self.estimate):
            return True
        is_ample = AMPLE * estimate.given.memory.peak < estimate.cluster.free
        return collectives.on_any_rank(not is_ample or estimate.micro_batch_seconds < SLOW_TRIAL_SECONDS)

    def _fits(self, method: Method[LossInputs], order: Iterable[int]) -> bool:
        """Whether it fits on every rank. If a rank cannot run a pass alone, it allocates the planned memory instead."""
        if memory_trial.can_run_alone(method.runner):
            units = memory_trial.largest_micro_batch(method.runner, (self.rows.dataset[int(index)] for index in order))
        elif self._fallbacks:
            units = []
        else:
            return True
        return self._runs(method, units, self._later_bytes(method.runner, has_pass=bool(units)))

    def _runs(self, method: Method[LossInputs], units: list[Unit[None]], reserved_bytes: float) -> bool:
        failed = False
        try:
            with raising_on_host_oom(environment.ranks_a_node()) if self.options.use_cpu else nullcontext():
                reserved = memory_trial.reserve(reserved_bytes, method.context.device)
                if units:
                    memory_trial.run_trial(method, units)
        except (RuntimeError, MemoryError) as error:
            if not is_oom(error):
                raise
            failed = True
        reserved = []  # noqa: F841
        release_memory()
        return not collectives.on_any_rank(failed)

    def _later_bytes(self, runner: ModelRunner, has_pass: bool) -> float:
        """The memory that training will hold beside the trial's pass. The leanest settings get no safety margin."""
        if not (estimate := self.estimate):
            return 0
        job, layout = estimate.job, estimate.given.layout
        states, _ = trained_states(job, layout, estimate.cluster.is_cpu)
        held = optimizer_tensors(runner.optimizer(), runner.models.all)
        size = states.get("gradients", 0) + (0 if "paged" in self.options.optim else states.get("optimizer", 0))
        size = max(0, size - sum(tensor.nbytes for tensor in held if tensor.device.type == runner.context.device.type))
        size += kept_prefix_bytes(job, largest_pass(job, layout)) if has_pass else 0  # the trial's pass keeps none
        if not self._fallbacks or self.setting in estimate.chooser.last_resorts:
            return size
        accumulated, complete = passing_gradients(job, layout, passes=2)
        size += complete if self.options.deepspeed else accumulated
        activations = estimate.chooser.activations(self.setting)
        if has_pass:
            return size + SPARE / 2 * activations
        return size + (1 + SPARE) * activations + gathered(job, layout, job.policy, trains=True)

    def _require_one_row(self, method: Method[LossInputs], longest: int, shortest: int) -> None:
        """Called if the worst case does not fit. It stops the run only for a row that the run is sure to meet."""
        options = self.options
        epochs = options.num_train_epochs
        if options.max_steps > 0:
            epochs = options.max_steps * options.global_batch / len(self.rows.dataset)
        meets_all = epochs >= 1 and not (options.streaming or options.dataloader_drop_last or options.has_sampler)
        index = longest if meets_all and not options.resume_from_checkpoint else shortest
        unit = memory_trial.smallest_unit(method.runner, self.rows.dataset[index])
        if self._runs(method, [unit], self._later_bytes(method.runner, has_pass=True)):
            notice(f"the longest rows do not fit, so the run will stop if it meets them. {self._advice()}")
            return
        raise UserError(
            f"out of memory: not even one row of {int(self.rows.sizes[index]):,} tokens fits.\n{self._advice()}"
        )

    def _advice(self) -> str:
        return self.estimate.advice() if self.estimate else "Try a lower --max_length, or --quant_bits 4."


def _encoder_settings(options: Options) -> list[MicroBatchSetting]:
    """The planner does not model a BERT-like model, so the trial finds out which of these fits."""
    budgets = (
        [options.max_tokens_per_micro_batch] if options.max_tokens_per_micro_batch else ENCODER_TOKENS[options.use_cpu]
    )
    return [MicroBatchSetting(budget, bool(options.gradient_checkpointing)) for budget in budgets]


def _sampler_rows(options: Options, estimate: MemoryEstimate | None) -> int | None:
    """The limit of the checkpoint that this run resumes, unless the plan needs a lower one. None is no limit."""
    args, planned = _stored_args(options), estimate.given.memory.sampler_rows if estimate else None
    stored = rows if type(rows := args.get("sampler_max_num_seqs")) is int and rows > 0 else None
    if not planned or (stored and stored <= planned):
        return stored
    if args:
        notice(f"only {planned:,} completions now fit in the sampler. The run is no longer bit for bit the same.")
    return planned


def _stored_args(options: Options) -> dict[str, Any]:
    """The args.json of the checkpoint that this run resumes, if its settings suit this run."""
    if not options.resume_from_checkpoint or options.resume_only_model:
        return {}
    stored = read_record(Path(options.resume_from_checkpoint, "args.json"))
    ranks = stored.get("world_size"), stored.get("sequence_parallel_size", 1)
    return (
        stored if "swiftrl_version" in stored and ranks == (options.world_size, options.sequence_parallel_size) else {}
    )


def _stored_setting(options: Options) -> MicroBatchSetting | None:
    """The setting of the checkpoint that this run resumes, except where this command's flags give another."""
    max_tokens, checkpointing = map(_stored_args(options).get, FLAGS)
    if type(checkpointing) is not bool or type(max_tokens) not in (int, type(None)):
        return None
    if options.gradient_checkpointing is not None:
        checkpointing = options.gradient_checkpointing
    if options.max_tokens_per_micro_batch or not options.has_token_budget:
        max_tokens = options.max_tokens_per_micro_batch
    return MicroBatchSetting(max_tokens, bool(checkpointing))
