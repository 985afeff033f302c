"""From checked options and rows to a run that is ready to go."""

import math
from dataclasses import replace
from typing import Any

from transformers import EarlyStoppingCallback, PrinterCallback, TrainerCallback

from swiftrl.commands.aux_models import AuxModels, open_aux_models
from swiftrl.commands.datasets import pretraining_rows, training_sets
from swiftrl.commands.encoding import open_encoder
from swiftrl.commands.engine import check_engine, context_needed
from swiftrl.commands.folders import run_folder
from swiftrl.commands.memory_estimate import MemoryEstimate, checked_job, explaining_memory
from swiftrl.commands.micro_batching import MicroBatching
from swiftrl.commands.new_tokens import tokens_to_train
from swiftrl.commands.run import Run
from swiftrl.commands.summary import print_plan
from swiftrl.console import notice, quoted, say
from swiftrl.data.media.inputs import Prompt
from swiftrl.data.rows import MEDIA
from swiftrl.data.splits import Splits, tally_of
from swiftrl.data.tokenised import Tokenised
from swiftrl.errors import require
from swiftrl.model.device import choose_device
from swiftrl.model.load import causal_lm, load_base, with_adapter
from swiftrl.model.parts import Parts
from swiftrl.model.score_head import add_score_head
from swiftrl.model.source import ModelSource
from swiftrl.model.token_rows import train_token_rows
from swiftrl.model.tuner import freeze, lora_config, skeleton
from swiftrl.options.options import Options
from swiftrl.options.zero import zero_stage
from swiftrl.rewards.pool import Pool
from swiftrl.rewards.scorer import Scorer
from swiftrl.rewards.worker import InTrainer
from swiftrl.rollout.vllm.remote import connect
from swiftrl.runs.completions import CompletionLog
from swiftrl.runs.folder import RunFolder
from swiftrl.runs.late_skips import LateSkips
from swiftrl.runs.memory import PeakMemory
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
from swiftrl.trainers.scoring import Scoring
from swiftrl.trainers.sft import SftTrainer
from swiftrl.trainers.trackers import own_trackers
from swiftrl.trainers.vision import Vision

TRAINERS: dict[str, type[PieceTrainer]] = {
    "sft": SftTrainer, "dpo": DpoTrainer, "kto": KtoTrainer, "orpo": ContrastTrainer, "simpo": ContrastTrainer,
    "cpo": ContrastTrainer, "rm": RewardTrainer, "grpo": GrpoTrainer, "ppo": PpoTrainer, "gkd": GkdTrainer,
}  # fmt: skip


class _Start(TrainerCallback):
    """Under DeepSpeed a model can first run as training begins, so the self-checks and the plan wait for that."""

    def __init__(self, trainer: PieceTrainer, batching: MicroBatching, is_vlm: bool) -> None:
        self.trainer, self.batching, self.is_vlm = trainer, batching, is_vlm

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        trainer = self.trainer
        trainer.settle()
        self.batching.prove(trainer)
        print_plan(
            trainer.options, trainer.model, trainer.packing, Parts(causal_lm(trainer.model)) if self.is_vlm else None
        )
        say(f"Batching {self.batching}\n")


def assemble(options: Options, splits: Splits) -> Run:
    servers = connect(options) if options.engine == "server" else {}
    source, encoder = open_encoder(options, splits)
    choose_device(options, source.config.dtype)
    check_engine(options, source, servers)
    peft_config = _check_tuning(options, source)
    image = _probe(options, source, splits)
    pool = Pool.of(options, source.tokenizer, _columns(splits)) if options.has_rewards else None
    cast = open_aux_models(options, source, has_media=bool(image))
    job = checked_job(options, source)
    config = trl_config(options)  # which also starts the process group, if there are several ranks
    ptx_rows = pretraining_rows(options, splits, encoder)
    train_set, eval_set, checked, counts = training_sets(options, splits, encoder)
    if options.engine == "colocate":
        options.vllm_max_model_len = context_needed(options, source, [train_set, eval_set])

    options.data_fingerprint, options.target_fingerprint = checked.fingerprint, checked.target_fingerprint
    if ptx_rows:
        options.target_fingerprint += f"; --ptx_dataset {ptx_rows.fingerprint}"
    folder = run_folder(options, splits)
    config.output_dir = str(folder.path)
    say("\n".join([f"Run      {folder.path}", f"Data     {counts}", *cast.lines(options)]))
    if options.system is not None and "system" not in options.given:
        say(f"System   as in the checkpoint: {quoted(options.system, 200) if options.system else 'none'}")
    if options.resume_from_checkpoint:
        say(f"Resume   from {options.resume_from_checkpoint}")
    forecast = MemoryEstimate.of(job, source, checked) if job else None
    peak_memory = PeakMemory(config.device, beside_vllm=options.engine == "colocate")
    batching = MicroBatching(options, forecast, checked, folder, peak_memory)
    if forecast:
        forecast.announce()
        options.planned_share = forecast.given.memory.share or options.planned_share

    arguments: dict[str, Any] = {
        "peak_memory": peak_memory,
        "args": config,
        "peft_config": peft_config,
        "processing_class": source.tokenizer,
        "train_dataset": train_set,
        "eval_dataset": eval_set,
        "callbacks": _callbacks(options, folder, peak_memory) + own_trackers(options, config),
    }
    if source.multimodal:
        from swiftrl.data.media.loader import MediaLoader

        skips = LateSkips(folder, splits.skipped)
        arguments["callbacks"].append(skips)
        arguments["vision"] = Vision(MediaLoader(source.multimodal.processing, checked.dataset), skips, image)
    if issubclass(TRAINERS[options.method], SamplingTrainer):
        arguments |= {"source": source, "servers": servers}
    if pool:
        arguments["completion_log"] = CompletionLog(folder) if options.log_completions else None
        arguments["has_solutions"] = any("solution" in names for names in _columns(splits).values())
    if options.method == "ppo":
        arguments["ptx_rows"] = ptx_rows and ptx_rows.dataset
    with explaining_memory(forecast, lambda: "loading the models"):
        arguments |= _models(options, source, cast, peft_config, checked)
        if pool:
            rewards, arguments["judges"] = cast.rewards(options, config.device)
            # Under ZeRO-3 every rank must call a reward model equally often.
            models = Pool(
                [InTrainer(Scorer(rewards, _columns(splits)))], pool.skips, 0 if zero_stage(options) == 3 else math.inf
            )
            arguments |= {"scoring": Scoring(pool, models), "plugins": [reward.function for reward in rewards]}
        return Run(options, splits, folder, _trainer(options, source, folder, batching, arguments), forecast)


def _models(
    options: Options, source: ModelSource, cast: AuxModels, peft_config: Any, rows: Tokenised
) -> dict[str, Any]:
    """Here the weights load. Only from_pretrained knows a whole checkpoint's names, which may not be the model's."""
    start = options.resume_from_checkpoint
    resumes = start and options.tuner_type == "full" and (options.resume_only_model or not options.deepspeed)
    weights = replace(source, path=str(start)) if resumes else source
    if resumes and source.new_token_ids:  # the checkpoint's embedding has grown already
        text_config = source.config.get_text_config()
        text_config.vocab_size = max(text_config.vocab_size, len(source.tokenizer))
    base = load_base(options, weights)
    base.config._name_or_path = base.name_or_path = source.path  # from where TRL loads the reference
    if options.method == "rm":
        add_score_head(base, options, weights, spread=0.02)
    tokens = tokens_to_train(options, source, base, rows)
    if peft_config:
        train_token_rows(peft_config, base, tokens, whole_layers=zero_stage(options) == 3)
    return {**cast.load(options, base), "model": with_adapter(base, options, tokens=tokens)}


def _trainer(
    options: Options, source: ModelSource, folder: RunFolder, batching: MicroBatching, arguments: dict[str, Any]
) -> PieceTrainer:
    trainer = TRAINERS[options.method](options, **arguments)
    trainer.remove_callback(PrinterCallback)
    folder.write_args(options)
    start = _Start(trainer, batching, bool(source.multimodal))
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
    if not source.multimodal or not (options.streaming or tally.first_with(*MEDIA)):
        require(
            not (source.multimodal and options.freeze_llm),
            "--freeze_llm true leaves only the vision parts to train, and the data has no pictures. Leave it out.",
        )
        return None
    return source.multimodal.probe(with_clip=options.streaming or "videos" in tally.traits)


def _columns(splits: Splits) -> dict[str, set[str]]:
    named = {"--dataset": splits.train, "the validation data": splits.validation}
    return {name: tally_of(selections).columns for name, selections in named.items() if selections}


def _callbacks(options: Options, folder: RunFolder, peak_memory: PeakMemory) -> list[Any]:
    stopping = [EarlyStoppingCallback(options.early_stop_interval)] if options.early_stop_interval else []
    return [Recorder(folder, peak_memory), Progress(not options.disable_tqdm, peak_memory), *stopping]
