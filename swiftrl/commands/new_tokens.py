"""Selects the tokens whose embedding and LM head rows must train, because they are new or untrained."""

from pathlib import Path

from transformers import PreTrainedModel

from swiftrl.checkpoints import read_record
from swiftrl.console import printable, say
from swiftrl.data.tokenised import Tokenised
from swiftrl.errors import require
from swiftrl.model.source import ModelSource
from swiftrl.model.token_rows import untrained_tokens
from swiftrl.options.options import LORA, Options

MAX_NAMED = 8


def tokens_to_train(options: Options, source: ModelSource, model: PreTrainedModel, rows: Tokenised) -> list[int]:
    """The tokens whose rows train beside LoRA. None do if the model only samples or scores: no loss teaches them."""
    if options.has_task:
        return []
    if options.tuner_type == "full":
        layers = model.get_input_embeddings(), model.get_output_embeddings()
        require(
            not source.new_token_ids or all(layer.weight.requires_grad for layer in layers),
            "the new tokens' rows could not learn, since the embedding or the LM head is frozen. "
            "Name both with --trainable_parameters.",
        )
        return []
    if options.spec.has_sampler or options.spec.has_score_head or options.tuner_type not in LORA:
        return []
    tokens = untrained_tokens(model, source, rows.token_ids())
    if options.resume_from_checkpoint:  # the optimizer's state is for what the checkpoint trained
        stored = read_record(Path(options.resume_from_checkpoint, "adapter_config.json"))
        rows_by_layer = stored.get("trainable_token_indices") or {}
        saves_more = set(stored.get("modules_to_save") or ()) - set(options.modules_to_save)
        tokens = max(rows_by_layer.values(), key=len) if rows_by_layer else tokens if saves_more else []
    if tokens:
        names = " ".join(source.tokenizer.convert_ids_to_tokens(tokens[:MAX_NAMED]))
        more = f" and {len(tokens) - MAX_NAMED:,} more" if len(tokens) > MAX_NAMED else ""
        say(printable(f"Tokens   new or untrained, so their embeddings train too: {names}{more}"))
    return tokens
