"""Checks of --tuner_type, and ms-swift's flags for PEFT's tuners."""

from dataclasses import fields
from typing import Any

from swiftrl.errors import UserError, did_you_mean, require
from swiftrl.options.no_effect import notice_no_effect
from swiftrl.options.options import LORA, Options

# Tuners of ms-swift's that we do not have, with what to do instead.
LEFT_OUT_TUNERS = {
    "longlora": "It patches an attention class that transformers no longer has. Use --sequence_parallel_size.",
    "llamapro": "It is ms-swift's own. Add the blocks to a saved model, and train them with --trainable_parameters.",
    "adapter": "It is ms-swift's own, and cannot be merged. Use lora.",
    "reft": "It needs pyreft, which is no longer kept, and cannot be merged. Use lora.",
    "bone": "PEFT has replaced it. Use --tuner_type miss.",
    "adalora": "Its penalty is in PEFT's own loss, which swiftrl does not run. Use lora, perhaps with --use_dora.",
}
# ms-swift's flags for PEFT's tuners, and each one's name in that tuner's config.
SWIFT_TUNER_FLAGS = {
    "vera_rank": "r", "vera_projection_prng_key": "projection_prng_key", "vera_dropout": "vera_dropout",
    "vera_d_initial": "d_initial", "fourier_n_frequency": "n_frequency", "fourier_scaling": "scaling",
    **{name: name for name in ("boft_block_size", "boft_block_num", "boft_n_butterfly_factor", "boft_dropout")},
}  # fmt: skip
SWIFT_TUNER_DEFAULTS = {"fourierft": {"n_frequency": 2000, "scaling": 300.0}}  # where they are not PEFT's
UNMERGEABLE = "cannot be merged into the weights, so it could not be exported or served. Use lora."


def check_tuner(options: Options) -> None:
    name, is_peft = options.tuner_type, options.tuner_type not in (*LORA, "full")
    notice_no_effect(options, not is_peft, "tuner_kwargs", f"with --tuner_type {name}")
    notice_no_effect(options, name == "lora_llm", "freeze_vit freeze_aligner freeze_llm", "with --tuner_type lora_llm")
    if not is_peft:
        return
    require(name not in LEFT_OUT_TUNERS, f"--tuner_type {name} is not supported. {LEFT_OUT_TUNERS.get(name)}")
    known = {field.name for field in fields(peft_config_class(name))}
    for key in options.tuner_kwargs.keys() - known:
        raise UserError(f"--tuner_kwargs: PEFT's {name} has no `{key}`.{did_you_mean(key, known)}")
    require(not options.engine, f"vLLM is sent only LoRA, not {name}. Leave out --use_vllm.")
    require(not options.spec.has_critic, f"PPO's critic takes only LoRA, not {name}. Use lora or full.")
    require(not options.quant_method, f"QLoRA is for LoRA, not {name}. Leave out --quant_bits.")
    unread = "target_parameters lora_bias use_rslora use_dora init_weights lorap_lr_ratio lora_alpha lora_dropout"
    unread += "" if "r" in known else " lora_rank"
    notice_no_effect(options, True, unread, f"with --tuner_type {name}, whose settings are in --tuner_kwargs")


def peft_config_class(name: str) -> Any:
    """This imports torch, so it is called only for a tuner that is not LoRA."""
    from peft import PEFT_TYPE_TO_CONFIG_MAPPING

    classes = {kind.value.lower(): config for kind, config in PEFT_TYPE_TO_CONFIG_MAPPING.items()}
    hint = (
        did_you_mean(name, [*LORA, "full"])
        or did_you_mean(name, classes)
        or " Use lora, full, or one of PEFT's, such as ia3 or oft."
    )
    require(name in classes, f"there is no --tuner_type {name}.{hint}")
    require(
        {"target_modules", "modules_to_save"} <= {field.name for field in fields(classes[name])},
        f"--tuner_type {name} {UNMERGEABLE}",
    )
    return classes[name]
