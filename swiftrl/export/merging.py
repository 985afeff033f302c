"""A checkpoint as one plain model, with its adapters merged in."""

from collections.abc import Callable
from dataclasses import replace

import torch
from peft import LoraConfig, PeftModel
from peft.utils import ModulesToSaveWrapper
from transformers import PreTrainedModel

from swiftrl.errors import require
from swiftrl.model.load import causal_lm, load_base, with_adapter
from swiftrl.model.peft_tuners import merged_by_peft
from swiftrl.model.score_head import add_score_head, has_score_head
from swiftrl.model.source import ModelSource
from swiftrl.options.options import Options
from swiftrl.options.preflight import require_package
from swiftrl.rollout.weights import Weights


def is_quantised(options: Options, source: ModelSource) -> bool:
    return bool(options.quant_method or source.quantisation)


def load_merged(
    options: Options,
    source: ModelSource,
    before_merge: Callable[[PreTrainedModel], None] = lambda model: None,
    base: PreTrainedModel | None = None,
) -> PreTrainedModel:
    """Merge the adapters into `base`, or else load it. `before_merge` gets the model before the last one is merged."""
    scores = not source.is_encoder and has_score_head(options, source)
    if options.has_task and not source.is_encoder:
        require(
            scores or not options.spec.has_score_head,
            f"{options.model} has no trained head. Give a checkpoint of --task_type {options.task_type}.",
        )
        scores = options.spec.has_score_head
    require(
        source.is_mergeable,
        f"{options.model} is quantised in a way that nothing can be merged into. Give the original as --model.",
    )
    if is_quantised(options, source):  # the adapter was trained against the quantised values, not the original ones
        require_package("bitsandbytes", "a quantised base")
        model = load_base(replace(options, use_cpu=True), source, scores=scores)
        model = model.cpu().dequantize(getattr(torch, str(options.torch_dtype)))
    else:
        model = base or load_base(options, source, scores=scores)
    if scores:
        add_score_head(model, options, source, spread=0.0)
    if not options.adapters:
        before_merge(model.eval())
    for folder in options.adapters:
        adapted = with_adapter(model, replace(options, adapters=[folder])).eval()
        if folder == options.adapters[-1]:
            before_merge(causal_lm(adapted))
        is_lora = isinstance(adapted.active_peft_config, LoraConfig)
        model = _merged(adapted) if is_lora and not source.is_encoder else merged_by_peft(adapted)
        vars(model).pop("peft_config", None)
    return model.eval().requires_grad_(False)


@torch.no_grad()
def _merged(adapted: PeftModel) -> PreTrainedModel:
    """Merge by hand: PEFT's merge rounds small updates away, and adds an embedding's adapter to a tied LM head."""
    weights = Weights(causal_lm(adapted), None, False)
    for entry in (entry for entry in weights.entries if entry.merged):
        # Make a new parameter, so that a tied one stays unchanged for the other layer.
        weight = torch.nn.Parameter(entry.value())
        setattr(entry.layer, entry.name.rpartition(".")[2], weight)
        entry.tensor = weight  # this frees the old tensor
    for wrapper in [module for module in adapted.modules() if isinstance(module, ModulesToSaveWrapper)]:
        wrapper.original_module = wrapper.modules_to_save[wrapper.active_adapters[0]]  # `unload` keeps the original
    model = adapted.unload()
    if weights.tied:
        model.get_output_embeddings().weight = model.get_input_embeddings().weight
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = weights.tied
    return model
