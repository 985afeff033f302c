"""The rows that the built-in sampler decodes as one batch. Rows join it when their prefill is done.

On a GPU the host reads a step's tokens only after it has queued the next step, so the GPU never waits for the host. A
row that meets a stop token is therefore decoded once more, and that last token is dropped.
"""

from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from swiftrl.data.media.inputs import Prompt
from swiftrl.rollout.decoders import Decoder, left_padded
from swiftrl.rollout.engine import Completion, Request, Sampling
from swiftrl.rollout.kv_cache import without_holes
from swiftrl.rollout.sample_tokens import sample_tokens

DRAWS_AT_ONCE = 256


@dataclass
class Row:
    """One completion while it is being sampled."""

    request_id: int
    request: Request
    generator: torch.Generator
    token_ids: list[int] = field(default_factory=list)  # those that the host has read
    log_probs: list[float] = field(default_factory=list)
    sampled: int = 0  # tokens, including one that the host has not read yet
    stopped: bool = False  # at a stop token or a stop word
    _draws: list[float] = field(default_factory=list)

    @property
    def needs_token(self) -> bool:
        return not self.stopped and self.sampled < self.request.max_tokens

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.token_ids) >= self.request.max_tokens

    def next_draw(self) -> float:
        """A uniform random number for the next token."""
        if not self._draws:
            self._draws = torch.rand(DRAWS_AT_ONCE, dtype=torch.float64, generator=self.generator).tolist()[::-1]
        self.sampled += 1
        return self._draws.pop()

    def completion(self) -> Completion:
        return Completion(list(self.token_ids), list(self.log_probs), truncated=self.finished and not self.stopped)


class SampledTokens:
    """One step's token and log-prob for each row, on their way to the host."""

    def __init__(self, rows: list[Row], tokens: Tensor, log_probs: Tensor) -> None:
        self.rows = list(rows)
        self._copies = [values.to("cpu", non_blocking=tokens.is_cuda) for values in (tokens, log_probs)]
        self._copied = torch.cuda.Event() if tokens.is_cuda else None
        if self._copied:
            self._copied.record(torch.cuda.current_stream(tokens.device))

    def read(self) -> list[tuple[Row, int, float]]:
        if self._copied and not self._copied.query():
            self._copied.synchronize()
        return list(zip(self.rows, self._copies[0].tolist(), self._copies[1].tolist(), strict=True))


class RunningBatch:
    def __init__(
        self, decoder: Decoder, sampling: Sampling, tokenizer: PreTrainedTokenizerBase, device: torch.device
    ) -> None:
        self.decoder, self.sampling, self.tokenizer, self.device = decoder, sampling, tokenizer, device
        self.rows: list[Row] = []  # those that need a token, in the decoder's order
        # Each row's last token. Under a repetition penalty also all before it, padded with its first token.
        self.history = torch.zeros(0, 1, dtype=torch.long, device=device)
        self._unread: SampledTokens | None = None

    def step(self, new_rows: list[Row], more_follow: bool) -> list[Row]:
        """Sample a token for each row and each new one. Returns the rows whose `token_ids` grew.

        `more_follow` says that further rows of the last new row's request will be added later.
        """
        logits = [self.decoder.step(self.history[:, -1])] if self.rows else []
        if new_rows:
            logits.append(self._start(new_rows, more_follow))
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
        latest = SampledTokens(self.rows, tokens, log_probs)
        grown = self._read(self._unread) if self._unread else []
        self._unread = latest
        if self.device.type != "cuda" or not any(row.needs_token for row in self.rows):
            grown, self._unread = grown + self._read(latest), None
        self._drop_finished_rows()
        return grown

    @property
    def _has_penalty(self) -> bool:
        return self.sampling.repetition_penalty != 1.0

    def _read(self, sampled: SampledTokens) -> list[Row]:
        grown = []
        for row, token, log_prob in sampled.read():
            if not row.stopped:
                row.token_ids.append(token)
                row.log_probs.append(log_prob)
                row.stopped = _stops(row.token_ids, self.sampling, self.tokenizer)
                grown.append(row)
        return grown

    def _start(self, rows: list[Row], more_follow: bool) -> Tensor:
        groups = [list(group) for _, group in groupby(rows, lambda row: row.request_id)]
        prompts = [Prompt(torch.tensor(first.request.prompt_ids), first.request.media) for first, *_ in groups]
        owners = [index for index, group in enumerate(groups) for _ in group]
        self.rows += rows
        seen = [prompts[owner].ids if self._has_penalty else prompts[owner].ids[-1:] for owner in owners]
        first_tokens = torch.stack([ids[:1] for ids in seen])
        added = (left_padded([ids - ids[0] for ids in seen]) + first_tokens).to(self.device, non_blocking=True)
        width = max(added.size(1), self.history.size(1))
        self.history = torch.cat([_widened(self.history, width), _widened(added, width)])
        return self.decoder.start(prompts, owners, [row.request.episode for row in rows], more_follow)

    def _drop_finished_rows(self) -> None:
        order = without_holes([row.needs_token for row in self.rows])
        if len(order) == len(self.rows):
            return
        for index, row in enumerate(self.rows):
            if not row.needs_token and (request := row.request).episode is not None:
                computed = torch.tensor([*request.prompt_ids, *row.token_ids[: row.sampled - 1]])
                self.decoder.pause(index, request.episode, Prompt(computed, request.media))
        self.history = self.history[torch.tensor(order, dtype=torch.long).to(self.device, non_blocking=True)]
        self.decoder.keep(order)
        self.rows = [self.rows[index] for index in order]
        if self._has_penalty:  # drop the columns that are padding in every row, or refilling would widen it for good
            longest = max((len(row.request.prompt_ids) + row.sampled for row in self.rows), default=1)
            self.history = self.history[:, -longest:]


def _widened(history: Tensor, width: int) -> Tensor:
    return torch.cat([history[:, :1].expand(-1, width - history.size(1)), history], dim=1)


def _stops(ids: list[int], sampling: Sampling, tokenizer: PreTrainedTokenizerBase) -> bool:
    if ids[-1] in sampling.stop_ids or not sampling.stop_words:
        return ids[-1] in sampling.stop_ids
    # A token is at least a byte long. One more is decoded, since tokenizers drop a text's leading space.
    window = max(len(word.encode()) for word in sampling.stop_words) + 1
    tail = tokenizer.decode(ids[-window:])
    return any(word in tail for word in sampling.stop_words)
