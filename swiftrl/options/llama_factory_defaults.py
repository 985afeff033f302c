"""The defaults of LLaMA-Factory's keys that swiftrl has no flag for. A key at its default is ignored."""

from typing import Any

# Of LLaMA-Factory 0.9.5, and of transformers' TrainingArguments. Those that default to false or null need no entry.
DEFAULTS: dict[str, Any] = {
    "mix_strategy": "concat", "ignore_pad_token_for_loss": True, "loraplus_lr_embedding": 1e-6, "pissa_iter": 16,
    "module_dropout": 0, "oft_rank": 0, "oft_block_size": 32, "oft_target": "all", "pref_bco_weight": 0,
    "ppo_buffer_size": 1, "ppo_target": 6, "reward_model_type": "lora", "freeze_trainable_layers": 2,
    "freeze_trainable_modules": "all", "galore_target": "all", "galore_rank": 16, "galore_update_interval": 200,
    "galore_scale": 2, "galore_proj_type": "std", "apollo_target": "all", "apollo_rank": 16,
    "apollo_update_interval": 200, "apollo_scale": 32, "apollo_proj": "random", "apollo_proj_type": "std",
    "apollo_scale_type": "channel", "badam_mode": "layer", "badam_switch_mode": "ascending",
    "badam_switch_interval": 50, "badam_update_ratio": 0.05, "badam_mask_mode": "adjacent", "badam_verbose": 0,
    "asft_alpha": 0.1, "eaft_alpha": 1, "do_sample": True, "num_beams": 1, "length_penalty": 1,
    "skip_special_tokens": True, "use_fast_tokenizer": True, "init_special_tokens": "noise_init",
    "low_cpu_mem_usage": True, "use_reentrant_gc": True, "infer_backend": "huggingface", "offload_folder": "offload",
    "use_kv_cache": True, "infer_dtype": "auto", "audio_sampling_rate": 16000, "export_device": "cpu",
    "export_quantization_nsamples": 128, "export_quantization_maxlen": 1024, "vllm_maxlen": 4096,
    "vllm_gpu_util": 0.7, "vllm_max_lora_rank": 32, "sglang_maxlen": 4096, "sglang_mem_fraction": 0.7,
    "sglang_tp_size": -1, "sglang_lora_backend": "triton", "ray_num_workers": 1, "profiler_wait_steps": 1,
    "profiler_warmup_steps": 1, "profiler_active_steps": 1, "profiler_repeat": 1, "profiler_record_shapes": True,
    "profiler_profile_memory": True, "profiler_with_stack": True, "fp8_backend": "auto", "model_revision": "main",
    "hub_strategy": "every_save", "fsdp": "", "fp16_opt_level": "O1", "half_precision_backend": "auto",
    "past_index": -1, "save_safetensors": True,
}  # fmt: skip
# LLaMA-Factory's sampling settings, which only PPO uses.
SAMPLING = {"temperature": 0.95, "top_p": 0.7, "top_k": 50, "max_new_tokens": 1024, "repetition_penalty": 1.0}


def is_default(value: Any, default: Any) -> bool:
    try:
        return float(value) == float(default)
    except (TypeError, ValueError):
        return str(value).lower() == str(default).lower()
