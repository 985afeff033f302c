"""One adapter for each kind of recurrent layer, which runs that layer on a `Recurrence` in place of a padded batch.

An adapter calls each of the layer's submodules once, on all tokens. So LoRA and quantised weights apply, and under
ZeRO-3 ranks with different trees gather the same weights in the same order. The chunked scans are transformers' own,
which run flash-linear-attention's or mamba-ssm's kernels on a GPU if those are installed.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from swiftrl.model.families import RecurrentKind, is_mamba, recurrent_kind
from swiftrl.model.parts import layers_in
from swiftrl.packing import prefix_cache, row_shard
from swiftrl.packing.recurrence import KEYWORD, ContinuedRecurrence, Recurrence

Mixer = Any  # a module of transformers, of one of the classes in families.py
Kernel = Callable[..., tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class DeltaRule:
    """The gated delta rule (Yang et al., 2024). Its state is [rows, heads, key size, value size]."""

    kernel: Kernel

    def __call__(self, state: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, log_decay, beta = inputs
        return self.kernel(
            query, key, value, g=log_decay, beta=beta, initial_state=state, output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )  # fmt: skip

    def step(self, state: Tensor, *inputs: Tensor) -> Tensor:
        query, key, value, log_decay, beta = (each.float().flatten(0, 1) for each in inputs)
        query, key = (x * torch.rsqrt(x.square().sum(dim=1, keepdim=True) + 1e-6) for x in (query, key))
        memory = state.flatten(0, 1).mul_(log_decay.exp()[:, None, None])
        # The state is read once for the query and the key. The output then adds what this token writes to it.
        for_query, for_key = torch.stack([query, key], dim=1).bmm(memory).unbind(dim=1)
        update = (value - for_key) * beta[:, None]
        memory.addcmul_(key[:, :, None], update[:, None])
        output = for_query + (query * key).sum(dim=1, keepdim=True) * update
        return (output * key.size(1) ** -0.5).view_as(inputs[2]).to(inputs[2].dtype)

    def for_heads(self, heads: slice) -> "DeltaRule":
        return self


def gated_delta_net(mixer: Mixer, recurrence: Recurrence, hidden: Tensor) -> Tensor:
    if hasattr(mixer, "in_proj_qkvz"):  # Qwen3-Next fuses the projections
        *parts, gate, beta, decay = mixer.fix_query_key_value_ordering(
            mixer.in_proj_qkvz(hidden), mixer.in_proj_ba(hidden)
        )
        mixed = torch.cat([part.flatten(2) for part in parts], dim=2)
    else:
        mixed, gate = mixer.in_proj_qkv(hidden), mixer.in_proj_z(hidden)
        beta, decay = mixer.in_proj_b(hidden), mixer.in_proj_a(hidden)
    mixed = ACT2FN[mixer.activation](recurrence.convolve(mixer.conv1d, mixed))
    query, key, value = mixed.split([mixer.key_dim, mixer.key_dim, mixer.value_dim], dim=2)
    query, key = (x.unflatten(2, (mixer.num_k_heads, -1)) for x in (query, key))
    if (repeats := mixer.num_v_heads // mixer.num_k_heads) > 1:
        query, key = (x.repeat_interleave(repeats, dim=2) for x in (query, key))
    log_decay = -mixer.A_log.float().exp() * softplus(decay.float() + mixer.dt_bias)
    inputs = query, key, value.unflatten(2, (mixer.num_v_heads, -1)), log_decay, beta.sigmoid()
    output = recurrence.scan(DeltaRule(_kernel(mixer, "torch_chunk_gated_delta_rule")), inputs)
    output = mixer.norm(output.reshape(-1, mixer.head_v_dim), gate.reshape(-1, mixer.head_v_dim))
    return mixer.out_proj(output.view(*hidden.shape[:2], -1))


@dataclass(frozen=True)
class StateSpace:
    """Mamba-2's recurrence (Dao and Gu, 2024), in the paper's letters. Its state is [rows, heads, head size, N]."""

    kernel: Kernel
    a: Tensor
    d: Tensor
    chunk_size: int

    def __call__(self, state: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        x, time_step, b, c = inputs
        return self.kernel(
            x, time_step, self.a, b, c, chunk_size=self.chunk_size, D=self.d, initial_states=state,
            return_final_states=True,
        )  # fmt: skip

    def step(self, state: Tensor, *inputs: Tensor) -> Tensor:
        x, time_step, b, c = (each.float() for each in inputs)
        b, c = (each.repeat_interleave(x.size(1) // each.size(1), dim=1) for each in (b, c))
        state.mul_((time_step * self.a).exp()[..., None, None])
        state.addcmul_((x * time_step[..., None])[..., None], b[:, :, None])
        return (state @ c[..., None])[..., 0] + x * self.d[:, None]

    def for_heads(self, heads: slice) -> "StateSpace":
        return replace(self, a=self.a[heads], d=self.d[heads])


def mamba2(mixer: Mixer, recurrence: Recurrence, hidden: Tensor) -> Tensor:
    gate, mixed, time_step = mixer.in_proj(hidden).split([mixer.intermediate_size, mixer.conv_dim, mixer.num_heads], 2)
    mixed = ACT2FN[mixer.activation](recurrence.convolve(mixer.conv1d, mixed))
    group_width = mixer.n_groups * mixer.ssm_state_size
    x, b, c = mixed.split([mixer.intermediate_size, group_width, group_width], dim=2)
    b, c = (each.unflatten(2, (mixer.n_groups, -1)) for each in (b, c))
    # The kernel could apply the softplus too, but padding would then have a time step above zero.
    time_step = softplus(time_step.float() + mixer.dt_bias).clamp(*mixer.time_step_limit)
    scan = StateSpace(_kernel(mixer, "mamba2_chunk_scan"), -mixer.A_log.float().exp(), mixer.D, mixer.chunk_size)
    output = recurrence.scan(scan, (x.unflatten(2, (mixer.num_heads, -1)), time_step, b, c))
    return mixer.out_proj(mixer.norm(output.flatten(2), gate).to(hidden.dtype))


def short_convolution(mixer: Mixer, recurrence: Recurrence, hidden: Tensor) -> Tensor:
    input_gate, output_gate, x = mixer.in_proj(hidden).chunk(3, dim=2)
    return mixer.out_proj(output_gate * recurrence.convolve(mixer.conv, input_gate * x))


LAYER_KEYWORDS = "swiftrl_layer_keywords"  # an attribute of a mixer, while its layer runs
ADAPTERS: dict[RecurrentKind, Callable[[Mixer, Recurrence, Tensor], Tensor]] = {
    "gated delta net": gated_delta_net,
    "Mamba-2": mamba2,
    "short convolution": short_convolution,
}


def _kernel(mixer: Mixer, name: str) -> Kernel:
    return getattr(sys.modules[type(mixer).__module__], name)


def install_adapters(decoder: nn.Module) -> None:
    """Make the model's recurrent layers use their adapters in any call that has a `Recurrence` among its keywords."""
    for layer in layers_in(decoder):
        if any(map(recurrent_kind, layer.children())):
            layer.register_forward_pre_hook(_wrap_mixers, with_kwargs=True)
            layer.register_forward_hook(_forget_keywords, always_call=True)
    for mixer in filter(is_mamba, decoder.modules()):
        mixer.register_forward_pre_hook(_avoid_fused_kernel)


def _wrap_mixers(layer: nn.Module, args: object, keywords: dict[str, Any]) -> None:
    """Runs before every call, since `model.train()` deletes a module's own `forward` when hub kernels are on.

    It also hands over the layer's keywords, which LFM2 does not pass on in transformers 5.19.
    """
    for mixer in layer.children():
        if kind := recurrent_kind(mixer):
            vars(mixer)[LAYER_KEYWORDS] = keywords
            if getattr(mixer.forward, "func", None) is not _forward:
                mixer.forward = partial(_forward, mixer, kind, mixer.forward)


def _forget_keywords(layer: nn.Module, args: object, output: object) -> None:
    for mixer in layer.children():
        vars(mixer).pop(LAYER_KEYWORDS, None)


def _forward(
    mixer: Mixer, kind: RecurrentKind, plain: Callable[..., Tensor], hidden_states: Tensor, *args: object, **kwargs: Any
) -> Tensor:
    keywords = vars(mixer).get(LAYER_KEYWORDS, {}) | kwargs
    if KEYWORD not in keywords:
        return plain(hidden_states, *args, **kwargs)
    recurrence = keywords[KEYWORD]
    if cache := keywords.get(prefix_cache.KEYWORD):
        recurrence = ContinuedRecurrence(recurrence, cache, mixer)
    if shard := keywords.get(row_shard.KEYWORD):
        recurrence = row_shard.ShardedRecurrence(recurrence, shard)
    return ADAPTERS[kind](mixer, recurrence, hidden_states)


def _avoid_fused_kernel(mixer: nn.Module, args: object) -> None:
    """In train mode Mamba's own forward may hand `out_proj.weight` to a kernel, past any adapter or quantisation."""
    if type(mixer.out_proj) is not nn.Linear:
        mixer.training = False  # its submodules keep their mode
