"""Flags about the model, and about which of its weights train."""

from typing import Any

from swiftrl.options.flag import DERIVED, flag, flag_group

DTYPES = ("float32", "bfloat16", "float16")


@flag_group
class SourceFlags:
    """Model"""

    model: str = flag(DERIVED, "Hub id or folder. Required, unless --adapters names its base model.")
    model_revision: str | None = flag(None, "Branch, tag or commit of the model on the hub.")
    use_hf: bool = flag(
        DERIVED, "False takes models and data sets from ModelScope, not Hugging Face. Default: USE_HF, or true."
    )
    hub_token: str | None = flag(None, "The hub's token. HF_TOKEN or MODELSCOPE_API_TOKEN keep it out of `ps` too.")
    torch_dtype: str | None = flag(
        None,
        "Type of the weights. Default: the checkpoint's, or the nearest one that the device computes natively.",
        choices=DTYPES,
    )
    rope_scaling: str | None = flag(
        None, "Extend the context to --max_model_len: yarn, linear, default (no scaling), or `rope_parameters` as JSON."
    )
    max_model_len: int | None = flag(None, "The context's size in tokens. Default: the model's own.", least=2)
    trust_remote_code: bool = flag(False, "Run the Python code that comes with the model.")
    model_type: str | None = flag(None, "Not applied: the model's config.json says what it is.")


@flag_group
class ModelFlags:
    """Model: loading and precision"""

    adapters: list[str] = flag([], "A LoRA checkpoint folder to continue training, with a fresh optimizer.")
    bf16: bool | None = flag(None, "Mixed precision in bfloat16. Default: on for bfloat16 weights.")
    fp16: bool | None = flag(None, "Mixed precision in float16, with loss scaling. Default: on for float16 weights.")
    use_cpu: bool = flag(False, "Train on the CPU even if there is a GPU.", aliases=("no_cuda",))
    quant_method: str | None = flag(None, "Quantise the frozen weights (QLoRA).", choices=("bnb",))
    quant_bits: int | None = flag(None, "Bits a quantised weight: 4 or 8.")
    bnb_4bit_quant_type: str = flag("nf4", "The 4-bit format.", choices=("nf4", "fp4"))
    bnb_4bit_use_double_quant: bool = flag(True, "Also quantise the quantisation constants.")
    bnb_4bit_compute_dtype: str | None = flag(
        None, "Type of 4-bit layers' sums. Default: --torch_dtype.", choices=DTYPES
    )
    router_aux_loss_coef: float = flag(0.0, "Weight of a mixture of experts' load-balancing loss.", least=0)
    new_special_tokens: list[str] = flag([], "sft and pt: tokens to add to the vocabulary, or .txt files of them.")
    model_kwargs: dict[str, Any] = flag({}, "Environment variables to set, with their names in upper case.")


@flag_group
class TunerFlags:
    """What is trained"""

    tuner_type: str = flag(
        "lora",
        "lora; full, for every weight; lora_llm, which trains the vision parts whole; or one of PEFT's, such as oft.",
        aliases=("train_type", "sft_type"),
    )
    tuner_kwargs: dict[str, Any] = flag({}, """The config of such a tuner of PEFT's, as in '{"oft_block_size": 16}'.""")
    lora_rank: int = flag(8, "Rank of each adapter.", least=1)
    lora_alpha: float = flag(32, "An adapter's output is scaled by lora_alpha / lora_rank.", above=0)
    lora_dropout: float = flag(DERIVED, "Dropout on adapter inputs. Default: 0.05; 0 for rlhf.", least=0, below=1)
    target_modules: list[str] = flag(
        ["all-linear"],
        "Name endings of the layers that get adapters, all-linear (all but the LM head) or all-embedding.",
    )
    target_regex: str | None = flag(None, "A pattern for those layers' whole names, in place of --target_modules.")
    target_parameters: list[str] = flag([], "Name endings of bare weights that get adapters, such as fused experts.")
    modules_to_save: list[str] = flag([], "Layers to train whole: name endings, all-embedding or all-norm.")
    lora_bias: str = flag("none", "Biases to train beside the adapters.", choices=("none", "all"))
    use_rslora: bool = flag(False, "Scale adapters by lora_alpha / sqrt(lora_rank).")
    use_dora: bool = flag(False, "DoRA: also learn each adapted row's magnitude.")
    init_weights: str = flag(
        "true",
        "How adapters start. Every pissa uses the exact SVD: the fast one differs each time an adapter is loaded.",
        choices=("true", "false", "gaussian", "orthogonal", "pissa", "pissa_niter_4", "pissa_niter_16", "olora"),
        synonyms={"true": "true", "false": "false"},
        aliases=("init_lora_weights",),
    )
    lorap_lr_ratio: float | None = flag(None, "LoRA+: the B matrices learn this many times faster.", above=0)
    freeze_parameters: list[str] = flag([], "Full tuning: freeze weights whose names start with these.")
    freeze_parameters_regex: str | None = flag(None, "Full tuning: freeze weights whose names hold this pattern.")
    freeze_parameters_ratio: float = flag(0.0, "Full tuning: freeze this share, from the bottom up.", least=0, most=1)
    trainable_parameters: list[str] = flag([], "Full tuning: train weights with these prefixes, frozen or not.")
    trainable_parameters_regex: str | None = flag(None, "Full tuning: the same, as a pattern.")
    trainable_layers: int | None = flag(None, "Full tuning: train only the last N decoder layers; -N for the first.")
