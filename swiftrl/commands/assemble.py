"""From checked options and rows to a run that is ready to go."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from transformers import EarlyStoppingCallback, PrinterCallback, TrainerCallback

from swiftrl.commands.encoding import open_encoder
from swiftrl.commands.engine import check_engine, context_needed
from swiftrl.commands.summary import data_line, print_plan
from swiftrl.console import is_first_rank, notice, say
from swiftrl.data.encode import Encoder
from swiftrl.data.media.inputs import Prompt
from swiftrl.data.media.sources import with_found_paths
from swiftrl.data.rows import MEDIA, BadRow
from swiftrl.data.splits import Splits, tally_of
from swiftrl.data.tokenised import packed, streamed, tokenise
from swiftrl.errors import UserError, located, require
from swiftrl.model.device import settle_device
from swiftrl.model.judges import Judge
from swiftrl.model.load import causal_lm, load_policy
from swiftrl.model.parts import Parts
from swiftrl.model.source import ModelSource
from swiftrl.model.tuner import freeze, lora_config, skeleton
from swiftrl.options.options import Options
from swiftrl.options.zero import zero_stage
from swiftrl.rewards import rm_plugins
from swiftrl.rewards.build import Reward, build_rewards
from swiftrl.rewards.scorer import Scorer
from swiftrl.rewards.styles import REWARD_MODEL
from swiftrl.rollout.vllm.remote import connect
from swiftrl.runs.completions import CompletionLog
from swiftrl.runs.folder import RunFolder, new_run_path
from swiftrl.runs.late_skips import LateSkips
from swiftrl.runs.progress import Progress
from swiftrl.runs.recorder import Recorder
from swiftrl.trainers.config import trl_config
from swiftrl.trainers.dpo import DpoTrainer
from swiftrl.trainers.grpo import GrpoTrainer
from swiftrl.trainers.pieces import PieceTrainer
from swiftrl.trainers.sft import SftTrainer
from swiftrl.trainers.vision import Vision
from swiftrl.trainers.zero import ShardedScoring


@dataclass(frozen=True)
class Run:
    options: Options
    splits: Splits
    folder: RunFolder
    trainer: PieceTrainer

    def train(self) -> None:
        options, trainer = self.options, self.trainer
        try:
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
    scorer = _scorer(options, source, splits) if options.method == "grpo" else None
    judges = [Judge(name, options) for name in options.reward_model] if scorer else []
    config = trl_config(options)  # which also starts the process group, if there are several ranks
    train_set, eval_set, spares, counts = _datasets(options, splits, encoder)

    if options.engine == "colocate":
        options.vllm_max_model_len = context_needed(options, source, [train_set, eval_set])

    folder = _run_folder(options, splits)
    config.output_dir = str(folder.path)
    say(f"Run      {folder.path}\nData     {counts}")
    arguments: dict[str, Any] = {
        "args": config,
        "model": load_policy(options, source),
        "peft_config": peft_config,
        "processing_class": source.tokenizer,
        "train_dataset": train_set,
        "eval_dataset": eval_set,
        "callbacks": _callbacks(options, folder),
    }
    if source.scenes:
        from swiftrl.data.media.loader import MediaLoader

        skips = LateSkips(folder, splits.skipped)
        arguments["callbacks"].append(skips)
        arguments["vision"] = Vision(MediaLoader(source.scenes.processing, spares), skips, picture)
    trainer: PieceTrainer
    if scorer:
        plugins = options.reward_model_plugin or ["default"] * len(judges)
        scorer.rewards += [_judge_reward(*pair, config.device) for pair in zip(judges, plugins, strict=True)]
        log = CompletionLog(folder) if options.log_completions else None
        trainer = GrpoTrainer(options, source, scorer, log, servers, **arguments)
        for reward in scorer.rewards:
            if isinstance(reward.function, ShardedScoring):
                reward.function.shard(trainer.accelerator)
    else:
        trainer = {"sft": SftTrainer, "dpo": DpoTrainer}[options.method](options, **arguments)
    trainer.remove_callback(PrinterCallback)
    folder.write_args(options)
    start = _Start(trainer, bool(source.scenes))
    if options.deepspeed:
        trainer.callback_handler.callbacks.insert(0, start)
    else:
        start.on_train_begin()
    return Run(options, splits, folder, trainer)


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
    return lora_config(options, source, model)


def _probe(options: Options, source: ModelSource, splits: Splits) -> Prompt | None:
    """The self-checks' picture, if the data has any, or may have."""
    tally = tally_of(splits.train + splits.validation)
    if not source.scenes or not (options.streaming or tally.first_with(*MEDIA)):
        require(
            not (source.scenes and options.freeze_llm),
            "--freeze_llm true leaves only the vision parts to train, and the data has no pictures. Leave it out.",
        )
        return None
    side = source.scenes.planner.side or 28
    try:
        return source.scenes.processing.probe((4 * side, 2 * side), options.streaming or "videos" in tally.traits)
    except BadRow as problem:
        raise UserError(f"{problem}. Check --processor_kwargs.") from None


def _scorer(options: Options, source: ModelSource, splits: Splits) -> Scorer:
    named = {"--dataset": splits.train, "the validation data": splits.validation}
    columns = {name: tally_of(selections).columns for name, selections in named.items() if selections}
    return Scorer(build_rewards(options, source.tokenizer), columns)


def _judge_reward(judge: Judge, plugin: str, device: torch.device) -> Reward:
    model = judge.load(device)
    try:
        score = rm_plugins[plugin](model=model, template=judge.template)
    except Exception as error:
        raise UserError(f"the reward-model plugin {plugin} could not be created: {located(error)}") from None
    sharded = zero_stage(judge.options) == 3
    return Reward(judge.name, judge.label, ShardedScoring(score, model) if sharded else score, REWARD_MODEL)


def _datasets(options: Options, splits: Splits, encoder: Encoder) -> tuple[Any, Any, Any, str]:
    """The training set, the validation set or None, the training rows that were checked, and a line about them."""
    train = tokenise(splits.train, encoder, options, splits.skipped, options.dataset_shuffle)
    validation = tokenise(splits.validation, encoder, options, splits.skipped, False) if splits.validation else None
    options.packing = options.packing and options.method != "grpo"
    if options.packing:
        options.packing_length = options.packing_length or options.max_length
        require(options.packing_length, "--packing needs a size, and the model states none. Add --max_length.")
    capacity = options.packing_length if options.packing else None
    if options.streaming:
        train_set = streamed(splits, encoder, options, capacity)
    else:
        train_set = packed(train, capacity, options.data_seed) if capacity else train.dataset
    _check_size(options, len(train.dataset if options.streaming else train_set))
    return (
        train_set,
        validation and validation.dataset,
        train.dataset,
        data_line(options, train, train_set, validation, splits.skipped),
    )


def _check_size(options: Options, rows: int) -> None:
    if options.method == "grpo":
        needed = options.generation_batch_size // options.num_generations
        require(
            rows >= needed,
            f"a rollout takes {needed} prompts, and the data has {rows}. Use a smaller batch, or repeat the rows "
            f"with --dataset NAME#{needed}.",
        )
    elif options.dataloader_drop_last:
        require(
            rows >= options.per_device_train_batch_size * options.world_size,
            f"--dataloader_drop_last true would drop all {rows} rows. Leave it out, or use a smaller batch.",
        )


def _run_folder(options: Options, splits: Splits) -> RunFolder:
    folder = RunFolder(broadcast_object_list([new_run_path(options) if is_first_rank() else Path()])[0])
    if splits.skipped:
        folder.append("skipped_rows.jsonl", splits.skipped.records(), "w")
    if splits.validation and not options.val_dataset:
        rows = (row for selection in splits.validation for row in selection.rows())
        folder.append("val_dataset.jsonl", (with_found_paths(row).as_record() for row in rows), "w")
    return folder


def _callbacks(options: Options, folder: RunFolder) -> list[Any]:
    # transformers' own reporters take their settings from the environment.
    settings = {"TENSORBOARD_LOGGING_DIR": options.logging_dir, "SWANLAB_PROJECT": options.swanlab_project}
    os.environ.update({name: value for name, value in settings.items() if value})
    stopping = [EarlyStoppingCallback(options.early_stop_interval)] if options.early_stop_interval else []
    return [Recorder(folder), Progress(with_bar=not options.disable_tqdm), *stopping]
