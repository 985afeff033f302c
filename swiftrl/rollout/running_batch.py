"""The rows that the built-in sampler decodes as one batch. Rows join it when their prefill is done."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from swiftrl.data.media.inputs import Prompt
from swiftrl.rollout.decoders import Decoder, left_padded
from swiftrl.rollout.engine import Completion, Output, Request, Sampling
from swiftrl.rollout.sample_tokens import sample_tokens

DRAWS_AT_ONCE = 256


@dataclass
class Row:
    """One completion while it is being sampled."""

    request_id: int
    request: Request
    generator: torch.Generator
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    stopped: bool = False  # at a stop token or a stop word
    _draws: list[float] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.token_ids) >= self.request.max_tokens

    def next_draw(self) -> float:
        """A uniform random number for the next token."""
        if not self._draws:
            self._draws = torch.rand(DRAWS_AT_ONCE, dtype=torch.float64, generator=self.generator).tolist()[::-1]
        return self._draws.pop()

    def completion(self) -> Completion:
        return Completion(list(self.token_ids), list(self.log_probs), truncated=self.finished and not self.stopped)


class RunningBatch:
    def __init__(
        self, decoder: Decoder, sampling: Sampling, tokenizer: PreTrainedTokenizerBase, device: torch.device
    ) -> None:
        self.decoder, self.sampling, self.tokenizer, self.device = decoder, sampling, tokenizer, device
        self.groups: dict[int, list[Row]] = {}  # by request id
        self.rows: list[Row] = []  # unfinished, in the decoder's order
        # Each row's last token. Under a repetition penalty also all before it, padded with its first token.
        self.history = torch.zeros(0, 1, dtype=torch.long, device=device)

    def step(self, new_requests: dict[int, Request]) -> list[Output]:
        """Sample one token for each unfinished row, and the first token of each new request's rows."""
        logits = [self.decoder.step(self.history[:, -1])] if self.rows else []
        if new_requests:
            logits.append(self._start(new_requests))
        if not logits:
            return []
        draws = torch.tensor([row.next_draw() for row in self.rows], dtype=torch.float64)
        tokens, log_probs = sample_tokens(
            torch.cat(logits) if logits[1:] else logits[0],
            self.history,
            draws.to(self.device, non_blocking=True),
            self.sampling,
        )
        self.history = torch.cat([self.history, tokens[:, None]], dim=1) if self._has_penalty else tokens[:, None]
        for row, token, log_prob in zip(self.rows, tokens.tolist(), log_probs.tolist(), strict=True):
            row.token_ids.append(token)
            row.log_probs.append(log_prob)
            row.stopped = _stops(row.token_ids, self.sampling, self.tokenizer)
        streaming = {row.request_id for row in self.rows if row.request.stream}
        self._drop_finished_rows()
        finished = self.groups.keys() - {row.request_id for row in self.rows}
        outputs = [
            Output(key, [row.completion() for row in self.groups[key]], key in finished)
            for key in sorted(finished | streaming)
        ]
        for key in finished:
            del self.groups[key]
        return outputs

    @property
    def _has_penalty(self) -> bool:
        return self.sampling.repetition_penalty != 1.0

    def _start(self, requests: dict[int, Request]) -> Tensor:
        prompts = [Prompt(torch.tensor(request.prompt_ids), request.media) for request in requests.values()]
        owners = [index for index, request in enumerate(requests.values()) for _ in range(request.count)]
        rows = []
        for key, request in requests.items():
            seeds = range(request.seed, request.seed + request.count)
            self.groups[key] = [Row(key, request, torch.Generator().manual_seed(seed)) for seed in seeds]
            rows += self.groups[key]
        self.rows += rows
        seen = [prompts[owner].ids if self._has_penalty else prompts[owner].ids[-1:] for owner in owners]
        first_tokens = torch.stack([ids[:1] for ids in seen])
        added = (left_padded([ids - ids[0] for ids in seen]) + first_tokens).to(self.device, non_blocking=True)
        width = max(added.size(1), self.history.size(1))
        self.history = torch.cat([_widened(self.history, width), _widened(added, width)])
        return self.decoder.start(prompts, owners, [row.request.episode for row in rows])

    def _drop_finished_rows(self) -> None:
        order = _without_holes([not row.finished for row in self.rows])
        if len(order) == len(self.rows):
            return
        for index, row in enumerate(self.rows):
            if row.finished and (request := row.request).episode is not None:
                computed = torch.tensor([*request.prompt_ids, *row.token_ids[:-1]])
                self.decoder.pause(index, request.episode, Prompt(computed, request.media))
        self.history = self.history[torch.tensor(order, dtype=torch.long).to(self.device, non_blocking=True)]
        self.decoder.keep(order)
        self.rows = [self.rows[index] for index in order]


def _widened(history: Tensor, width: int) -> Tensor:
    return torch.cat([history[:, :1].expand(-1, width - history.size(1)), history], dim=1)


def _stops(ids: list[int], sampling: Sampling, tokenizer: PreTrainedTokenizerBase) -> bool:
    if ids[-1] in sampling.stop_ids or not sampling.stop_words:
        return ids[-1] in sampling.stop_ids
    # A token is at least a byte long. One more is decoded, since tokenizers drop a text's leading space.
    window = max(len(word.encode()) for word in sampling.stop_words) + 1
    tail = tokenizer.decode(ids[-window:])
    return any(word in tail for word in sampling.stop_words)


def _without_holes(alive: list[bool]) -> list[int]:
    """Return the unfinished rows' indices. The last ones fill the gaps, so that few KV cache rows are copied."""
    count = sum(alive)
    spare = [index for index in range(count, len(alive)) if alive[index]]
    return [index if alive[index] else spare.pop() for index in range(count)]
