"""From rows to token ids, for every command that opens a model."""

from dataclasses import replace

from swiftrl.commands.task_encoding import open_task
from swiftrl.console import notice
from swiftrl.data.encode import Encoder, check_media
from swiftrl.data.reading import RowStats
from swiftrl.data.rows import MEDIA
from swiftrl.data.splits import Splits, stats_of
from swiftrl.errors import require
from swiftrl.model.families import is_thinker
from swiftrl.model.source import UNLIMITED, ModelSource, open_model, settle_length, settle_thinking
from swiftrl.options.no_effect import notice_unused_media_settings
from swiftrl.options.options import Options


def open_encoder(options: Options, splits: Splits) -> tuple[Options, ModelSource, Encoder]:
    """Open the model without its weights. The options that it returns have --max_length and thinking settled."""
    stats = stats_of(splits.train + splits.validation)
    if options.has_task:
        options, source, encoder = open_task(options, splits)
        return _with_media_facts(options, source, stats), source, encoder
    conversations = "chat" in stats.traits or options.streaming or not options.trains
    source = open_model(options, needs_template=options.use_chat_template and conversations)
    options = settle_thinking(options, source.template)
    options = _with_media_facts(options, source, stats)
    context, asked = source.context_size, options.max_length
    options, limit = settle_length(options, source)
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


def _with_media_facts(options: Options, source: ModelSource, stats: RowStats) -> Options:
    """Check that the model and the engine take the data's media."""
    for column in MEDIA:
        if location := stats.first_with(column):
            check_media([column], location, source.multimodal)
    notice_unused_media_settings(options, source.config.model_type if source.multimodal else None)
    for kind in ("image", "video", "audio"):
        if source.multimodal and (row := stats.first_with(f"<{kind}>")):
            notice(f"{row} has more <{kind}> tags than `{kind}s`. If that column has another name, add --columns.")
    options = replace(options, has_audio="audios" in stats.traits, is_thinker=is_thinker(source.config))
    require(
        not (options.use_vllm and options.has_sampler and (options.has_audio or options.is_thinker)),
        "vLLM is not sent audio or an Omni model's weights. Leave out --use_vllm and --infer_backend.",
    )
    return options


def open_trained(options: Options) -> tuple[Options, ModelSource]:
    """Open a model for export or deploy, which keep the checkpoint's dtype and need no chat template."""
    source = open_model(options, needs_template=False)
    if source.tokenizer.chat_template and options.use_chat_template:  # the template may add a stop token
        source = open_model(options, needs_template=True)
    return settle_thinking(with_stored_dtype(options, source), source.template), source


def with_stored_dtype(options: Options, source: ModelSource) -> Options:
    stored = str(source.config.dtype or "float32").removeprefix("torch.")
    return replace(options, torch_dtype=options.torch_dtype or stored)
