"""Several adapters on one base, which vLLM applies itself. It leaves out what it cannot apply, so that is refused."""

from dataclasses import replace
from pathlib import Path

from peft import load_peft_weights

from swiftrl.errors import require
from swiftrl.export.lineage import check_lineage
from swiftrl.model.parts import Parts
from swiftrl.model.source import ModelSource, open_model, opening, settle_thinking
from swiftrl.model.tuner import skeleton
from swiftrl.options.options import Options
from swiftrl.options.stored import PROMPTING, adapter_config, recorded_base, restore

BEYOND_VLLM = "use_dora modules_to_save trainable_token_indices target_parameters rank_pattern alpha_pattern lora_bias"
ALONE = "Serve it alone, which merges it."
SHARED = [name for name in (*PROMPTING.split(), "quant_method") if name not in ("system", "response_prefix")]


def settle_adapters(options: Options, source: ModelSource) -> tuple[Options, dict[str, str]]:
    """Return the options with the settings that all the adapters share, and each one's system prompt by its name."""
    vision = list(Parts(skeleton(options, source)).vision_modules()) if source.multimodal else []
    each = {name: restore(replace(options, adapters=[folder])) for name, folder in options.served_adapters.items()}
    each = {name: settle_thinking(own, source.template) for name, own in each.items()}
    first = next(iter(each.values()))
    for own in each.values():
        _check_adapter(own, source, vision)
        require(
            own.rope_scaling == options.rope_scaling,
            f"{own.adapters[0]} was trained with RoPE scaling. Give --rope_scaling for all, or serve it alone.",
        )
        differing = [name for name in SHARED if getattr(own, name) != getattr(first, name)]
        require(
            not differing,
            f"{own.adapters[0]} and {first.adapters[0]} were trained with different --{' --'.join(differing)}. "
            "Give one value for all, or start a server for each.",
        )
    rank = max(adapter_config(folder)["r"] for folder in options.served_adapters.values())
    shared = {name: getattr(first, name) for name in SHARED}
    options = replace(options, vllm_enable_lora=True, vllm_max_lora_rank=rank, **shared)
    return options, {name: own.system for name, own in each.items() if own.system}


def _check_adapter(options: Options, source: ModelSource, vision_modules: list[str]) -> None:
    (folder,) = options.adapters
    config, base = adapter_config(folder), recorded_base(folder)
    require(
        "model" in options.given or not base or Path(base).name == Path(options.model).name,
        f"{folder} was trained on {base}, not on {options.model}. Start a server for each base.",
    )
    check_lineage(options)
    special = [name for name in BEYOND_VLLM.split() if config.get(name)]
    special += ["bias"] * (config.get("bias", "none") != "none")
    special += ["init_weights"] * str(config.get("init_lora_weights")).startswith(("pissa", "olora"))
    special += ["quant_bits"] * bool(options.quant_method)
    require(not special, f"vLLM cannot apply {folder} beside others, since it has {', '.join(special)}. {ALONE}")
    with opening("--adapters", folder):
        names = list(load_peft_weights(folder, device="cpu"))
    others = [
        n for n in names if not n.endswith(("lora_A.weight", "lora_B.weight")) or any(m in n for m in vision_modules)
    ]
    require(not others, f"vLLM cannot apply {folder} beside others, since it changes {' '.join(others[:1])}. {ALONE}")
    template = open_model(options, needs_template=False).tokenizer.chat_template
    require(
        template == source.tokenizer.chat_template,
        f"{folder} has another chat template than its base. Give one for all as --chat_template, or serve it alone.",
    )
