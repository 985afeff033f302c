"""From checked options and rows to a run that is ready to go."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list
from transformers import EarlyStoppingCallback, PrinterCallback, TrainerCallback

from swiftrl.commands.cast import Cast, open_cast
from swiftrl.commands.datasets import pretraining_rows, training_sets
from swiftrl.commands.encoding import open_encoder
from swiftrl.commands.engine import check_engine, context_needed
from swiftrl.commands.forecast import Forecast, explaining_memory, surveyed
from swiftrl.commands.summary import print_plan
from swiftrl.console import is_first_rank, notice, say
from swiftrl.data.media.inputs import Prompt
from swiftrl.data.media.sources import with_found_paths
from swiftrl.data.rows import MEDIA
from swiftrl.data.splits import Splits, tally_of
from swiftrl.errors import require
from swiftrl.model.device import settle_device
from swiftrl.model.load import causal_lm, load_base, with_adapter
from swiftrl.model.parts import Parts
from swiftrl.model.scorers import add_score_head
from swiftrl.model.source import ModelSource
from swiftrl.model.tuner import freeze, lora_config, skeleton
from swiftrl.options.options import Options
from swiftrl.planning.hardware import GIB
from swiftrl.planning.plan import measures
from swiftrl.rewards.build import build_rewards
from swiftrl.rewards.scorer import Scorer
from swiftrl.rollout.vllm.remote import connect
from swiftrl.runs.advice import TITLES
from swiftrl.runs.completions import CompletionLog
from swiftrl.runs.folder import RunFolder, new_run_path
from swiftrl.runs.late_skips import LateSkips
from swiftrl.runs.progress import Progress
from swiftrl.runs.recorder import Recorder
from swiftrl.trainers.config import trl_config
from swiftrl.trainers.contrast import ContrastTrainer
from swiftrl.trainers.dpo import DpoTrainer
from swiftrl.trainers.gkd import GkdTrainer
from swiftrl.trainers.grpo import GrpoTrainer
from swiftrl.trainers.kto import KtoTrainer
from swiftrl.trainers.pieces import PieceTrainer
from swiftrl.trainers.ppo import PpoTrainer
from swiftrl.trainers.rm import RewardTrainer
from swiftrl.trainers.sampling import SamplingTrainer
from swiftrl.trainers.sft import SftTrainer
from swiftrl.trainers.vision import Vision

TRAINERS: dict[str, type[PieceTrainer]] = {
    "sft": SftTrainer, "dpo": DpoTrainer, "kto": KtoTrainer, "orpo": ContrastTrainer, "simpo": ContrastTrainer,
    "cpo": ContrastTrainer, "rm": RewardTrainer, "grpo": GrpoTrainer, "ppo": PpoTrainer, "gkd": GkdTrainer,
}  # fmt: skip


@dataclass(frozen=True)
class Run:
    options: Options
    splits: Splits
    folder: RunFolder
    trainer: PieceTrainer
    forecast: Forecast | None

    def train(self) -> None:
        options, trainer = self.options, self.trainer
        try:
            with explaining_memory(self.forecast, self._doing):
                trainer.train(resume_from_checkpoint=options.resume_from_checkpoint)
        finally:
            if options.streaming and self.splits.skipped:
                self.folder.append("skipped_rows.jsonl", self.splits.skipped.records(), "w")
                notice(f"{len(self.splits.skipped):,} rows were skipped:\n{self.splits.skipped.reasons()}")
        last, best = self.folder.path / "last-checkpoint", trainer.state.best_model_checkpoint
        if options.create_checkpoint_symlink and last.exists():
            self.folder.link("last", last.resolve())
            self.folder.link("best", Path(best or last.resolve()))
        if options.save_final_model:
            trainer.save_model()
            say(f"Weights: {self.folder.path}")
        elif options.save_strategy == "no":
            say("No checkpoint was saved, as --save_strategy no asks.")
        else:
            say(f"Checkpoint: {last.resolve()}")
        trainer.close()

    def _doing(self) -> str:
        clock, step = self.trainer.clock, self.trainer.state.global_step
        if not self.trainer.model.training:
            return f"the evaluation after step {step}"
        return (
            f"{TITLES[clock.current]}, at step {step + 1}"
            if clock.current
            else f"the work between steps {step} and {step + 1}"
        )


class _Start(TrainerCallback):
    """Under DeepSpeed a model can first run as training begins, so the self-checks and the plan wait for that."""

    def __init__(self, trainer: PieceTrainer, sees: bool) -> None:
        self.trainer, self.sees = trainer, sees

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        trainer = self.trainer
        trainer.settle()
        print_plan(
            trainer.options, trainer.model, trainer.packing, Parts(causal_lm(trainer.model)) if self.sees else None
        )


def assemble(options: Options, splits: Splits) -> Run:
    servers = connect(options) if options.engine == "server" else {}
    source, encoder = open_encoder(options, splits)
    settle_device(options, source.config.dtype)
    check_engine(options, source, servers)
    peft_config = _check_tuning(options, source)
    picture = _probe(options, source, splits)
    scorer = _scorer(options, source, splits) if options.has_rewards else None
    cast = open_cast(options, source, has_media=bool(picture))
    job = surveyed(options, source)
    config = trl_config(options)  # which also starts the process group, if there are several ranks
    ptx_rows = pretraining_rows(options, splits, encoder)
    train_set, eval_set, checked, counts = training_sets(options, splits, encoder)
    if options.engine == "colocate":
        options.vllm_max_model_len = context_needed(options, source, [train_set, eval_set])

    folder = _run_folder(options, splits)
    config.output_dir = str(folder.path)
    say("\n".join([f"Run      {folder.path}", f"Data     {counts}", *cast.lines(options)]))
    forecast = Forecast.of(job, source, checked) if job else None
    if forecast:
        forecast.announce()
        folder.append("plan.json", [measures(forecast.given)], "w")
        options.planned_share = forecast.given.memory.share or options.planned_share

    arguments: dict[str, Any] = {
        "args": config,
        "peft_config": peft_config,
        "processing_class": source.tokenizer,
        "train_dataset": train_set,
        "eval_dataset": eval_set,
        "callbacks": _callbacks(options, folder, forecast),
    }
    if source.scenes:
        from swiftrl.data.media.loader import MediaLoader

        skips = LateSkips(folder, splits.skipped)
        arguments["callbacks"].append(skips)
        arguments["vision"] = Vision(MediaLoader(source.scenes.processing, checked.dataset), skips, picture)
    if issubclass(TRAINERS[options.method], SamplingTrainer):
        arguments |= {"source": source, "servers": servers}
    if scorer:
        arguments |= {"scorer": scorer, "completion_log": CompletionLog(folder) if options.log_completions else None}
    if options.method == "ppo":
        arguments["ptx_rows"] = ptx_rows
    with explaining_memory(forecast, lambda: "loading the models"):
        return Run(options, splits, folder, _trainer(options, source, cast, folder, arguments), forecast)


def _trainer(
    options: Options, source: ModelSource, cast: Cast, folder: RunFolder, arguments: dict[str, Any]
) -> PieceTrainer:
    """Here the weights load."""
    base = load_base(options, source)
    if options.method == "rm":
        add_score_head(base, options, source, spread=0.02)
    arguments |= cast.load(options, base)
    arguments["model"] = with_adapter(base, options)
    if options.has_rewards:
        rewards, arguments["judges"] = cast.rewards(options, arguments["args"].device)
        arguments["scorer"].rewards += rewards
    trainer = TRAINERS[options.method](options, **arguments)
    trainer.remove_callback(PrinterCallback)
    folder.write_args(options)
    start = _Start(trainer, bool(source.scenes))
    if options.deepspeed:
        trainer.callback_handler.callbacks.insert(0, start)
    else:
        start.on_train_begin()
    return trainer


def _check_tuning(options: Options, source: ModelSource) -> Any:
    """Try the tuning flags on a model without weights, and return the adapters' config."""
    if options.router_aux_loss_coef and not hasattr(source.config.get_text_config(), "output_router_logits"):
        notice("--router_aux_loss_coef: no effect, since the model is no mixture of experts.")
        options.router_aux_loss_coef = 0.0
    if options.router_aux_loss_coef and options.padding_free:
        notice("--router_aux_loss_coef counts each row's tokens in its own micro-batch, so batches stay padded.")
        options.padding_free = options.share_prefix = False
    model = skeleton(options, source)
    if options.tuner_type == "full":
        freeze(options, source, model)
    if options.max_tokens_per_micro_batch and (term := options.micro_batch_term):
        notice(f"--max_tokens_per_micro_batch does not cut training passes: {term} is defined over a micro-batch.")
    return lora_config(options, source, model, scores=options.method == "rm")


def _probe(options: Options, source: ModelSource, splits: Splits) -> Prompt | None:
    """The self-checks' picture, if the data has any, or may have."""
    tally = tally_of(splits.train + splits.validation)
    if not source.scenes or not (options.streaming or tally.first_with(*MEDIA)):
        require(
            not (source.scenes and options.freeze_llm),
            "--freeze_llm true leaves only the vision parts to train, and the data has no pictures. Leave it out.",
        )
        return None
    return source.scenes.probe(with_clip=options.streaming or "videos" in tally.traits)


def _scorer(options: Options, source: ModelSource, splits: Splits) -> Scorer:
    named = {"--dataset": splits.train, "the validation data": splits.validation}
    columns = {name: tally_of(selections).columns for name, selections in named.items() if selections}
    return Scorer(build_rewards(options, source.tokenizer), columns)


def _run_folder(options: Options, splits: Splits) -> RunFolder:
    folder = RunFolder(broadcast_object_list([new_run_path(options) if is_first_rank() else Path()])[0])
    if splits.skipped:
        folder.append("skipped_rows.jsonl", splits.skipped.records(), "w")
    if splits.validation and not options.val_dataset:
        rows = (row for selection in splits.validation for row in selection.rows())
        folder.append("val_dataset.jsonl", (with_found_paths(row).as_record() for row in rows), "w")
    return folder


def _callbacks(options: Options, folder: RunFolder, forecast: Forecast | None) -> list[Any]:
    # transformers' own reporters take their settings from the environment.
    settings = {"TENSORBOARD_LOGGING_DIR": options.logging_dir, "SWANLAB_PROJECT": options.swanlab_project}
    os.environ.update({name: value for name, value in settings.items() if value})
    stopping = [EarlyStoppingCallback(options.early_stop_interval)] if options.early_stop_interval else []
    planned = round(forecast.given.memory.peak / GIB, 2) if forecast else None
    return [Recorder(folder, planned), Progress(not options.disable_tqdm, planned), *stopping]
