"""From checked options and rows to a run that is ready to go."""

from dataclasses import replace
from pkgutil import resolve_name

from datasets import Dataset
from peft import LoraConfig, PeftConfig
from transformers import Mxfp4Config, PreTrainedModel, PrinterCallback, TrainerCallback

from swiftrl.commands.agents import describe, open_episode_loop, with_server_agent
from swiftrl.commands.aux_models import open_aux_models
from swiftrl.commands.datasets import mixed_in_rows, settle_packing, sft_flag, training_sets
from swiftrl.commands.encoding import open_encoder
from swiftrl.commands.engine import check_engine, context_needed, with_server_limits
from swiftrl.commands.folders import run_folder
from swiftrl.commands.held_out import held_out_prompts, prompt_encoder
from swiftrl.commands.memory_estimate import MemoryEstimate, checked_job, explaining_memory
from swiftrl.commands.micro_batching import MicroBatching
from swiftrl.commands.new_tokens import tokens_to_train
from swiftrl.commands.run import Run
from swiftrl.commands.summary import print_plan
from swiftrl.console import notice, quoted, say
from swiftrl.data.encode import Encoder
from swiftrl.data.media.inputs import Prompt
from swiftrl.data.rows import MEDIA
from swiftrl.data.splits import Splits, stats_of
from swiftrl.data.tokenised import Tokenised
from swiftrl.distributed import fsdp
from swiftrl.distributed.zero import loading_teacher
from swiftrl.errors import require
from swiftrl.model.device import choose_device
from swiftrl.model.divisors import check_divisors
from swiftrl.model.families import is_mxfp4
from swiftrl.model.load import causal_lm, load_base, with_adapter, with_adapter_shape
from swiftrl.model.parts import Parts
from swiftrl.model.score_head import add_score_head
from swiftrl.model.source import ModelSource
from swiftrl.model.token_rows import train_token_rows
from swiftrl.model.tuner import freeze, new_adapter_config, skeleton
from swiftrl.options.options import Options
from swiftrl.options.parallel import check_parallel
from swiftrl.options.zero import shards_every_weight
from swiftrl.rewards.pool import Pool
from swiftrl.rollout.vllm.remote import connect
from swiftrl.runs.completions import CompletionLog
from swiftrl.runs.late_skips import LateSkips
from swiftrl.runs.memory import PeakMemory
from swiftrl.runs.progress import Progress
from swiftrl.runs.recorder import Recorder
from swiftrl.runs.timing import Timing
from swiftrl.train.callbacks import flag_callbacks
from swiftrl.train.config import check_projected_layers, trl_config
from swiftrl.train.generated_scores import GeneratedScores, HeldOutPrompts
from swiftrl.train.method import Resources
from swiftrl.train.trackers import own_trackers
from swiftrl.train.trainer import PolicyTrainer, ReferenceTrainer, StepMixin
from swiftrl.train.vision import Vision


class _Start(TrainerCallback):
    """Under DeepSpeed a model can first run as training begins, so the parity check and the plan wait for that."""

    def __init__(
        self, trainer: StepMixin, batching: MicroBatching, encoder: Encoder, prompts: HeldOutPrompts | None
    ) -> None:
        self.trainer, self.batching, self.encoder, self.prompts = trainer, batching, encoder, prompts

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        trainer, runner = self.trainer, self.trainer.runner
        trainer.setup()
        if trainer.options.generates_in_evaluation:
            trainer.generated_scores = GeneratedScores(trainer.method, self.encoder, self.prompts)
        self.batching.try_out(trainer.method)
        parts = Parts(causal_lm(trainer.model)) if runner.vision else None
        with runner.backend.plain_layers():
            print_plan(trainer.options, trainer.model, runner.mode, parts)
        say(f"Batching {self.batching}\n")


def assemble(options: Options, splits: Splits) -> Run:
    servers = connect(options) if options.engine == "server" else {}
    if servers:
        options = with_server_agent(with_server_limits(options, servers), servers)
    options, source, encoder = open_encoder(options, splits)
    options = choose_device(options, source.config.dtype)
    check_parallel(options)  # again, now that the precision is known
    check_engine(options, source, servers)
    options = _without_conflicts(options, source)
    options = settle_packing(options)
    peft_config = _check_tuning(options, source)
    if isinstance(peft_config, LoraConfig):  # adapters on bare weights take no dropout
        options = replace(options, lora_dropout=peft_config.lora_dropout)
    image = _probe(options, source, splits)
    options, episode_loop = open_episode_loop(options, encoder, set().union(*_columns(splits).values()))
    columns = (
        _columns(splits)
        if options.has_rewards
        else {"the validation data": stats_of(splits.validation).columns | {"labels"}}
    )
    pool = Pool.of(options, source.tokenizer, columns) if options.calls_rewards else None
    aux = open_aux_models(options, source, has_media=bool(image))
    job = None if source.is_encoder else checked_job(options, source)
    config = trl_config(options)  # which also starts the process group, if there are several ranks
    if is_mxfp4(source.config):  # for TRL, which loads full tuning's reference
        config.model_init_kwargs["quantization_config"] = Mxfp4Config(dequantize=True)
    sft_rows = mixed_in_rows(options, splits, encoder)
    train_set, validation, checked, counts = training_sets(options, splits, encoder)
    eval_set, eval_sizes = (validation.dataset, validation.set_sizes) if validation else (None, {})
    if options.engine == "colocate":
        options = replace(options, vllm_max_model_len=context_needed(options, source, [train_set, eval_set]))
    options = _with_data_facts(options, checked, sft_rows)
    for_prompts = prompt_encoder(options, source, encoder)
    held_out = held_out_prompts(splits, for_prompts) if options.predict_with_generate else None

    folder = run_folder(options, splits)
    config.output_dir = str(folder.path)
    say("\n".join([f"Run      {folder.path}", f"Data     {counts}", *aux.lines(options)]))
    if episode_loop:
        say(describe(episode_loop))
    if options.system is not None and "system" not in options.given:
        say(f"System   as in the checkpoint: {quoted(options.system, 200) if options.system else 'none'}")
    if options.resume_from_checkpoint:
        say(f"Resume   from {options.resume_from_checkpoint}")
    estimate = MemoryEstimate.of(replace(job, options=options), source, checked) if job else None
    peak_memory = PeakMemory(config.device, beside_vllm=options.engine == "colocate")
    batching = MicroBatching(options, estimate, checked, folder, peak_memory, source.is_encoder)
    if estimate:
        estimate.announce()
        options = replace(options, planned_share=estimate.given.memory.share or options.planned_share)

    callbacks = [Recorder(folder, peak_memory), Progress(not options.disable_tqdm, peak_memory)]
    callbacks += own_trackers(options, config)
    vision = None
    if source.multimodal:
        from swiftrl.data.media.loader import MediaLoader

        vision = Vision(
            MediaLoader(source.multimodal.processing, checked.dataset), LateSkips(folder, splits.skipped), image
        )
        callbacks.append(vision.skips)
    with explaining_memory(estimate, lambda: "loading the models"):
        base, trained_tokens = _load_base(options, source, peft_config, checked)
        reference = {"ref_model": aux.reference.frozen()} if aux.reference else {}
        if reference and options.fsdp:  # before TRL would move all of it to the GPU
            fsdp.shard(reference["ref_model"], options, config.device)
        teacher = None
        if aux.teacher:
            with loading_teacher(options, config):
                teacher = aux.teacher.frozen()
        critic = aux.load_critic(options, base)
        policy = with_adapter(base, options, tokens=trained_tokens)
        callbacks += flag_callbacks(options, base)
        if options.adapters:
            options = with_adapter_shape(options, policy)
        rewards = aux.rewards(options, pool, columns, config.device) if pool else None
        if rewards and options.has_rewards and options.log_completions:
            rewards = replace(rewards, completion_log=CompletionLog(folder))
        sft_set = sft_rows and sft_rows.dataset
        resources = Resources(
            folder.path, train_set, eval_set, servers, rewards, teacher, critic, sft_set, episode_loop, eval_sizes,
            aux.teacher_server,
        )  # fmt: skip
        no_rows = Dataset.from_dict({}) if options.eval_use_evalscope else None  # the Trainer evaluates only with a set
        method_class = resolve_name(options.spec.path)
        timing = Timing(lambda: trainer.runner.current_options(), peak_memory)
        trainer: StepMixin = (ReferenceTrainer if options.trl_prepares_reference else PolicyTrainer)(
            options, source, vision, timing, lambda runner: method_class(runner, resources),
            model=policy, args=config, peft_config=peft_config, processing_class=source.tokenizer,
            train_dataset=train_set, eval_dataset=eval_set or no_rows, callbacks=callbacks, **reference,
        )  # fmt: skip
        trainer.remove_callback(PrinterCallback)
        batching.attach(trainer.runner)
        start = _Start(
            trainer, batching, for_prompts, HeldOutPrompts(*held_out, rewards) if held_out and rewards else None
        )
        if options.deepspeed:
            trainer.callback_handler.callbacks.insert(0, start)
        else:
            start.on_train_begin()
    return Run(options, splits, folder, trainer, estimate)


def _load_base(
    options: Options, source: ModelSource, peft_config: PeftConfig | None, rows: Tokenised
) -> tuple[PreTrainedModel, list[int]]:
    """The policy without its adapters, and the tokens whose embeddings those are to train."""
    start = options.resume_from_checkpoint
    # A full checkpoint may store weights under other names than the model's, which only from_pretrained knows.
    resumes = start and options.tuner_type == "full" and (options.resume_only_model or not options.deepspeed)
    weights = replace(source, path=str(start)) if resumes else source
    if resumes and source.new_token_ids:  # the checkpoint's embedding has grown already
        text_config = source.config.get_text_config()
        text_config.vocab_size = max(text_config.vocab_size, len(source.tokenizer))
    base = load_base(options, weights)
    base.config._name_or_path = base.name_or_path = source.path  # from where TRL loads the reference
    if options.spec.has_score_head and not source.is_encoder:
        add_score_head(base, options, weights, spread=0.02)
    tokens = tokens_to_train(options, source, base, rows)
    if peft_config:
        train_token_rows(peft_config, base, tokens, whole_layers=shards_every_weight(options))
    return base, tokens


def _without_conflicts(options: Options, source: ModelSource) -> Options:
    """Turn off the router loss for a model without a router, and packing for NEFTune."""
    if options.router_aux_loss_coef and not hasattr(source.config.get_text_config(), "output_router_logits"):
        notice("--router_aux_loss_coef: no effect, since this model gives no router logits.")
        options = replace(options, router_aux_loss_coef=0.0)
    if options.neftune_noise_alpha and options.padding_free:
        notice("--neftune_noise_alpha scales its noise by the length of a row, so batches stay padded.")
        return replace(options, padding_free=False, share_prefix=False)
    return options


def _with_data_facts(options: Options, rows: Tokenised, sft_rows: Tokenised | None) -> Options:
    """Add what args.json records of the data."""
    targets = rows.target_fingerprint
    if sft_rows:
        targets += f"; --{sft_flag(options)} {sft_rows.fingerprint}"
    return replace(
        options, data_fingerprint=rows.fingerprint, target_fingerprint=targets, trained_on_reasoning=rows.thinks
    )


def _check_tuning(options: Options, source: ModelSource) -> PeftConfig | None:
    """Try the tuning flags on a model without weights, and return the adapters' config."""
    model = skeleton(options, source)
    if options.tuner_type == "full":
        freeze(options, source, model)
    check_projected_layers(options, model)
    if not source.is_encoder:
        check_divisors(options, source, model)
    if options.max_tokens_per_micro_batch and (term := options.micro_batch_term):
        notice(
            f"--max_tokens_per_micro_batch does not split training micro-batches: {term} is defined over a micro-batch."
        )
    return new_adapter_config(options, source, model, scores=options.spec.has_score_head)


def _probe(options: Options, source: ModelSource, splits: Splits) -> Prompt | None:
    """An image for the parity checks, if the data has any, or is a stream that may have."""
    stats = stats_of(splits.train + splits.validation)
    if not source.multimodal or not (options.streaming or options.eval_use_evalscope or stats.first_with(*MEDIA)):
        require(
            not (source.multimodal and options.freeze_llm),
            "--freeze_llm true leaves only the vision parts to train, and the data has no images. Leave it out.",
        )
        return None
    return source.multimodal.probe(MEDIA if options.streaming else stats.traits.keys() & MEDIA or ["images"])


def _columns(splits: Splits) -> dict[str, set[str]]:
    named = {"--dataset": splits.train, "the validation data": splits.validation}
    return {name: stats_of(selections).columns for name, selections in named.items() if selections}
