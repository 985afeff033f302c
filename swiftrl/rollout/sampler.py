"""The built-in engine: it samples from the trainer's own model, so there are no weights to send."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from swiftrl.data.media.inputs import Prompt
from swiftrl.errors import UserError
from swiftrl.model.parts import Parts, placeholder_ids
from swiftrl.packing.mode import ForwardMode
from swiftrl.packing.probes import evaluating
from swiftrl.rollout.decoders import CacheDecoder, Decoder, SharedDecoder, left_padded
from swiftrl.rollout.decoding_check import decoding_problem
from swiftrl.rollout.engine import Completion, Request, Sampling
from swiftrl.rollout.merge_lora import merged_weights
from swiftrl.rollout.sample_tokens import sample_tokens


class Sampler:
    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, packing: ForwardMode, merge: bool = True
    ) -> None:
        """`model` is a causal language model that already uses `packing`."""
        self.model = model
        self.call: Callable[..., Any] = model  # how a decoder runs it
        self.tokenizer = tokenizer
        self.merge = merge
        self.shared = packing.share_prefix
        self.varlen = packing.varlen
        self.features = packing.features
        # The vision modules run once per prompt, so a merged copy of them would not pay off.
        self._vision = set(Parts(model).vision_modules().values()) if placeholder_ids(model.config) else set()

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        if not requests:
            return []
        device = self.model.device
        prompts = [torch.tensor(request.prompt_ids, device=device) for request in requests]
        owners = [index for index, request in enumerate(requests) for _ in range(request.count)]
        limits = [requests[owner].max_tokens for owner in owners]
        draws = torch.stack([_draws(r.seed + i, max(limits)) for r in requests for i in range(r.count)]).to(device)
        # For the repetition penalty. A row is padded with its own first token, which it has seen in any case.
        first_tokens = torch.stack([prompt[:1] for prompt in prompts])
        history = (left_padded([prompt - prompt[0] for prompt in prompts]) + first_tokens)[owners]

        ids: list[list[int]] = [[] for _ in owners]
        log_probs: list[list[float]] = [[] for _ in owners]
        stopped = [False] * len(owners)
        live = list(range(len(owners)))

        def completion(row: int) -> Completion:
            return Completion(ids[row], log_probs[row], not stopped[row])

        with self.decoder(len(owners)) as decoder:
            logits = decoder.start(
                [Prompt(ids, request.media) for ids, request in zip(prompts, requests, strict=True)],
                torch.tensor(owners, device=device),
            )
            for step in range(max(limits)):
                tokens, scores = sample_tokens(logits, history, draws[:, step], sampling)
                history = torch.cat([history, tokens[:, None]], dim=1)
                for row, token, score in zip(live, tokens.tolist(), scores.tolist(), strict=True):
                    ids[row].append(token)
                    log_probs[row].append(score)
                    stopped[row] = self._stops(ids[row], sampling)
                    if growing := requests[owners[row]].growing:
                        growing(ids[row])
                order = _without_holes([not stopped[row] and step + 1 < limits[row] for row in live])
                if len(order) < len(live):
                    for owner in sorted({owners[row] for row in live} - {owners[live[index]] for index in order}):
                        if finished := requests[owner].finished:
                            finished([completion(row) for row in range(len(owners)) if owners[row] == owner])
                if not order:
                    break
                if len(order) < len(live):
                    live, rows = [live[index] for index in order], torch.tensor(order, device=device)
                    tokens, history, draws = tokens[rows], history[rows], draws[rows]
                    decoder.keep(rows)
                logits = decoder.step(tokens)
        return list(map(completion, range(len(owners))))

    def self_check(self, image: Prompt | None = None) -> str | None:
        """Check decoding against the plain model. If that turns off the shared KV cache, return the reason."""
        reason = decoding_problem(self, image, strict=True) if self.shared else None
        self.shared = self.shared and reason is None
        if not self.shared and (problem := decoding_problem(self, image, strict=False)):
            raise UserError(
                f"the built-in sampler cannot decode this model: {problem}. Try --sampler_merge_weights false; "
                "if that stops too, the architecture is not supported for GRPO."
            )
        return reason

    @contextmanager
    def decoder(self, rows: int) -> Iterator[Decoder]:
        # oneDNN's packed weights cannot be read as tensors, which some architectures that need CacheDecoder do.
        repack = rows if self.shared else None
        weights = merged_weights(self.model, repack, self._vision) if self.merge else nullcontext()
        with evaluating(self.model), weights:
            if self.shared:
                yield SharedDecoder(self.model, self.call, self.varlen)
            else:
                yield CacheDecoder(self.model, self.call, self.features)

    def _stops(self, ids: list[int], sampling: Sampling) -> bool:
        if ids[-1] in sampling.stop_ids or not sampling.stop_words:
            return ids[-1] in sampling.stop_ids
        # A token is at least a byte long. One more is decoded, since tokenizers drop a text's leading space.
        window = max(len(word.encode()) for word in sampling.stop_words) + 1
        tail = self.tokenizer.decode(ids[-window:])
        return any(word in tail for word in sampling.stop_words)


def _draws(seed: int, count: int) -> Tensor:
    return torch.rand(count, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def _without_holes(alive: list[bool]) -> list[int]:
    """Return the unfinished rows' indices. The last ones fill the gaps, so that few KV cache rows are copied."""
    count = sum(alive)
    spare = [index for index in range(count, len(alive)) if alive[index]]
    return [index if alive[index] else spare.pop() for index in range(count)]
