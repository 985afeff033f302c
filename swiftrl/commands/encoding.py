"""From rows to token ids, for every command that opens a model."""

from dataclasses import replace

import datasets
import transformers

from swiftrl.console import notice
from swiftrl.data.encode import Encoder, check_media
from swiftrl.data.rows import MEDIA
from swiftrl.data.splits import Splits, stats_of
from swiftrl.model.source import UNLIMITED, ModelSource, open_model, settle_thinking
from swiftrl.options.no_effect import notice_unused_media_settings
from swiftrl.options.options import Options


def open_encoder(options: Options, splits: Splits) -> tuple[Options, ModelSource, Encoder]:
    """Open the model without its weights. The options that it returns have --max_length and thinking settled."""
    _hide_library_bars()
    stats = stats_of(splits.train + splits.validation)
    conversations = "chat" in stats.traits or options.streaming or not options.trains
    source = open_model(options, needs_template=options.use_chat_template and conversations)
    options = settle_thinking(options, source.template)
    check_media(stats.first_with("audios"), stats.first_with(*MEDIA), bool(source.multimodal))
    notice_unused_media_settings(options, source.config.model_type if source.multimodal else None)
    for kind in ("image", "video"):
        if source.multimodal and (row := stats.first_with(f"<{kind}>")):
            notice(f"{row} has more <{kind}> tags than `{kind}s`. If that column has another name, add --columns.")
    context, asked = source.context_size, options.max_length
    if options.max_length and options.max_length > context:
        notice(f"--max_length {options.max_length} is beyond the model's context; using {context}.")
    limit = min(options.max_length or context, context)
    options = replace(options, max_length=None if limit == UNLIMITED else limit)
    if options.samples_completions:
        if options.engine and options.vllm_max_model_len:
            context = min(context, options.vllm_max_model_len)
        # When training, reserve room in the context for the completion, but never more than half of it.
        keeps_room = options.trains and options.row_kind == "prompts"
        limit = min(limit, context - (min(options.max_completion_length, context // 2) if keeps_room else 1))
    return options, source, Encoder(
        source.tokenizer, source.template, options.loss_scale, limit, options.truncation_strategy,
        options.enable_thinking, options.response_prefix, source.multimodal, options.preserve_thinking,
        options.add_non_thinking_prefix, is_at_context=limit < (asked or UNLIMITED) or limit == source.context_size,
    )  # fmt: skip


def open_trained(options: Options) -> tuple[Options, ModelSource]:
    """Open a model for export or deploy, which keep the checkpoint's dtype and need no chat template."""
    _hide_library_bars()
    source = open_model(options, needs_template=False)
    if source.tokenizer.chat_template and options.use_chat_template:  # the template may add a stop token
        source = open_model(options, needs_template=True)
    dtype = options.torch_dtype or str(source.config.dtype or "float32").removeprefix("torch.")
    return settle_thinking(replace(options, torch_dtype=dtype), source.template), source


def _hide_library_bars() -> None:
    datasets.disable_progress_bars()
    # Downloads keep their bars; loading and saving weights lose theirs.
    transformers.logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
