"""The summary that a run prints before it starts."""

from collections.abc import Sized

from transformers import PreTrainedModel

from swiftrl.console import notice, quoted, say
from swiftrl.data.skipped import Skipped
from swiftrl.data.tokenised import Tokenised
from swiftrl.distributed import shards
from swiftrl.model.device import device_name
from swiftrl.model.parts import AUDIO_PARTS, TITLES, Parts
from swiftrl.options.engines import server_urls
from swiftrl.options.options import LORA, Options
from swiftrl.options.zero import offloads, zero_stage
from swiftrl.packing.mode import ForwardMode
from swiftrl.redact import redacted


def data_line(
    options: Options, train: Tokenised, train_set: Sized, validation: Tokenised | None, skipped: Skipped, limit: int
) -> str:
    counts = [f"{'streamed; checked the first ' if options.streaming else ''}{len(train.dataset):,} training rows"]
    if options.packing and not options.streaming:
        counts.append(f"in {len(train_set):,} packs of up to {options.packing_length} tokens")
    if validation:
        counts.append(f"{len(validation.dataset):,} held out")
    if truncated := train.truncated + (validation.truncated if validation else 0):
        counts.append(f"{truncated:,} truncated to {limit} tokens")
    if skipped:
        counts.append(f"{len(skipped):,} skipped, listed in skipped_rows.jsonl:\n{skipped.reasons()}")
    return ", ".join(counts)


def notice_overlap(options: Options, train: Tokenised, validation: Tokenised | None) -> None:
    has_own_prompts = options.use_gym_env or options.environment  # its rows' messages may all be the same
    if validation and not has_own_prompts and (shared := validation.count_in(train)):
        notice(
            f"{shared:,} of the {len(validation.dataset):,} held-out rows are also in the training data, so the "
            "evaluation will look better than it should."
        )


def print_plan(options: Options, model: PreTrainedModel, packing: ForwardMode, parts: Parts | None) -> None:
    quantised = model.num_parameters() if options.quant_method else 0  # it counts both 4-bit weights in a byte
    total = quantised or sum(map(shards.size, model.parameters()))
    trained = sum(shards.size(parameter) for parameter in model.parameters() if parameter.requires_grad)
    tuning = f"LoRA rank {options.lora_rank}" if options.tuner_type in LORA else f"{options.tuner_type} tuning"
    mixed = "bfloat16" if options.bf16 else "float16" if options.fp16 else options.torch_dtype
    precision = options.torch_dtype if mixed == options.torch_dtype else f"{options.torch_dtype} mixed with {mixed}"
    batch = options.global_batch
    unit = "pairs" if options.row_kind == "pairs" else "rows"
    if options.has_rewards:
        unit = f"completions in groups of {options.num_generations}" if options.num_generations > 1 else "completions"
        if options.num_iterations > 1 or options.generation_batch_size != batch:
            unit += f", from rollouts of {options.generation_batch_size}"
        if options.num_iterations > 1:
            unit += f" that are used {options.num_iterations} times"
    unit = "packs" if options.packing else unit
    tuning += _quantisation(options, model, total) if options.quant_method else ""
    say(f"Model    {options.model}, {tuning}: {trained / 1e6:,.2f}M of {total / 1e6:,.2f}M parameters train")
    if parts:
        _print_parts(options, parts)
    say(f"Device   {device_name(options)}, {precision}{_sharding(options)}")
    if options.engine:
        say(f"Sampler  {_engine(options)}")
    if options.has_task:
        say(f"Task     {_task(options)}")
    say(f"Step     {options.method if options.has_task else options.method.upper()} on {batch} {unit}; {packing}")


def _task(options: Options) -> str:
    if options.task_type == "embedding":
        return f"{options.loss_type[0]}, with {options.pooling} pooling"
    if options.task_type != "seq_cls":
        return f"{options.loss_type[0]}, with up to {options.max_negative_samples} negatives for each positive"
    names = f": {quoted(', '.join(options.class_names), 200)}" if options.class_names else ""
    return f"{str(options.problem_type).replace('_', ' ')}, with {options.num_labels} outputs{names}"


def _quantisation(options: Options, model: PreTrainedModel, total: int) -> str:
    """Describe what is quantised. bitsandbytes covers only linear layers, which an MoE's fused experts are not."""
    experts = sum(p.numel() for name, p in model.named_parameters() if "experts" in name and p.ndim == 3)
    if not experts:
        return f" on {options.quant_bits}-bit weights"
    notice(
        f"--quant_bits {options.quant_bits} saves little memory here: the experts, {experts / total:.0%} of the "
        f"weights, cannot be quantised, and stay in {options.torch_dtype}."
    )
    return f" on {options.torch_dtype} experts, with the other linear layers in {options.quant_bits} bits"


def _sharding(options: Options) -> str:
    moved = [name for name, what in (("optimizer", "optimizer"), ("weights", "param")) if offloads(options, what)]
    engine = f", ZeRO-{zero_stage(options)}" if options.deepspeed else ", FSDP2" if options.fsdp else ""
    sizes = zip(("sequence", "tensor", "expert"), options.parallel_sizes, strict=True)
    split = "".join(f", {kind} parallel {size}" for kind, size in sizes if size > 1)
    return engine + (f" with the {' and '.join(moved)} offloaded" if moved else "") + split


def _engine(options: Options) -> str:
    where = f"at {', '.join(map(redacted, server_urls(options)))}" if options.engine == "server" else "colocated"
    words = [f"vLLM {where}", f"context {options.vllm_max_model_len}"]
    if options.engine == "colocate" and options.vllm_tensor_parallel_size > 1:
        words.append(f"tensor parallel {options.vllm_tensor_parallel_size}")
    if options.has_adapters:
        words.append("adapters sent apart" if options.vllm_enable_lora else "adapters merged")
    if options.async_generate:
        words.append("one rollout ahead")
    return ", ".join(words)


def _print_parts(options: Options, parts: Parts) -> None:
    titles = AUDIO_PARTS | TITLES
    counts = {part: sum(shards.size(p) for p in parts.parameters(part) if p.requires_grad) for part in titles}
    shown = [part for part in titles if parts.parameters(part) and (options.has_audio or part in TITLES)]
    words = [f"{titles[part]} {f'{counts[part]:,} train' if counts[part] else 'frozen'}" for part in shown]
    say(f"Parts    {'; '.join(words)}")
    if counts["vit"] and options.freeze_vit and options.tuner_type not in ("full", "lora_llm") and not options.adapters:
        notice("the named layers are in the vision tower too, so it trains. --target_modules all-linear leaves it out.")
    for flag, part in (("vit_lr", "vit"), ("aligner_lr", "aligner"), ("vit_gradient_checkpointing", "vit")):
        if getattr(options, flag) and not counts[part] + counts[f"audio_{part}"]:
            notice(f"--{flag}: no effect, since the {TITLES[part]} is frozen. Add --freeze_{part} false.")
