"""The built-in engine: it samples from the trainer's own model, so there are no weights to send."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from swiftrl.console import notice
from swiftrl.data.media.inputs import Prompt
from swiftrl.errors import UserError
from swiftrl.model.parts import Parts, placeholder_ids
from swiftrl.packing.mode import ForwardMode
from swiftrl.packing.probes import evaluating
from swiftrl.rollout.decoders import CacheDecoder, Decoder
from swiftrl.rollout.decoding_check import decoding_problem
from swiftrl.rollout.engine import Engine, Output, Sampling, Session
from swiftrl.rollout.merge_lora import merged_weights
from swiftrl.rollout.running_batch import Row, RunningBatch
from swiftrl.rollout.shared_decoder import SharedDecoder

REFILL_SHARE = 1 / 16  # of a full batch
NEW_BATCH_SHARE = 1 / 2  # the same, for a decoder that cannot add rows


class Sampler(Engine):
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        packing: ForwardMode,
        merge: bool = True,
        max_num_seqs: int | None = None,
        cuda_graphs: bool = True,
    ) -> None:
        """`model` is a causal language model that already uses `packing`."""
        self.model = model
        self.call: Callable[..., Any] = model  # how a decoder runs it
        self.tokenizer = tokenizer
        self.merge = merge
        self.max_num_seqs = max_num_seqs  # the most rows that decode at once
        self.shared = packing.share_prefix
        self.cuda_graphs = cuda_graphs and self.shared and model.device.type == "cuda"
        self.varlen = packing.varlen
        self.features = packing.features
        # The vision modules run once per prompt, so a merged copy of them would not pay off.
        self._vision = set(Parts(model).vision_modules().values()) if placeholder_ids(model.config) else set()

    @contextmanager
    def session(self, sampling: Sampling) -> Iterator[Session]:
        with ExitStack() as exit_stack:
            session = SamplerSession(self, sampling, exit_stack)
            exit_stack.callback(lambda: session.batches.clear())  # frees the KV cache
            yield session

    def self_check(self, image: Prompt | None = None) -> str | None:
        """Check decoding against the plain model. If that turns off the shared KV cache, return the reason."""
        reason = decoding_problem(self, image, strict=True) if self.shared else None
        if reason and self.cuda_graphs:
            self.cuda_graphs, with_graphs = False, reason
            if not (reason := decoding_problem(self, image, strict=True)):
                notice(f"the sampler decodes this model without CUDA graphs, which is slower: {with_graphs}.")
        self.shared = self.shared and reason is None
        if not self.shared and (problem := decoding_problem(self, image, strict=False)):
            raise UserError(
                f"the built-in sampler cannot decode this model: {problem}. Try --sampler_merge_weights false; "
                "if that stops too, the architecture is not supported for GRPO."
            )
        return reason

    @contextmanager
    def decoding_weights(self, rows: int) -> Iterator[None]:
        """Put the model in evaluation mode, with its weights merged and laid out for batches of about `rows`."""
        # oneDNN's packed weights cannot be read as tensors, which some architectures that need CacheDecoder do.
        repack = rows if self.shared else None
        weights = merged_weights(self.model, repack, self._vision) if self.merge else nullcontext()
        with evaluating(self.model), weights:
            yield

    def new_decoder(self) -> Decoder:
        if self.shared:
            return SharedDecoder(self.model, self.call, self.varlen, self.cuda_graphs)
        return CacheDecoder(self.model, self.call, self.features)


class SamplerSession(Session):
    """Rows wait in a queue until the batch has room for them."""

    def __init__(self, sampler: Sampler, sampling: Sampling, exit_stack: ExitStack) -> None:
        super().__init__()
        self.sampler, self.sampling, self.exit_stack = sampler, sampling, exit_stack
        self.batches: list[RunningBatch] = []  # only one, if its decoder can add rows
        self.groups: dict[int, list[Row]] = {}  # the unfinished requests, by id
        self.queue: deque[Row] = deque()
        self._has_weights = False

    def step(self) -> list[Output]:
        for key, request in self.take_waiting().items():
            seeds = range(request.seed, request.seed + request.count)
            self.groups[key] = [Row(key, request, torch.Generator().manual_seed(seed)) for seed in seeds]
            self.queue += self.groups[key]
        sampler, new_rows = self.sampler, self._admitted()
        if new_rows and not self._has_weights:  # their layout follows the first batch's size, so they are merged now
            self.exit_stack.enter_context(sampler.decoding_weights(len(new_rows)))
            self._has_weights = True
        if new_rows and not (self.batches and self.batches[-1].decoder.can_add_rows):
            self.batches.append(
                RunningBatch(sampler.new_decoder(), self.sampling, sampler.tokenizer, sampler.model.device)
            )
        more_follow = bool(new_rows and self.queue) and self.queue[0].request_id == new_rows[-1].request_id
        grown = [
            row
            for batch in self.batches
            for row in batch.step(new_rows if batch is self.batches[-1] else [], more_follow)
        ]
        self.batches = [batch for batch in self.batches if batch.rows or batch.decoder.can_add_rows]
        return self._outputs(grown)

    def _admitted(self) -> list[Row]:
        """Each refill costs a prefill, or even a further batch, so it waits until a share of the rows has finished."""
        limit = self.sampler.max_num_seqs
        if limit is None:
            count = len(self.queue)
        else:
            count = min(len(self.queue), limit - sum(len(batch.rows) for batch in self.batches))
            if count < min(len(self.queue), limit * (REFILL_SHARE if self.sampler.shared else NEW_BATCH_SHARE)):
                return []
        return [self.queue.popleft() for _ in range(count)]

    def _outputs(self, grown: list[Row]) -> list[Output]:
        outputs = []
        for key in sorted({row.request_id for row in grown if row.finished or row.request.stream}):
            rows = self.groups[key]
            if finished := all(row.finished for row in rows):
                del self.groups[key]
            if finished or rows[0].request.stream:
                outputs.append(Output(key, [row.completion() for row in rows], finished))
        return outputs

    def has_unfinished(self) -> bool:
        return bool(self.waiting or self.groups)

    def end_episode(self, episode: int) -> None:
        for batch in self.batches:
            batch.decoder.release(episode)
