"""Heads: functions from the hidden states at the output positions to what a loss reads."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import linear, pad
from torch.utils.checkpoint import checkpoint
from transformers import PretrainedConfig, PreTrainedModel
from trl.kernels import ChunkedLogProbFunction
from trl.kernels.chunked_divergence import VOCAB_CHUNK_SIZE, ChunkedDivergenceFunction
from trl.trainer.utils import maybe_gather_lm_head_ctx

from swiftrl.distributed import shards

# It takes the model, the states [outputs, hidden size] and the tokens that they predict [outputs]; then any
# `extras` of the forward pass.
Head = Callable[..., dict[str, Tensor]]
KERNEL_OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")  # in TRL's order
STATISTICS = ("entropy", "mean_logits", "is_top1")  # the outputs that are only logged, and give no gradient
MISSING_TOKEN_LOGIT = -1e4
CHUNK = 256  # positions whose logits exist at once, for a teacher's likeliest tokens


@dataclass(frozen=True)
class LogProbHead:
    """The targets' `log_probs`, computed in chunks so that the logits of all tokens never exist at once."""

    temperature: float = 1.0
    statistics: tuple[str, ...] = ()  # which of STATISTICS to return too

    def __call__(self, model: PreTrainedModel, states: Tensor, targets: Tensor) -> dict[str, Tensor]:
        head, names = LmHead.of(model), ("log_probs", *self.statistics)
        with maybe_gather_lm_head_ctx(head.weight, head.bias):
            results = ChunkedLogProbFunction.apply(
                states, head.weight, head.bias, targets, self.temperature, VOCAB_CHUNK_SIZE, head.softcap, head.scale,
                names, None, None,
            )  # fmt: skip
        return {name: results[KERNEL_OUTPUTS.index(name)] for name in names}


def full_logits_head(model: PreTrainedModel, states: Tensor, targets: Tensor, keep_logits: bool) -> dict[str, Tensor]:
    """For label smoothing and a plugin's loss, which read the whole vocabulary."""
    head = LmHead.of(model)
    logits = model.get_output_embeddings()(states).float() * head.scale
    if head.softcap:
        logits = head.softcap * (logits / head.softcap).tanh()
    log_probs = logits.log_softmax(dim=1)
    return {
        "log_probs": log_probs.gather(1, targets[:, None])[:, 0],
        "mean_log_probs": log_probs.mean(dim=1),
        "entropy": -log_probs.detach().exp().mul_(log_probs.detach()).sum(dim=1),
        "is_top1": log_probs.argmax(dim=1) == targets,
    } | ({"logits": logits} if keep_logits else {})


def score_head(model: PreTrainedModel, states: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """A reward model's score, or a critic's value."""
    return {"scores": model.score(states)[:, 0].float()}


def hidden_state_head(model: PreTrainedModel, states: Tensor, targets: Tensor) -> dict[str, Tensor]:
    return {"states": states}


@dataclass(frozen=True)
class LmHead:
    """The weights of a model's LM head, and what the model does to its logits."""

    weight: Tensor
    bias: Tensor | None
    scale: float
    softcap: float | None

    @classmethod
    def of(cls, model: PreTrainedModel) -> "LmHead":
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        return cls(layer.weight, layer.bias, _logit_scale(config), getattr(config, "final_logit_softcapping", None))

    def resized(self, vocabulary: int) -> "LmHead":
        """An unsharded copy for this many tokens. Models of one family pad their vocabularies differently."""
        with shards.gathered([self.weight, self.bias]):
            weight, bias = shards.whole(self.weight), None if self.bias is None else shards.whole(self.bias)
            extra = vocabulary - len(weight)
            bias = weight.new_zeros(len(weight)) if bias is None and extra > 0 else bias
            weight = pad(weight.detach(), (0, 0, 0, extra))
            bias = None if bias is None else pad(bias.detach(), (0, extra), value=MISSING_TOKEN_LOGIT)
            for tensor in (weight, bias):
                if tensor is not None and "ds_status" in vars(self.weight):
                    # Under ZeRO-3, TRL's kernels ask each weight whether it has been gathered.
                    vars(tensor)["ds_status"] = vars(self.weight)["ds_status"]
        return replace(self, weight=weight, bias=bias)

    def logits(self, states: Tensor) -> Tensor:
        logits = linear(states.to(self.weight.dtype), self.weight, self.bias).float() * self.scale
        return self.softcap * (logits / self.softcap).tanh() if self.softcap else logits

    @torch.no_grad()
    def top_k(self, states: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The ids of the k likeliest tokens at each position, and their logits."""
        best = [self.logits(chunk).topk(k) for chunk in states.split(CHUNK)]
        return torch.cat([each.indices for each in best]), torch.cat([each.values for each in best])

    def logits_of(self, states: Tensor, ids: Tensor) -> Tensor:
        """The logits of the tokens in `ids`, which is [positions, k]. Only their rows of the weight are used."""
        tokens, columns = ids.unique(return_inverse=True)
        with maybe_gather_lm_head_ctx(self.weight, self.bias):
            part = replace(self, weight=self.weight[tokens], bias=None if self.bias is None else self.bias[tokens])

        def picked(chunk: Tensor, wanted: Tensor) -> Tensor:
            return part.logits(chunk).gather(1, wanted)

        chunks = zip(states.split(CHUNK), columns.split(CHUNK), strict=True)
        return torch.cat([checkpoint(picked, *chunk, use_reentrant=False) for chunk in chunks])

    def divergence(
        self, states: Tensor, teacher: "LmHead", teacher_states: Tensor, beta: float, temperature: float
    ) -> Tensor:
        """For each token: the forward KL at `beta` 0, the reverse KL at 1, and Jensen-Shannon's in between."""
        return ChunkedDivergenceFunction.apply(
            states, self.weight, self.bias, teacher_states, teacher.weight, teacher.bias, float(beta), temperature,
            self.scale, self.softcap, teacher.scale, teacher.softcap,
        )[0]  # fmt: skip


def _logit_scale(config: PretrainedConfig) -> float:
    if divisor := getattr(config, "logits_scaling", None):
        return divisor if config.model_type == "hyperclovax" else 1 / divisor
    factors = (getattr(config, name, None) for name in ("logit_scale", "output_multiplier", "lm_head_multiplier"))
    return next(filter(None, factors), 1.0)
