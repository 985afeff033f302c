"""Translates LLaMA-Factory's configs for a trained model: export, chat, api, and `do_predict` without training."""

import os
from pathlib import Path
from typing import Any

from swiftrl.errors import UserError, did_you_mean, require
from swiftrl.options import unsupported
from swiftrl.options.config_file import as_words
from swiftrl.options.environment import API_KEY
from swiftrl.options.llama_factory import RENAMED, VARIABLES, Command, Settings, listed
from swiftrl.options.llama_factory_defaults import SAMPLING
from swiftrl.options.options import FLAG_GROUPS, flags_in

COMMANDS = {"export": "export", "chat": "infer", "api": "deploy", "predict": "infer"}
RENAMED_HERE = RENAMED | {
    "export_dir": "output_dir", "export_hub_model_id": "hub_model_id", "export_quantization_bit": "quant_bits",
    "export_quantization_dataset": "dataset", "export_quantization_nsamples": "quant_n_samples",
    "export_quantization_maxlen": "max_length", "infer_dtype": "torch_dtype", "vllm_maxlen": "vllm_max_model_len",
    "vllm_gpu_util": "vllm_gpu_memory_utilization", "vllm_config": "vllm_engine_kwargs",
    "per_device_eval_batch_size": "max_batch_size",
}  # fmt: skip
# The checkpoint says how it was trained, and an export's format and device are not a choice here.
UNNEEDED = """
    finetuning_type stage do_train do_eval do_predict predict_with_generate export_device export_legacy_format
    overwrite_cache overwrite_output_dir dataloader_num_workers ddp_timeout report_to plot_loss flash_attn
    vllm_max_lora_rank quantization_method
"""


def translate_use(name: str, settings: Settings) -> Command:
    command = COMMANDS[name]
    flags: dict[str, Any] = {"export": _export, "chat": _generation, "api": _api, "predict": _predict}[name](settings)
    variables = {variable: str(settings.take(key)) for key, variable in VARIABLES.items() if key in settings.values}
    if name == "api" and (key := os.environ.get("API_KEY")):
        os.environ[API_KEY] = key
    if os.environ.get("USE_MODELSCOPE_HUB", "").lower() in ("1", "true"):
        flags["use_hf"] = False
    known, of_training = flags_in(*FLAG_GROUPS[command]), flags_in(*FLAG_GROUPS["rlhf"])
    for key, value in settings.values.items():
        flag = RENAMED_HERE.get(key, key)
        if key in UNNEEDED.split() or (name == "predict" and flag in of_training and flag not in known):
            continue
        if flag in known or unsupported.is_known(flag):
            flags[flag] = listed(value) if flag in known and known[flag].is_list else value
        elif str(value).lower() not in ("false", "no", "off"):
            nearest = did_you_mean(key, [*RENAMED_HERE, *known])
            raise UserError(f"`{key}` in {settings.file} is not supported in {name}.{nearest or ' Leave it out.'}")
    return Command(variables, [command, *as_words({"model": None} | flags, known)])


def _export(settings: Settings) -> dict[str, Any]:
    values = settings.values
    require("export_dir" in values, f"{settings.file} has no `export_dir`. Give the folder to write.")
    flags = {"merge_lora": True, "max_shard_size": f"{int(settings.number('export_size', 5))}GB"}
    if "export_quantization_bit" in values:
        flags |= {"quant_method": "gptq", "quant_n_samples": 128, "max_length": 1024}
    require(
        "quantization_bit" not in values,
        "an export is quantised by `export_quantization_bit`. Leave out `quantization_bit`.",
    )
    return flags | {"push_to_hub": "export_hub_model_id" in values or None}


def _generation(settings: Settings) -> dict[str, Any]:
    backend = settings.choice("infer_backend", "huggingface", ["huggingface", "hf", "vllm"])
    if backend != "vllm":
        for key in [key for key in settings.values if key.startswith("vllm_")]:
            settings.take(key)
    flags: dict[str, Any] = {"infer_backend": "vllm" if backend == "vllm" else "transformers", **SAMPLING}
    if not settings.switch("do_sample", True):
        flags |= {"temperature": 0, "top_p": None, "top_k": None}
        for key in ("temperature", "top_p", "top_k"):
            settings.take(key)
    return flags


def _api(settings: Settings) -> dict[str, Any]:
    """LLaMA-Factory listens on every address unless API_HOST is set. Here that takes API_HOST=0.0.0.0."""
    address = {"host": os.environ.get("API_HOST"), "port": os.environ.get("API_PORT")}
    return _generation(settings) | address | {"served_model_name": os.environ.get("API_MODEL_NAME", "gpt-3.5-turbo")}


def _predict(settings: Settings) -> dict[str, Any]:
    require("eval_dataset" in settings.values, f"`do_predict` in {settings.file} needs `eval_dataset`. Name one.")
    settings.take("dataset")
    path = Path(str(settings.take("output_dir", "trainer_output")), "completions.jsonl")
    flags = {"dataset_dir": "data", "max_length": 2048, "truncation_strategy": "left", "metric": "rouge"}
    return _generation(settings) | flags | {"do_predict": True, "result_path": path}
