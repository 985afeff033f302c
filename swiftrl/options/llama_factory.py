"""Translates a LLaMA-Factory config to a swiftrl command. Its defaults differ from ours, so they are passed too."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swiftrl.checkpoints import newest_intact, resume_flaw
from swiftrl.console import notice
from swiftrl.errors import UserError, did_you_mean, require
from swiftrl.options import llama_factory_defaults, unsupported
from swiftrl.options.config_file import LLAMA_FACTORY_KEYS, as_words, read_config
from swiftrl.options.flag import BOOLEANS
from swiftrl.options.groups.scale import ZERO_PRESETS
from swiftrl.options.llama_factory_defaults import SAMPLING, is_default
from swiftrl.options.options import FLAG_GROUPS, flags_in

DEFAULTS = {
    "learning_rate": 5e-5, "lr_scheduler_type": "linear", "weight_decay": 0, "adam_beta2": 0.999,
    "per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "logging_steps": 500,
    "logging_first_step": False, "report_to": "none", "max_length": 2048, "dataset_dir": "data",
    "load_from_cache_file": True, "add_version": False, "save_final_model": True, "output_dir": "trainer_output",
    "enable_thinking": True,
}  # fmt: skip
RENAMED = {
    "model_name_or_path": "model", "adapter_name_or_path": "adapters", "eval_dataset": "val_dataset",
    "cutoff_len": "max_length", "preprocessing_num_workers": "dataset_num_proc", "default_system": "system",
    "buffer_size": "shuffle_buffer_size", "lora_target": "target_modules", "additional_target": "modules_to_save",
    "loraplus_lr_ratio": "lorap_lr_ratio", "freeze_vision_tower": "freeze_vit", "freeze_language_model": "freeze_llm",
    "freeze_multi_modal_projector": "freeze_aligner", "dpo_label_smoothing": "label_smoothing",
    "kto_chosen_weight": "desirable_weight", "kto_rejected_weight": "undesirable_weight",
    "ref_model_adapters": "ref_adapters", "reward_model_adapters": "reward_adapters", "ppo_epochs": "num_ppo_epochs",
    "ppo_whiten_rewards": "whiten_rewards", "quantization_bit": "quant_bits",
    "quantization_type": "bnb_4bit_quant_type",
    "double_quantization": "bnb_4bit_use_double_quant", "enable_liger_kernel": "use_liger_kernel",
    "moe_aux_loss_coef": "router_aux_loss_coef", "early_stopping_steps": "early_stop_interval",
    "use_dft_loss": "enable_dft_loss", "swanlab_run_name": "run_name", "hf_hub_token": "hub_token",
}  # fmt: skip
NEGATED = {"overwrite_cache": "load_from_cache_file", "disable_gradient_checkpointing": "gradient_checkpointing"}
VARIABLES = {
    "image_max_pixels": "MAX_PIXELS", "image_min_pixels": "MIN_PIXELS", "video_max_pixels": "VIDEO_MAX_PIXELS",
    "video_min_pixels": "VIDEO_MIN_PIXELS", "video_fps": "FPS", "video_maxlen": "FPS_MAX_FRAMES",
    "media_dir": "ROOT_IMAGE_DIR",
}  # fmt: skip
MEDIA_DEFAULTS = {"MAX_PIXELS": "589824", "VIDEO_MAX_PIXELS": "65536", "FPS_MAX_FRAMES": "128"}
NO_EFFECT = {
    "plot_loss": "every run draws its curves, in images/ and report.html",
    "compute_accuracy": "accuracy is always logged",
    "preprocessing_batch_size": "rows are tokenised a thousand at a time",
    "export_dir": "training exports nothing",
    "export_size": "training exports nothing",
    "max_length": "there it limits generation, as `max_new_tokens` does; a row's limit is `cutoff_len`",
}
ATTENTION = {"auto": None, "fa2": "flash_attention_2", "fa3": "flash_attention_3", "sdpa": "sdpa", "disabled": "eager"}
INTERLEAVING = {"interleave_under": "first_exhausted", "interleave_over": "all_exhausted"}
FLAGS = flags_in(*FLAG_GROUPS["rlhf"])


@dataclass(frozen=True)
class Command:
    variables: dict[str, str]
    words: list[str]


class Settings:
    """The keys that have not been translated yet."""

    def __init__(self, file: str, values: dict[str, Any]) -> None:
        self.file = file
        self.values = {key: value for key, value in values.items() if value not in (None, "None", "null")}
        for key, default in llama_factory_defaults.DEFAULTS.items():
            if is_default(self.values.get(key), default):
                del self.values[key]

    def take(self, key: str, default: Any = None) -> Any:
        return self.values.pop(key, default)

    def switch(self, key: str, default: bool = False) -> bool:
        return BOOLEANS[self.choice(key, str(default), list(BOOLEANS))]

    def is_on(self, key: str) -> bool:
        """Unlike `switch`, it leaves the key to be translated."""
        return BOOLEANS.get(str(self.values.get(key)).lower(), False)

    def choice(self, key: str, default: str, known: list[str]) -> str:
        value = str(self.take(key, default)).lower()
        if value not in known:
            raise UserError(f"`{key}: {value}` in {self.file} is not supported. Choose from: {', '.join(known)}.")
        return value

    def number(self, key: str, default: float) -> float:
        value = self.take(key, default)
        try:
            return float(value)
        except (TypeError, ValueError):
            raise UserError(f"`{key}: {value}` in {self.file} is not a number. Give one.") from None


def read_settings(file: str, overrides: list[str]) -> Settings:
    return Settings(file, read_config(file) | dict(map(_override, overrides)))


def settings_in(words: list[str]) -> Settings:
    """Read settings that are given as `--key value`, with no config file."""
    values = {key.replace("-", "_"): texts for key, texts in unsupported.values_by_flag(words).items()}
    given = {key: texts if texts[1:] else next(iter(texts), "true") for key, texts in values.items()}
    return Settings("the command line", given)


def translate(settings: Settings) -> Command:
    file = settings.file
    if not LLAMA_FACTORY_KEYS & settings.values.keys():
        raise UserError(f"{file} has no `model_name_or_path`. For a file of swiftrl's flags, use `swiftrl sft {file}`.")
    if not settings.switch("do_train", True):
        raise UserError(f"{file} asks for no training and no prediction. Set `do_train: true` or `do_predict: true`.")
    stage = settings.choice("stage", "sft", ["sft", "pt", "dpo", "kto", "rm", "ppo"])
    flags: dict[str, Any] = {"model": None, **DEFAULTS}
    for part in (_method, _sampling, _tuner, _data):
        flags |= part(settings, stage)
    flags |= _precision(settings, flags["tuner_type"])
    flags["attn_impl"] = ATTENTION[settings.choice("flash_attn", "auto", list(ATTENTION))]
    flags |= {name: not settings.switch(key) for key, name in NEGATED.items() if key in settings.values}
    variables = {name: str(settings.take(key)) for key, name in VARIABLES.items() if key in settings.values}
    if os.environ.get("USE_MODELSCOPE_HUB", "").lower() in ("1", "true"):
        flags["use_hf"] = False
    if settings.switch("use_swanlab"):
        settings.values["report_to"] = "swanlab"
        flags["swanlab_project"] = "llamafactory"
    command = stage if stage in ("sft", "pt") else "rlhf"
    flags |= _by_name(settings, command)
    _resolve_files(flags)
    if _declares_media(flags):
        variables = MEDIA_DEFAULTS | {"ROOT_IMAGE_DIR": str(flags["dataset_dir"])} | variables
        if flags.get("target_modules") and BOOLEANS.get(str(flags.get("freeze_vit", True)).lower()):
            # In LLaMA-Factory, named layers get no adapter in a frozen vision tower.
            names = "|".join(map(re.escape, flags.pop("target_modules")))
            flags["target_regex"] = rf"(?!.*(visual|vision_|connector)).*\.({names})"
    return Command(variables, [command, *as_words(flags, FLAGS)])


def _override(word: str) -> tuple[str, str | None]:
    key, equals, value = word.partition("=")
    if not equals:
        raise UserError(f"{word!r} is not a setting. Write key=value, and put any --flags after those.")
    return key, None if value in ("null", "None", "") else value


def _method(settings: Settings, stage: str) -> dict[str, Any]:
    loss = settings.choice("pref_loss", "sigmoid", ["sigmoid", "hinge", "ipo", "orpo", "simpo"])
    beta = settings.take("pref_beta", 0.1)
    nll = settings.number("pref_ftx", 0)
    gamma = settings.take("simpo_gamma", 0.5)
    require(
        not nll or not (stage == "kto" or (stage, loss) == ("dpo", "orpo")),
        f"`pref_ftx` in {settings.file} is not supported with KTO or ORPO. Leave it out.",
    )
    if stage == "ppo" and settings.choice("reward_model_type", "lora", ["lora", "full"]) == "lora":
        base = settings.values.get("model_name_or_path")
        return {"rlhf_type": stage, "reward_model": base, "reward_adapters": settings.take("reward_model")}
    if stage in ("sft", "pt"):
        return {}
    if stage != "dpo":
        return {"rlhf_type": stage, "beta": beta if stage == "kto" else None}
    if loss == "simpo":
        return {"rlhf_type": loss, "beta": beta, "cpo_alpha": nll, "simpo_gamma": gamma}
    if loss == "orpo":
        return {"rlhf_type": loss, "beta": beta}
    return {"rlhf_type": "dpo", "beta": beta, "loss_type": loss, "rpo_alpha": nll or None}


def _sampling(settings: Settings, stage: str) -> dict[str, Any]:
    if stage == "ppo":
        return SAMPLING | {"kl_coef": 0.2}  # the initial value of LLaMA-Factory's adaptive KL coefficient
    if settings.is_on("predict_with_generate") or settings.is_on("do_predict"):
        is_greedy = not settings.switch("do_sample", True)
        return {"max_new_tokens": SAMPLING["max_new_tokens"]} if is_greedy else SAMPLING
    for key, default in SAMPLING.items():
        if is_default(settings.values.get(key), default):
            settings.take(key)
    return {}


def _tuner(settings: Settings, stage: str) -> dict[str, Any]:
    kind = settings.choice("finetuning_type", "lora", ["lora", "full", "freeze"])
    settings.choice("quantization_method", "bnb", ["bnb", "bitsandbytes"])
    if kind != "lora":
        settings.choice("freeze_trainable_modules", "all", ["all"])
        layers = settings.take("freeze_trainable_layers", 2)
        return {"tuner_type": "full", "trainable_layers": layers if kind == "freeze" else None}
    if settings.values.get("lora_target") == "all":
        settings.take("lora_target")
    rank = int(settings.number("lora_rank", 8))
    return {
        "tuner_type": "lora", "lora_rank": rank, "lora_alpha": 2 * rank, "lora_dropout": 0,
        "quant_method": "bnb" if "quantization_bit" in settings.values else None,
    }  # fmt: skip


def _data(settings: Settings, stage: str) -> dict[str, Any]:
    flags: dict[str, Any] = {"truncation_strategy": {"pt": "split", "ppo": "left"}.get(stage, "proportional")}
    if settings.switch("packing", stage == "pt") | settings.switch("neat_packing"):
        flags["packing"] = True
    if settings.switch("train_on_prompt"):
        flags["loss_scale"] = "all"
    if settings.switch("mask_history"):
        flags["loss_scale"] = "last_round"
    if settings.switch("disable_shuffling"):
        flags |= {"dataset_shuffle": False, "train_dataloader_shuffle": False}
    if size := settings.number("val_size", 0):
        flags |= {"val_size": int(size)} if size > 1 else {"split_dataset_ratio": size}
    strategy = settings.choice("mix_strategy", "concat", ["concat", *INTERLEAVING])
    chances = settings.take("interleave_probs")
    if strategy != "concat":
        equal = [1] * len(listed(settings.values.get("dataset", "")))
        flags |= {"interleave_prob": listed(chances or equal), "stopping_strategy": INTERLEAVING[strategy]}
    settings.take("do_eval")  # validation data implies it
    settings.take("eval_on_each_dataset")  # each set always has its own metrics
    if size or "eval_dataset" in settings.values:
        flags["per_device_eval_batch_size"] = 8
        if str(settings.values.get("eval_strategy")).lower() in ("false", "no"):
            settings.take("eval_strategy")  # LLaMA-Factory still holds the rows out, and evaluates at the end
    return flags


def _precision(settings: Settings, tuner: str) -> dict[str, Any]:
    """LLaMA-Factory keeps the weights that train in float32, unless `pure_bf16` is set."""
    bf16, fp16 = settings.switch("bf16"), settings.switch("fp16")
    if settings.switch("pure_bf16"):
        return {"torch_dtype": "bfloat16", "bf16": False, "fp16": False}
    dtype = "float32" if tuner == "full" else "bfloat16" if bf16 else "float16" if fp16 else None
    return {"torch_dtype": dtype, "bf16": bf16, "fp16": fp16}


def _by_name(settings: Settings, command: str) -> dict[str, Any]:
    """Translate the remaining keys, each of which is a flag under the same name or another."""
    flags = {}
    command_flags = flags_in(*FLAG_GROUPS[command])
    aliases = {alias for flag in FLAGS.values() for alias in flag.spec.aliases}
    for key, value in settings.values.items():
        name = RENAMED.get(key, key)
        if key in NO_EFFECT:
            if BOOLEANS.get(str(value).lower(), True):
                notice(f"`{key}` has no effect: {NO_EFFECT[key]}.")
        elif name not in command_flags and name in FLAGS and is_default(value, FLAGS[name].default):
            continue  # a setting of another stage
        elif name in FLAGS and FLAGS[name].is_list and isinstance(value, str):
            flags[name] = listed(value)
        elif name in FLAGS or name in aliases or unsupported.is_known(name):
            flags[name] = value
        elif str(value).lower() not in ("false", "no", "off") or key in llama_factory_defaults.DEFAULTS:
            # An unsupported feature is an error only if it is switched on.
            nearest = did_you_mean(key, [*RENAMED, *NEGATED, *LLAMA_FACTORY_KEYS, *FLAGS])
            raise UserError(f"`{key}` in {settings.file} is not supported.{nearest or ' Leave it out.'}")
    return flags


def listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [item.strip() for item in str(value).split(",")]


def _declares_media(flags: dict[str, Any]) -> bool:
    try:
        info = json.loads(Path(flags["dataset_dir"], "dataset_info.json").read_bytes())
        return any({"images", "videos"} & info[name].get("columns", {}).keys() for name in flags["dataset"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False  # reading the data will say what is wrong


def _resolve_files(flags: dict[str, Any]) -> None:
    """Resolve the settings that depend on files: the DeepSpeed config and the checkpoint to resume."""
    stock = re.fullmatch(r"ds_z(\d(?:_offload)?)_config\.json", Path(str(flags.get("deepspeed"))).name)
    if stock and f"zero{stock[1]}" in ZERO_PRESETS and not Path(flags["deepspeed"]).exists():
        flags["deepspeed"] = f"zero{stock[1]}"
    resume = BOOLEANS.get(str(flags.get("resume_from_checkpoint", False)).lower())
    if resume is not None:
        # Unless told to overwrite, LLaMA-Factory resumes from the folder's last checkpoint.
        wanted = resume or not BOOLEANS.get(str(flags.get("overwrite_output_dir")).lower())
        folder = Path(str(flags["output_dir"]))
        flags["resume_from_checkpoint"] = newest_intact(folder, resume_flaw, notice) if wanted else None
