"""Loads a model's weights, and the adapter that training continues from."""

import re
import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers
from accelerate import PartialState
from peft import LoraConfig, PeftConfig, PeftModel, load_peft_weights
from peft.utils.other import set_additional_trainable_modules
from safetensors import SafetensorError, safe_open
from transformers import BitsAndBytesConfig, GenerationConfig, PretrainedConfig, PreTrainedModel, set_seed
from trl.trainer.utils import disable_dropout_in_model

from swiftrl.checkpoints import read_record
from swiftrl.console import notice
from swiftrl.distributed import shards
from swiftrl.errors import UserError, first_line, require
from swiftrl.model.families import needs_eager_attention
from swiftrl.model.kernels import NO_HUB_KERNELS
from swiftrl.model.parts import Parts, has_dense_mlp, layers_in, text_part
from swiftrl.model.source import ModelSource, hub_arguments, opening
from swiftrl.model.task_model import encoder_head_modules, is_encoder
from swiftrl.model.token_rows import expose_head_bias, load_with_new_rows, train_token_rows
from swiftrl.model.tuner import freeze, skeleton
from swiftrl.options.options import Options
from swiftrl.options.zero import shards_every_weight


class _UnvalidatedGenerationConfig(GenerationConfig):
    """transformers refuses to save settings that some models ship with, such as a temperature without sampling."""

    def validate(self, *args: object, **kwargs: object) -> None:
        pass


def load_base(options: Options, source: ModelSource, flag: str = "--model", scores: bool = False) -> PreTrainedModel:
    """Load the model without adapters. With `scores`, the checkpoint may lack an LM head."""
    if source.is_encoder:
        return _load_encoder(options, source)
    config = source.config.get_text_config()
    if options.command == "rlhf" and hasattr(config, "attention_dropout"):
        config.attention_dropout = 0.0
    if hasattr(config, "output_router_logits"):
        config.output_router_logits = False  # the trainers ask for them if --router_aux_loss_coef needs them
    experts = {"experts_implementation": options.experts_impl} if options.experts_impl else {}
    with opening(flag, options.model):
        model, report = source.auto_class.from_pretrained(
            source.path,
            output_loading_info=True,
            config=source.config,
            dtype=options.torch_dtype,
            attn_implementation=_attention(options, config),
            **NO_HUB_KERNELS,
            **experts,
            **_quantisation(options, source),
            **hub_arguments(options),
        )
    if flag != "--model" or not options.trains:
        lacks_head = scores or options.task_type == "embedding"
        missing = [name for name in report["missing_keys"] if not lacks_head or "lm_head" not in name]
        require_loaded(flag, options.model, missing)
    _forget_unused_renamings(model)
    if shards.under_zero3(next(model.parameters())) and options.sequence_parallel_size > 1:
        for layer in filter(has_dense_mlp, layers_in(text_part(model))):
            shards.gather_as_one(layer.mlp)  # an MLP then runs in tiles, and ranks have unequally many
    for module in model.modules():
        # On some CPUs bitsandbytes repacks its weights for inference in the first evaluation, for good.
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False
    grow_vocabulary(model, options, source)
    # Saved with a full checkpoint, so that the result stops where it was taught to.
    model.generation_config.eos_token_id = source.stop_ids
    model.generation_config.__class__ = _UnvalidatedGenerationConfig
    if options.command == "rlhf":
        disable_dropout_in_model(model)  # before adapters are attached: they keep --lora_dropout
    if options.tuner_type == "full":
        freeze(options, source, model)
    if options.task_type == "embedding" and not _has_tied_head(model):  # no loss reaches it
        model.get_output_embeddings().requires_grad_(False)
    return model


def _forget_unused_renamings(model: PreTrainedModel) -> None:
    """Under ZeRO-3 transformers notes every renaming that it knows, used or not, and would undo them all in saving."""
    if shards.under_zero3(next(model.parameters())):
        model._weight_conversions = [step for step in model._weight_conversions or () if step.was_used()]


def _has_tied_head(model: PreTrainedModel) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def _load_encoder(options: Options, source: ModelSource) -> PreTrainedModel:
    set_seed(options.seed)  # for a new classifier
    attention = options.attn_impl if options.attn_impl == "eager" else None
    with opening("--model", options.model):
        model, report = source.auto_class.from_pretrained(
            source.path, output_loading_info=True, config=source.config, dtype=options.torch_dtype,
            attn_implementation=attention, ignore_mismatched_sizes=True, **NO_HUB_KERNELS, **hub_arguments(options),
        )  # fmt: skip
    _forget_unused_renamings(model)
    # Training or an adapter supplies the classifier. An embedding never reads BERT's pooler.
    may_be_new = {"pooler"} if options.task_type == "embedding" else set()
    may_be_new.update(encoder_head_modules(model) if options.trains or options.adapters else ())
    new = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    require_loaded("--model", options.model, [name for name in new if not may_be_new.intersection(name.split(".")[:2])])
    if options.tuner_type == "full":
        freeze(options, source, model)
    if options.task_type == "embedding" and getattr(model, "pooler", None) is not None:
        model.pooler.requires_grad_(False)
    model.generation_config = GenerationConfig()  # TRL's trainer writes to it; it is never saved
    return model


def grow_vocabulary(model: PreTrainedModel, options: Options, source: ModelSource) -> PreTrainedModel:
    if (rows := _vocabulary_size(options, source, model)) > model.get_input_embeddings().num_embeddings:
        set_seed(options.seed)
        model.resize_token_embeddings(rows)
    return model


def _vocabulary_size(options: Options, source: ModelSource, model: PreTrainedModel) -> int:
    """The embedding rows that new tokens and adapters need. Without new tokens, a longer tokenizer is ignored."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    names = [name.rpartition(".")[2] for name, module in model.named_modules() if module in layers]
    own = len(source.tokenizer) if source.new_token_ids else 0
    return max([own, *(rows for folder in options.adapters for rows in _stored_rows(folder, names))])


def _stored_rows(adapter: str, layers: list[str]) -> list[int]:
    """The vocabulary sizes that an adapter's tensors imply. Other tools pad the vocabulary when they grow it."""
    tokens = read_record(Path(adapter, "adapter_config.json")).get("trainable_token_indices")
    rows = [max(each) + 1 for each in tokens.values() if each] if isinstance(tokens, dict) else []
    whole = re.compile(rf"\.({'|'.join(layers)})(\.base_layer|\.token_adapter\.base_layer|\.lora_B)?\.weight$")
    with opening("--adapters", adapter):
        if not (file := Path(adapter, "adapter_model.safetensors")).is_file():  # a .bin file has no header to read
            return rows + [len(t) for name, t in load_peft_weights(adapter, device="cpu").items() if whole.search(name)]
        with safe_open(file, "pt") as tensors:
            return rows + [tensors.get_slice(name).get_shape()[0] for name in filter(whole.search, tensors.keys())]


def require_loaded(flag: str, name: str, missing: Collection[str]) -> None:
    """Stop if the checkpoint lacks weights, which transformers would fill with random values."""
    if missing:
        raise UserError(f"{flag} {name} has no trained {min(missing)}. Give a checkpoint that was saved whole.")


def _attention(options: Options, config: PretrainedConfig) -> str | None:
    wanted = options.attn_impl
    if wanted and wanted not in ("sdpa", "eager"):
        installed = getattr(transformers.utils, f"is_{wanted.replace('attention', 'attn')}_available", lambda: True)
        if options.use_cpu or not installed() or ("flash" in wanted and options.torch_dtype == "float32"):
            if not options.padding_free:
                notice(f"--attn_impl {wanted} cannot train on this device, dtype or installation; using the default.")
            wanted = None
    if wanted in (None, "sdpa") and needs_eager_attention(config):
        if wanted and not options.padding_free:
            notice("--attn_impl sdpa has neither attention sinks nor soft caps; using eager.")
        return "eager"  # depending on the release, SDPA refuses such a model or silently computes something else
    # By default each part of a model gets SDPA if it can. Asked for it by name, a part that cannot would be refused.
    return None if wanted == "sdpa" else wanted


def _quantisation(options: Options, source: ModelSource) -> dict[str, Any]:
    if not options.quant_method:
        return {}
    # As in ms-swift, the vision parts keep their precision. Naming any module replaces the default, the LM head.
    whole = [*Parts(skeleton(options, source)).vision_modules(), "lm_head"] if source.multimodal else None
    config = BitsAndBytesConfig(
        load_in_4bit=options.quant_bits == 4,
        load_in_8bit=options.quant_bits == 8,
        llm_int8_skip_modules=whole,
        bnb_4bit_quant_type=options.bnb_4bit_quant_type,
        bnb_4bit_use_double_quant=options.bnb_4bit_use_double_quant,
        bnb_4bit_compute_dtype=options.bnb_4bit_compute_dtype or options.torch_dtype,
    )
    device = "cpu" if options.use_cpu and not options.trains else PartialState().device
    return {"quantization_config": config, "device_map": {"": device}}


def with_adapter(
    model: PreTrainedModel, options: Options, flag: str = "--adapters", tokens: Sequence[int] = ()
) -> PreTrainedModel | PeftModel:
    """Load the first of `options.adapters` onto the model, and make the embedding rows of `tokens` train too."""
    if not options.adapters:
        return model
    folder = options.adapters[0]
    with opening(flag, folder):
        config = PeftConfig.from_pretrained(folder)
        is_lora = isinstance(config, LoraConfig)
        require(
            is_lora or (flag == "--adapters" and not config.is_prompt_learning and not config.is_adaption_prompt),
            f"{flag} {folder} is not a LoRA adapter. Give one that is.",
        )
        require(
            not Path(folder, "vit.safetensors").is_file(),
            f"{flag} {folder} has vision weights in ms-swift's own file, which would be left out. Merge it with "
            f"`swift export --merge_lora true`, and give that as {flag.replace('adapters', 'model')}.",
        )
        if not is_encoder(model.config):
            config.task_type = "CAUSAL_LM"  # a reward model is a language model with a score head
        if is_lora and (options.command == "rlhf" or "lora_dropout" in options.given):
            config.lora_dropout = options.lora_dropout
        is_sharded = options.trains and shards_every_weight(options)
        require(
            not (is_sharded and getattr(config, "trainable_token_indices", None)),
            f"{flag} {folder} trains single tokens' embeddings, which ZeRO-3 and FSDP2 cannot shard. Merge it with "
            f"`swiftrl export --merge_lora true`, and give that as {flag.replace('adapters', 'model')}; or use zero2.",
        )
        has_grown = train_token_rows(config, model, list(tokens), whole_layers=is_sharded)
        try:
            with warnings.catch_warnings():
                # PEFT would go on, with adapters that add nothing.
                warnings.filterwarnings("error", ".*Found missing adapter keys", UserWarning)
                device = None if options.trains else str(model.device)  # or it is read onto a GPU
                if has_grown:
                    model = load_with_new_rows(model, folder, config)
                else:
                    model = PeftModel.from_pretrained(model, folder, "default", True, config, torch_device=device)
        except SafetensorError as error:
            raise UserError(f"{flag} {folder} is damaged ({first_line(error)}). Copy it again.") from None
        except (RuntimeError, UserWarning) as error:
            raise UserError(
                f"{flag} {folder} does not fit {options.model}; it was trained on "
                f"{config.base_model_name_or_path}. Leave out {flag.replace('adapters', 'model')} to use that."
                f"\n  {first_line(error)}"
            ) from None
    expose_head_bias(model)
    if options.trains and hasattr(model.get_output_embeddings(), "lora_A") and not hasattr(model, "score"):
        raise UserError(
            f"{flag} {folder} adapts the LM head, which the chunked loss would bypass. Merge it into its base "
            f"with `swiftrl merge-lora`, and give that as {flag.replace('adapters', 'model')}."
        )
    if hasattr(model, "score") and "score" not in (config.modules_to_save or ()):
        config.modules_to_save = [*(config.modules_to_save or ()), "score"]
        set_additional_trainable_modules(model.get_base_model(), config, model.config, "default")
    return model


def with_adapter_shape(options: Options, model: PeftModel) -> Options:
    """The options with the LoRA flags of a loaded adapter, so that args.json describes the adapter that is trained."""
    config = model.peft_config["default"]
    if not isinstance(config, LoraConfig):
        return options
    targets = config.target_modules
    return replace(
        options,
        lora_rank=config.r,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        target_modules=[targets] if isinstance(targets, str) else sorted(targets or []),
    )


def causal_lm(model: Any) -> PreTrainedModel:
    """Unwrap DeepSpeed and PEFT to get the transformers model. Any adapters stay in its layers."""
    model = model.module if type(model).__name__ == "DeepSpeedEngine" else model
    return model.get_base_model() if isinstance(model, PeftModel) else model
