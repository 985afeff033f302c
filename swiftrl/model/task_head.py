"""The head of a classifier, an embedding or a reranker. It gives `outputs`, with one row for each text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from trl.trainer.utils import maybe_gather_lm_head_ctx

from swiftrl.errors import require
from swiftrl.model.head import LmHead
from swiftrl.options.options import Options


@dataclass(frozen=True)
class TaskHead:
    task: str
    pooling: str | None = None
    pad_id: int | None = None  # a classifier reads the last token that is not this one
    answers: tuple[int, ...] = ()  # a generative reranker's tokens for yes and for no

    @classmethod
    def of(cls, options: Options, tokenizer: PreTrainedTokenizerBase) -> "TaskHead":
        if options.task_type != "generative_reranker":
            return cls(
                options.task_type, options.pooling, tokenizer.pad_token_id if options.spec.has_score_head else None
            )
        vocabulary, answers = tokenizer.get_vocab(), []
        for name in ("generative_reranker_positive_token", "generative_reranker_negative_token"):
            token = getattr(options, name)
            require(token in vocabulary, f"{token!r} is not one token of this model's. Give one as --{name}.")
            answers.append(vocabulary[token])
        require(answers[0] != answers[1], "a generative reranker needs two different tokens. Change one.")
        return cls(options.task_type, answers=tuple(answers))

    def __call__(self, model: PreTrainedModel, states: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """For a decoder, from each text's last hidden state."""
        if self.task == "embedding":
            return {"outputs": normalize(states.float(), dim=1)}
        if self.task != "generative_reranker":
            return {"outputs": model.score(states).float()}
        head = LmHead.of(model)
        # Two large logits in half precision would leave few digits of their difference.
        with maybe_gather_lm_head_ctx(head.weight, head.bias), torch.autocast(states.device.type, enabled=False):
            weight = torch.stack([head.weight[token] for token in self.answers]).float()
            bias = None if head.bias is None else torch.stack([head.bias[token] for token in self.answers]).float()
            logits = LmHead(weight, bias, head.scale, head.softcap).logits(states)
        return {"outputs": logits[:, :1] - logits[:, 1:]}

    def of_encoder(self, model_forward: Callable[..., Any], inputs: dict[str, Tensor]) -> Tensor:
        """For a BERT-like model, whose classifier is transformers' own."""
        output = model_forward(**inputs)
        if self.task != "embedding":
            return output.logits.float()
        states, mask = output.last_hidden_state.float(), inputs["attention_mask"]
        if self.pooling == "mean":
            return normalize((states * mask[:, :, None]).sum(dim=1), dim=1)
        last = mask.sum(dim=1) - 1
        rows = torch.arange(len(states), device=states.device)
        return normalize(states[:, 0] if self.pooling == "cls" else states[rows, last], dim=1)
