"""The teacher of GRPO and GKD: a model in this process, or a server. Every rank must call each method."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor
from transformers import PreTrainedModel

from swiftrl.console import notice
from swiftrl.distributed import shards
from swiftrl.distributed.zero import frozen_engine
from swiftrl.model.head import MISSING_TOKEN_LOGIT, LmHead, LogProbHead, hidden_state_head
from swiftrl.packing.sequence import Unit, sequences_of
from swiftrl.rollout.engine import Engine, Sampling
from swiftrl.rollout.sampler import Sampler
from swiftrl.rollout.sharded import LockstepSampler
from swiftrl.rollout.teacher_server import TeacherEngine, TeacherServer, for_each
from swiftrl.train.method import Resources
from swiftrl.train.runner import ModelRunner, to_host


@dataclass(frozen=True)
class TopK:
    """The teacher's likeliest tokens. Both are [output positions, k]."""

    ids: Tensor
    logits: Tensor  # only their differences count, so log-probs serve too


def open_teacher(runner: ModelRunner, resources: Resources) -> "LocalTeacher | ServedTeacher":
    if resources.teacher_server:
        return ServedTeacher(runner, resources.teacher_server)
    return LocalTeacher(runner, resources.teacher)


def without_tokens(sampling: Sampling, smaller: int, larger: int) -> Sampling:
    """Ban the tokens beyond the smaller of two vocabularies. Models of one family pad theirs differently."""
    return replace(sampling, banned_ids=(*sampling.banned_ids, *range(smaller, larger)))


def vocabulary_size(model: PreTrainedModel) -> int:
    return shards.shape(model.get_output_embeddings().weight)[0]


class LocalTeacher:
    def __init__(self, runner: ModelRunner, model: PreTrainedModel) -> None:
        options = runner.options
        self.runner, self.model = runner, model
        self.call = frozen_engine(model, options) if options.teacher_deepspeed else runner.backend.prepare_frozen(model)
        runner.models.teacher = self.call
        runner.models.independent.append(model)
        self.vocabulary = vocabulary_size(model)
        self.head, size = LmHead.of(model), vocabulary_size(runner.models.policy)  # the head is for GKD
        needs_copy = size != self.vocabulary or options.offload_teacher_model or shards.is_sharded(self.head.weight)
        if needs_copy and options.spec.has_teacher:
            self.head = self.head.resized(size)

    def setup(self) -> None:
        """Call it before the engine starts, so that vLLM finds an offloaded teacher's memory free."""
        if self.runner.options.offload_teacher_model:
            self.runner.offloader.add(self.call)

    def on_device(self) -> AbstractContextManager[None]:
        return self.runner.offloader.on_device(self.call)

    def log_probs(self, units: Sequence[Unit[object]]) -> list[Tensor]:
        """Of each unit's tokens, at temperature 1, on the host."""
        with self.on_device():
            return to_host(self.runner.run_by_unit(self.call, list(units), LogProbHead(), "log_probs"))

    def states(self, units: Sequence[Unit[object]]) -> list[Tensor]:
        """The last hidden states are all that training needs, so the teacher can be offloaded meanwhile."""
        with self.on_device():
            return self.runner.run_by_unit(self.call, list(units), hidden_state_head, "states")

    def top_k(self, units: Sequence[Unit[object]], k: int) -> list[TopK]:
        return [TopK(*self.head.top_k(states, k)) for states in self.states(units)]

    def engine(self) -> Engine:
        runner = self.runner
        rows, graphs = runner.sampler_max_num_seqs, runner.options.sampler_cuda_graphs
        with self.on_device(), runner.context.autocast():
            sampler = Sampler(self.model, runner.source.tokenizer, runner.mode, False, rows, graphs)
            is_sharded = shards.is_sharded(next(self.model.parameters()))
            engine = LockstepSampler(sampler, self.call) if is_sharded else sampler
            if reason := sampler.self_check(runner.vision.image if runner.vision else None):
                notice(f"the sampler cannot share the teacher's prompts: {reason}. Falling back to its own cache.")
        return engine


class ServedTeacher:
    def __init__(self, runner: ModelRunner, server: TeacherServer) -> None:
        self.runner, self.server = runner, server
        self.vocabulary = len(runner.source.tokenizer)

    def setup(self) -> None:
        pass

    def on_device(self) -> AbstractContextManager[None]:
        return nullcontext()

    def log_probs(self, units: Sequence[Unit[object]]) -> list[Tensor]:
        targets = [[s.ids[position + 1] for s in unit.sequences for position in s.output_positions] for unit in units]
        return [
            torch.tensor([entry[token] for entry, token in zip(entries, tokens, strict=True)])
            for entries, tokens in zip(self._ask(units, 0), targets, strict=True)
        ]

    def top_k(self, units: Sequence[Unit[object]], k: int) -> list[TopK]:
        size, device = vocabulary_size(self.runner.models.policy), self.runner.context.device
        results = []
        for entries in self._ask(units, k):
            # The server adds the token that followed, even if that is not among the k.
            best = [sorted(entry.items(), key=lambda item: -item[1])[:k] for entry in entries]
            ids = torch.tensor([[token for token, _ in each] for each in best], dtype=torch.long).view(-1, k)
            logits = torch.tensor([[value for _, value in each] for each in best]).view(-1, k)
            logits = logits.masked_fill(ids >= size, MISSING_TOKEN_LOGIT)  # the teacher's vocabulary may be longer
            results.append(TopK(ids.clamp(max=size - 1).to(device), logits.to(device)))
        return results

    def engine(self) -> Engine:
        return TeacherEngine(self.server, self.runner.context.mesh)

    def _ask(self, units: Sequence[Unit[object]], k: int) -> list[list[dict[int, float]]]:
        context = self.runner.context
        with context.clock.phase("reference"):
            answers = iter(for_each(partial(self.server.log_probs, top_k=k), sequences_of(list(units)), context.mesh))
        return [[entry for answer in islice(answers, len(unit.sequences)) for entry in answer] for unit in units]
