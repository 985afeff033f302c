"""One rank's share of a model under tensor or expert parallelism."""

import functools
from dataclasses import replace

from swiftrl.planning.layers import Stack
from swiftrl.planning.layout import Layout
from swiftrl.planning.sizes import Sizes

UNSPLIT_TRAFFIC = 0.4  # assumed: the share of a layer's memory traffic that is norms and residuals
UNSPLIT_STATES = 4  # the inputs and outputs of a layer's two norms, which every tensor-parallel rank holds


def share_of(sizes: Sizes, layout: Layout) -> Sizes:
    tensor, expert = layout.deepspeed_autotp_size, layout.expert_parallel_size
    return sizes if tensor == expert == 1 else _share(sizes, tensor, expert)


@functools.lru_cache(256)
def _share(sizes: Sizes, tensor: int, expert: int) -> Sizes:
    elsewhere = round(sizes.in_layers * (1 - 1 / tensor) + sizes.in_experts * (1 - 1 / expert))
    itemsize = sizes.weight_bytes // sizes.parameters
    trained = elsewhere if sizes.trained > elsewhere and not sizes.adapted else 0
    # AutoTP's layers do not take the kernel that recomputes two of an MLP's wide activations.
    language = _split(sizes.tuned, tensor, sizes.layers, 2 * sizes.mlp_width * itemsize) if tensor > 1 else sizes.tuned
    return replace(
        sizes, parameters=sizes.parameters - elsewhere, weight_bytes=sizes.weight_bytes - elsewhere * itemsize,
        trained=sizes.trained - trained, trained_bytes=sizes.trained_bytes - trained * itemsize, tuned=language,
        language=language if tensor > 1 else sizes.language,
    )  # fmt: skip


def _split(stack: Stack, ranks: int, layers: int, added: float) -> Stack:
    """`added` is the bytes that a layer saves beyond those in `stack`."""
    whole = UNSPLIT_STATES * stack.states / layers

    def of_layer(size: float) -> float:
        return whole + max(0, size - whole) / ranks

    return replace(
        stack, saved=layers * of_layer(stack.saved / layers + added), layer_saved=of_layer(stack.layer_saved + added),
        scoring_peak=of_layer(stack.scoring_peak), training_peak=of_layer(stack.training_peak),
        flops=stack.flops / ranks, trained_flops=stack.trained_flops / ranks,
        traffic=stack.traffic * (UNSPLIT_TRAFFIC + (1 - UNSPLIT_TRAFFIC) / ranks), keys=stack.keys // ranks,
        values=stack.values // ranks, attention=stack.attention // ranks,
    )  # fmt: skip
