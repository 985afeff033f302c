"""The forward pass of every method: the backbone on a packed batch, then a head on the output positions alone.

The head runs inside the model's own call, so that DDP and DeepSpeed see it as part of the model.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor
from transformers import PreTrainedModel
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from swiftrl.model.families import needs_eager_attention
from swiftrl.model.head import Head, hidden_state_head
from swiftrl.model.parts import decoder_of, run_backbone, text_part
from swiftrl.model.task_head import TaskHead
from swiftrl.packing import prefix_cache, row_shard
from swiftrl.packing.attention_interface import EAGER_NAME, NAME
from swiftrl.packing.batch import PackedBatch, pack
from swiftrl.packing.mode import ForwardMode
from swiftrl.packing.prefix_cache import PrefixCache
from swiftrl.packing.recurrent_layers import install_adapters
from swiftrl.packing.sequence import TokenSequence

KEYWORD = "swiftrl_head"  # of a model's call
ENCODER_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
ModelCall = Callable[..., dict[str, Tensor]]  # a model that went through `use_mode`, with any wrappers around it


@dataclass(frozen=True)
class HeadRequest:
    head: Head
    output_index: Tensor
    targets: Tensor
    repeats: Tensor | None = None  # `PackedBatch.repeats`, if the router loss is wanted
    extras: tuple[Tensor, ...] = ()  # further arguments of the head, each with one entry for each output position


@dataclass(frozen=True)
class Outputs:
    batch: PackedBatch
    values: dict[str, Tensor]  # the head's, each with one entry for each output position; and any `aux_loss`

    def rows(self, name: str) -> Tensor:
        """[sequences, most outputs], with zeros where `batch.mask` is false."""
        return self.batch.in_rows(self.values[name])


def forward(
    model: ModelCall,
    batch: PackedBatch,
    head: Head,
    with_router_loss: bool = False,
    cache: PrefixCache | None = None,
    extras: tuple[Tensor, ...] = (),
) -> Outputs:
    repeats = batch.to_device(batch.repeats) if with_router_loss else None
    request = HeadRequest(head, batch.output_index, batch.targets, repeats, extras)
    keywords = {KEYWORD: request, prefix_cache.KEYWORD: cache} if cache else {KEYWORD: request}
    return Outputs(batch, model(**batch.inputs, **keywords))


def cached_prefix(model: ModelCall, batch: PackedBatch, mode: ForwardMode, like: PreTrainedModel) -> PrefixCache | None:
    """The states of the batch's shared prefix, for its next forward pass. `like` is the model that it was packed for.

    The micro-batches of a prefix must each run the same models in the same order, such as a reference and the policy.
    """
    if batch.prefix is None:
        return None

    def run(sequence: TokenSequence | None, start: int, cache: PrefixCache) -> list[Tensor]:
        prefix = pack([sequence] if sequence else [], mode, like, start)
        return list(forward(model, prefix, hidden_state_head, cache=cache).values.values())

    leaves = batch.prefix.leaves(next(batch.pass_numbers), run)
    return PrefixCache(leaves) if batch.start else None


def use_mode(model: PreTrainedModel, mode: ForwardMode) -> None:
    """Make a causal language model ready for batches that are packed in this mode. Other calls work as before."""
    text = text_part(model)  # a vision tower keeps its own attention
    if not hasattr(model, "swiftrl_plain_attention"):
        loaded = text.config._attn_implementation  # TRL loads a reference with the default, whatever the family
        model.swiftrl_plain_attention = "eager" if loaded == "sdpa" and needs_eager_attention(text.config) else loaded
        _accept_heads(model)
        install_adapters(text)
    if not mode.packed:
        text.set_attn_implementation(model.swiftrl_plain_attention)
    elif model.swiftrl_plain_attention == "eager" or needs_eager_attention(text.config):
        text.set_attn_implementation(EAGER_NAME)
    else:
        text.set_attn_implementation(NAME)


def _accept_heads(model: PreTrainedModel) -> None:
    plain_forward = model.forward

    @functools.wraps(plain_forward)
    def forward_with_head(*args: object, **keywords: object) -> object:
        request = keywords.pop(KEYWORD, None)
        if not isinstance(request, HeadRequest):
            return plain_forward(*args, **keywords)
        if request.repeats is not None:
            keywords["output_router_logits"] = True
        output = run_backbone(model, plain_forward, **keywords | {"use_cache": False})
        shard = cast(row_shard.RowShard | None, keywords.get(row_shard.KEYWORD))
        values = _run_head(model, output.last_hidden_state.flatten(0, 1), request, shard)
        if request.repeats is not None:
            logits = output.router_logits or ()
            logits = tuple(map(shard.all_tokens, logits)) if shard else logits
            values["aux_loss"] = _router_loss(model, logits, request.repeats)
        return values

    model.forward = forward_with_head


def accept_encoder_heads(model: PreTrainedModel) -> None:
    """Make a BERT-like model ready for padded batches. It numbers the positions itself, since not all start at 0."""
    plain_forward = model.forward

    @functools.wraps(plain_forward)
    def forward_with_head(*args: object, **keywords: Any) -> object:
        request = keywords.pop(KEYWORD, None)
        if not isinstance(request, HeadRequest):
            return plain_forward(*args, **keywords)
        inputs = {name: keywords[name] for name in ENCODER_INPUTS if keywords.get(name) is not None}
        return {"outputs": cast(TaskHead, request.head).of_encoder(plain_forward, inputs)[: len(request.targets)]}

    model.forward = forward_with_head


def accept_row_shards(model: PreTrainedModel) -> None:
    decoder_of(model).register_forward_pre_hook(row_shard.keep_own_tokens, with_kwargs=True)


def _run_head(
    model: PreTrainedModel, states: Tensor, request: HeadRequest, shard: row_shard.RowShard | None
) -> dict[str, Tensor]:
    """If ranks split the row, each runs the head on the outputs among its own tokens, and all get all the values."""
    per_output = request.output_index, request.targets, *request.extras
    if not shard:
        return request.head(model, states.index_select(0, per_output[0]), *per_output[1:])
    index, *arguments = (each[shard.outputs] for each in per_output)
    values = request.head(model, states.index_select(0, index - shard.start), *arguments)
    return {name: shard.all_outputs(own, len(request.targets)) for name, own in values.items()}


def _router_loss(model: PreTrainedModel, logits: tuple[Tensor, ...], repeats: Tensor) -> Tensor:
    """The loss that balances the load of a mixture's experts. A shared token counts once for each of its sequences."""
    if not logits:  # every layer is dense
        return model.get_input_embeddings().weight.new_zeros(())
    top_k = model.config.get_text_config().num_experts_per_tok
    return load_balancing_loss_func(logits, logits[0].size(-1), top_k, repeats)
