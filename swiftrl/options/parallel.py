"""Which layouts go together, as far as the flags tell. `model/divisors.py` has what depends on the model."""

from collections.abc import Iterator

from swiftrl.errors import UserError
from swiftrl.options.options import Options
from swiftrl.options.zero import zero_stage

SIZES = ("sequence_parallel_size", "deepspeed_autotp_size", "expert_parallel_size")
FSDP_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd")  # those that take FSDP2's distributed tensors
SPLIT_METHODS = ("sft", "dpo", "grpo")  # those that tensor and expert parallelism are tested with


def check_parallel(options: Options) -> None:
    if problem := next(parallel_problems(options, options.world_size), None):
        raise UserError(problem)


def parallel_problems(options: Options, ranks: int) -> Iterator[str]:
    """Yield each reason why this layout cannot run, with its fix. The planner tries only layouts that have none."""
    for name in SIZES:
        # The product of the sequence and tensor sizes must divide the ranks.
        room = ranks // options.deepspeed_autotp_size if name == "sequence_parallel_size" else ranks
        if room % (size := getattr(options, name)):
            what = f"{ranks} process{'es' * (ranks > 1)}" if room == ranks else f"{room} tensor-parallel groups"
            yield f"--{name} {size} does not divide the {what}. Use {nearest(size, room)}, or set NPROC_PER_NODE."
    if options.sequence_parallel_size > 1:
        if not options.padding_free:
            yield "--sequence_parallel_size splits packed rows. Leave out --padding_free false."
        if options.neftune_noise_alpha:
            yield "--sequence_parallel_size splits packed rows, and --neftune_noise_alpha pads them. Leave out one."
    if options.fsdp:
        yield from _fsdp_problems(options, ranks)
    for name in SIZES[1:]:
        if getattr(options, name) > 1:
            yield from _split_weight_problems(options, f"--{name}")


def nearest(size: int, count: int) -> str:
    """The divisors of `count` on either side of `size`."""
    divisors = [each for each in range(1, count + 1) if count % each == 0]
    around = [each for each in divisors if each < size][-1:] + [each for each in divisors if each > size][:1]
    return " or ".join(map(str, around))


def _fsdp_problems(options: Options, ranks: int) -> Iterator[str]:
    if options.deepspeed:
        yield "--fsdp and --deepspeed each shard the model. Keep one."
    if ranks == 1:
        yield "--fsdp shards over several processes. Set NPROC_PER_NODE, or use --deepspeed zero3_offload."
    if options.quant_method:
        yield "--fsdp cannot shard quantised weights. Leave out --quant_bits, or use --deepspeed zero2."
    if options.fp16 or options.torch_dtype == "float16":
        yield "--fsdp has no loss scaling for float16. Use --torch_dtype bfloat16, or --deepspeed zero3."
    if options.has_adapters and not options.ref_model and options.ref_adapters not in ([], options.adapters):
        yield "--fsdp cannot add --ref_adapters to a sharded model. Name their base with --ref_model."
    if options.optim not in FSDP_OPTIMIZERS:
        yield f"--fsdp cannot shard --optim {options.optim}. Use one of {', '.join(FSDP_OPTIMIZERS)}."
    if options.save_only_model and options.load_best_model_at_end:
        yield "under --fsdp, --load_best_model_at_end needs whole checkpoints. Leave out --save_only_model."
    if options.init_weights.startswith(("pissa", "olora")):
        yield f"--init_weights {options.init_weights} rewrites weights that --fsdp shards. Use --deepspeed zero2."


def _split_weight_problems(options: Options, flag: str) -> Iterator[str]:
    """DeepSpeed's AutoTP and AutoEP replace a model's layers with layers that hold a part of the weights."""
    if options.has_adapters and options.deepspeed_autotp_size > 1:
        yield f"{flag} cannot split layers that have adapters. Add --tuner_type full, or use --fsdp fsdp2 instead."
    # ZeRO-1 and ZeRO-2 refuse a mixture whose experts do not train.
    stages = [0] if options.has_adapters and options.expert_parallel_size > 1 else [1, 2]
    if options.fsdp or not options.deepspeed or zero_stage(options) not in (*stages, None):
        presets = " or ".join(f"zero{stage}" for stage in stages)
        yield f"{flag} with --tuner_type {options.tuner_type} needs --deepspeed {presets}. Use that."
    if options.deepspeed_autotp_size > 1 and options.expert_parallel_size > 1:
        yield "--deepspeed_autotp_size is for dense models, and --expert_parallel_size for mixtures. Keep one."
    if options.method not in SPLIT_METHODS or options.loads_teacher:
        yield f"{flag} is for SFT, DPO and GRPO without a teacher. Use --fsdp fsdp2 or --deepspeed zero3 instead."
    if options.quant_method:
        yield f"{flag} cannot split quantised weights. Leave it out, or --quant_method and --quant_bits."
    # With --save_on_each_node, DeepSpeed would write only some ranks' parts.
    for name in ("sync_ref_model", "target_parameters", "ref_model", "ref_adapters", "save_on_each_node"):
        if getattr(options, name):
            yield f"{flag} does not go with --{name}. Leave out one."
