"""Requests that the built-in sampler prefills together, and then decodes as one batch."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from swiftrl.data.media.inputs import Prompt
from swiftrl.rollout.decoders import Decoder, left_padded
from swiftrl.rollout.engine import Completion, Output, Request, Sampling
from swiftrl.rollout.sample_tokens import sample_tokens


@dataclass
class Row:
    """One completion while it is being sampled."""

    request_id: int
    max_tokens: int
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    stopped: bool = False  # at a stop token or a stop word

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.token_ids) >= self.max_tokens

    def completion(self) -> Completion:
        return Completion(list(self.token_ids), list(self.log_probs), truncated=self.finished and not self.stopped)


class RunningBatch:
    def __init__(self, requests: dict[int, Request], decoder: Decoder, device: torch.device) -> None:
        self.decoder = decoder
        self.groups = {key: [Row(key, r.max_tokens) for _ in range(r.count)] for key, r in requests.items()}
        self.streaming = {key for key, request in requests.items() if request.stream}
        self.rows = [row for group in self.groups.values() for row in group]  # unfinished, in the decoder's order
        self.length = 0  # tokens sampled for each of those

        self.prompts = [Prompt(torch.tensor(r.prompt_ids, device=device), r.media) for r in requests.values()]
        owners = [index for index, request in enumerate(requests.values()) for _ in range(request.count)]
        self.owners = torch.tensor(owners, device=device)
        longest = max(request.max_tokens for request in requests.values())
        seeds = [request.seed + i for request in requests.values() for i in range(request.count)]
        self.draws = torch.stack([_draws(seed, longest) for seed in seeds]).to(device)
        # For the repetition penalty. A row is padded with its own first token, which it has seen in any case.
        first_tokens = torch.stack([prompt.ids[:1] for prompt in self.prompts])
        self.history = (left_padded([prompt.ids - prompt.ids[0] for prompt in self.prompts]) + first_tokens)[owners]

    def step(self, sampling: Sampling, tokenizer: PreTrainedTokenizerBase) -> list[Output]:
        """Sample one token for each unfinished row. The first step is the prefill."""
        if self.length == 0:
            logits = self.decoder.start(self.prompts, self.owners)
        else:
            logits = self.decoder.step(self.history[:, -1])
        tokens, log_probs = sample_tokens(logits, self.history, self.draws[:, self.length], sampling)
        self.history = torch.cat([self.history, tokens[:, None]], dim=1)
        self.length += 1
        for row, token, log_prob in zip(self.rows, tokens.tolist(), log_probs.tolist(), strict=True):
            row.token_ids.append(token)
            row.log_probs.append(log_prob)
            row.stopped = _stops(row.token_ids, sampling, tokenizer)
        stepped = {row.request_id for row in self.rows}
        self._drop_finished_rows()
        finished = stepped - {row.request_id for row in self.rows}
        return [
            Output(key, [row.completion() for row in self.groups[key]], key in finished)
            for key in sorted(finished | (stepped & self.streaming))
        ]

    def _drop_finished_rows(self) -> None:
        order = _without_holes([not row.finished for row in self.rows])
        if 0 < len(order) < len(self.rows):
            kept = torch.tensor(order, device=self.history.device)
            self.history, self.draws = self.history[kept], self.draws[kept]
            self.decoder.keep(kept)
        self.rows = [self.rows[index] for index in order]


def _stops(ids: list[int], sampling: Sampling, tokenizer: PreTrainedTokenizerBase) -> bool:
    if ids[-1] in sampling.stop_ids or not sampling.stop_words:
        return ids[-1] in sampling.stop_ids
    # A token is at least a byte long. One more is decoded, since tokenizers drop a text's leading space.
    window = max(len(word.encode()) for word in sampling.stop_words) + 1
    tail = tokenizer.decode(ids[-window:])
    return any(word in tail for word in sampling.stop_words)


def _draws(seed: int, count: int) -> Tensor:
    return torch.rand(count, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def _without_holes(alive: list[bool]) -> list[int]:
    """Return the unfinished rows' indices. The last ones fill the gaps, so that few KV cache rows are copied."""
    count = sum(alive)
    spare = [index for index in range(count, len(alive)) if alive[index]]
    return [index if alive[index] else spare.pop() for index in range(count)]
