"""The device, and the precision that suits it."""

from dataclasses import replace
from importlib.util import find_spec

import torch

from swiftrl.console import notice
from swiftrl.errors import UserError
from swiftrl.model.allocator import keep_freed_memory, limit_kernel_cache
from swiftrl.options import environment
from swiftrl.options.no_effect import notice_no_effect, switched_on
from swiftrl.options.options import Options
from swiftrl.options.resolve import resolve_mixed_precision


def choose_device(options: Options, stored_dtype: torch.dtype | None) -> Options:
    """Fill in the options that depend on the device."""
    options = replace(options, use_cpu=options.use_cpu or not torch.cuda.is_available())
    if options.use_cpu:
        keep_freed_memory()
        limit_kernel_cache()
    else:
        avoid_cudnn_attention()
    options = choose_precision(options, stored_dtype, computes_bfloat16(options.use_cpu))
    if options.streaming or (options.use_cpu and "dataloader_num_workers" not in options.given):
        # A CPU's cores are busy training, and a stream has one reader.
        options = replace(options, dataloader_num_workers=0)
    if "dataloader_num_workers" in options.given and options.dataloader_num_workers > environment.cores():
        notice(f"--dataloader_num_workers is above the {environment.cores()} cores here, which may slow the run.")
    frozen = switched_on(options, "offload_ref_model offload_reward_model offload_teacher_model")
    notice_no_effect(options, options.use_cpu, frozen, "on memory, since this run is on the CPU")
    if options.use_liger_kernel and (options.use_cpu or not find_spec("liger_kernel")):
        notice("--use_liger_kernel: no effect without a GPU and the package liger-kernel.")
        options = replace(options, use_liger_kernel=False)
    return options


def avoid_cudnn_attention() -> None:
    """cuDNN builds and keeps a graph for every new sequence length, and decoding has a new length at each token."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def choose_precision(options: Options, stored_dtype: torch.dtype | str | None, has_bfloat16: bool) -> Options:
    if options.torch_dtype is None:
        options = replace(options, torch_dtype=_native_dtype(options, stored_dtype, has_bfloat16))
    options = resolve_mixed_precision(options)
    if options.use_cpu and (options.fp16 or options.torch_dtype == "float16"):
        raise UserError("float16 needs a GPU. Use --torch_dtype float32 or bfloat16, without --fp16.")
    if options.fp16 and options.torch_dtype == "bfloat16":
        raise UserError("--fp16 true cannot train bfloat16 weights. Use --torch_dtype float16, or leave out --fp16.")
    if options.bf16 and not options.use_cpu and not has_bfloat16:
        raise UserError("this GPU has no bfloat16. Use --torch_dtype float16, without --bf16.")
    return options


def _native_dtype(options: Options, stored_dtype: torch.dtype | str | None, has_bfloat16: bool) -> str:
    stored = str(stored_dtype).removeprefix("torch.")
    if stored not in ("bfloat16", "float16"):
        return "float32"
    if (stored == "bfloat16" or options.bf16) and not options.fp16 and has_bfloat16:
        return "bfloat16"
    return "float32" if options.use_cpu else "float16"


def computes_bfloat16(cpu: bool) -> bool:
    if not cpu:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def device_name(options: Options) -> str:
    threads = torch.get_num_threads()
    name = f"CPU, {threads} thread{'s' if threads > 1 else ''}" if options.use_cpu else torch.cuda.get_device_name()
    return name if options.world_size == 1 else f"{options.world_size} x {name}"
