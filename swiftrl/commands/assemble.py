"""From checked options and rows to a trainer that is ready to go."""

import logging
import os
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from tqdm import tqdm

from swiftrl.commands.summary import print_data, print_plan
from swiftrl.console import is_first_rank, notice, say
from swiftrl.data.encode import Encoder
from swiftrl.data.files import Splits
from swiftrl.data.rows import Row, is_document
from swiftrl.errors import UserError
from swiftrl.model.device import settle_device
from swiftrl.model.load import load_policy, lora_config
from swiftrl.model.source import UNLIMITED, ModelSource, open_model
from swiftrl.options.options import Options
from swiftrl.rewards.build import build_rewards
from swiftrl.rewards.scorer import Scorer
from swiftrl.runs.completions import CompletionLog
from swiftrl.runs.folder import RunFolder, new_run_path
from swiftrl.runs.progress import Progress
from swiftrl.runs.recorder import Recorder
from swiftrl.trainers.config import trl_config
from swiftrl.trainers.dpo import DpoTrainer
from swiftrl.trainers.grpo import GrpoTrainer
from swiftrl.trainers.pieces import PieceTrainer
from swiftrl.trainers.sft import SftTrainer


def assemble(options: Options, splits: Splits) -> PieceTrainer:
    _quieten_libraries()
    conversations = any(not is_document(row.messages) for row in (*splits.train, *splits.validation))
    source = open_model(options, needs_template=options.use_chat_template and conversations)
    settle_device(options, source.config.dtype)
    scorer = None
    if options.method == "grpo":
        scorer = Scorer(build_rewards(options, source.tokenizer), splits.train, splits.validation)
    peft_config = lora_config(options, source)
    train_set, eval_set, truncated = _encode(options, source, splits)

    folder = _new_run_folder(options)
    if splits.skipped.records:
        folder.append("skipped_rows.jsonl", splits.skipped.records)
    if options.split_dataset_ratio:
        folder.append("val_dataset.jsonl", (row.written for row in splits.validation))
    print_data(options, folder, train_set, eval_set, splits.skipped, truncated)

    arguments = {
        "args": trl_config(options, str(folder.path)),
        "model": load_policy(options, source),
        "peft_config": peft_config,
        "processing_class": source.tokenizer,
        "train_dataset": train_set,
        "eval_dataset": eval_set,
        "callbacks": [Recorder(folder), Progress()],
    }
    trainer: PieceTrainer
    if scorer:
        log = CompletionLog(folder) if options.log_completions else None
        trainer = GrpoTrainer(
            options, source, scorer, {"train": splits.train, "eval": splits.validation}, log, **arguments
        )
    else:
        trainer = {"sft": SftTrainer, "dpo": DpoTrainer}[options.method](options, **arguments)
    trainer.remove_callback(transformers.PrinterCallback)
    folder.write_args(options)
    print_plan(options, trainer.model, trainer.packing)
    return trainer


def train(trainer: PieceTrainer) -> None:
    trainer.train(resume_from_checkpoint=trainer.options.resume_from_checkpoint)
    if trainer.options.save_strategy == "no":
        say("No checkpoint was saved, as --save_strategy no asks.")
    else:
        say(f"Checkpoint: {Path(trainer.args.output_dir, f'checkpoint-{trainer.state.global_step}')}")
    if torch.distributed.is_initialized():
        trainer.accelerator.end_training()


def _quieten_libraries() -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # or it warns in every loader process
    datasets.disable_progress_bars()
    # They remark on what we arrange on purpose. LOG_LEVEL=DEBUG lets them speak.
    if os.environ.get("LOG_LEVEL", "").upper() != "DEBUG":
        transformers.logging.set_verbosity_error()
        for name in ("trl", "accelerate", "math_verify"):
            logging.getLogger(name).setLevel(logging.ERROR)
    # Downloads keep their bars; loading and saving weights lose theirs.
    transformers.logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))


def _encode(options: Options, source: ModelSource, splits: Splits) -> tuple[Any, Any, int]:
    """The training set, the validation set or None, and how many rows were truncated."""
    context = source.context_size
    if options.max_length and options.max_length > context:
        notice(f"--max_length {options.max_length} is beyond the model's context; using {context}.")
    limit = min(options.max_length or context, context)
    options.max_length = None if limit == UNLIMITED else limit
    if options.method == "grpo":
        limit = min(limit, context - 1)  # room for a reply
    encoder = Encoder(source.tokenizer, source.template, options.loss_scale, limit, options.truncation_strategy)

    def encoded(rows: list[Row], name: str) -> Any:
        examples = encoder.examples(rows, options.method, splits.skipped)
        hidden = None if is_first_rank() else True
        kept = list(tqdm(examples, desc="Tokenising", total=len(rows), delay=2, leave=False, disable=hidden))
        splits.skipped.check()
        if not kept:
            raise UserError(
                f"no {name} row is left:\n{splits.skipped.reasons()}\n"
                "Mend the rows; for long ones, raise --max_length or set --truncation_strategy."
            )
        return datasets.Dataset.from_list(kept)

    train_set = encoded(splits.train, "training")
    _check_size(options, len(train_set))
    return train_set, encoded(splits.validation, "validation") if splits.validation else None, encoder.truncated


def _check_size(options: Options, rows: int) -> None:
    if options.method == "grpo" and rows < (needed := options.generation_batch_size // options.num_generations):
        raise UserError(
            f"a rollout takes {needed} prompts, and the data has {rows}. Use a smaller batch, or repeat the rows "
            f"with --dataset FILE#{needed}."
        )
    batch = options.per_device_train_batch_size * options.world_size
    if options.method != "grpo" and options.dataloader_drop_last and rows < batch:
        raise UserError(
            f"--dataloader_drop_last true would drop all {rows} rows. Leave it out, or use a smaller batch."
        )


def _new_run_folder(options: Options) -> RunFolder:
    PartialState(cpu=options.use_cpu)  # starts the process group, if there are several ranks
    paths = [new_run_path(options) if is_first_rank() else Path()]
    return RunFolder(broadcast_object_list(paths)[0])
