"""Sampling during training: requests whose seeds do not depend on the number of ranks, and the call to the engine."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby

from torch import nn

from swiftrl.console import notice
from swiftrl.data.loaded import LoadedRow
from swiftrl.distributed.shards import require_finite
from swiftrl.model.source import ModelSource
from swiftrl.rollout.completions import context_size, max_new_tokens
from swiftrl.rollout.engine import Completion, Engine, OutputCallback, Request, Sampling
from swiftrl.rollout.multi_turn.loop import EpisodeLoop, EpisodeStart
from swiftrl.rollout.multi_turn.monitor import EpisodeMonitor, add_episode_metrics
from swiftrl.rollout.multi_turn.results import PlayedEpisode
from swiftrl.runs.context import RunContext, StopTraining
from swiftrl.seeds import seeded


@dataclass(frozen=True)
class Generation:
    context: RunContext
    source: ModelSource
    policy: nn.Module
    engine: Engine
    sampling: Sampling
    episode_loop: EpisodeLoop | None = None  # with tools, an environment or a scheduler
    monitor: EpisodeMonitor = field(default_factory=EpisodeMonitor)

    def requests(self, prompts: Iterable[tuple[int, LoadedRow]], group_size: int, *seed_key: int) -> list[Request]:
        """One request for each group. `prompts` has an entry for each completion, with its index among all ranks'."""
        options = self.context.options
        requests = []
        for group, members in groupby(prompts, key=lambda member: member[0] // group_size):
            (index, row), *others = members  # the rest of the group may be on another rank
            # Every evaluation draws the same numbers, which makes before and after comparable.
            when = (*seed_key, group) if self.context.training else "eval"
            media = row.get("media")
            identity: object = (row["prompt"], media.line) if media else row["prompt"]
            if self.episode_loop:  # an environment's rows may all have one placeholder for a prompt
                identity = (identity, row["place"].rpartition(":")[2])
            seed = seeded((options.seed, when, identity)).getrandbits(31) + index % group_size
            limit = max_new_tokens(row, options, self.source)
            requests.append(Request(row["prompt"], 1 + len(others), limit, seed, media))
        return requests

    def generate(self, requests: list[Request], *callbacks: OutputCallback) -> list[Completion]:
        self.require_finite_weights()
        with self.context.clock.phase("generate"), self.context.autocast():
            completions = self.engine.generate(requests, self.sampling, *callbacks)
        self.context.wait_for_ranks()
        return list(map(self.without_placeholders, completions))

    def play(self, prompts: list[tuple[int, LoadedRow]], group_size: int, *seed_key: int) -> list[PlayedEpisode]:
        """A multi-turn episode for each entry of `prompts`, which are as for `requests`."""
        context = self.context
        assert self.episode_loop
        requests = self.requests(prompts, group_size, *seed_key)
        seeds = [request.seed + index for request in requests for index in range(request.count)]
        starts = [
            EpisodeStart(row, seed, seed - index % group_size)
            for (index, row), seed in zip(prompts, seeds, strict=True)
        ]
        size = context_size(context.options, self.source)
        self.require_finite_weights()
        with context.clock.phase("generate"), context.autocast(), self.engine.session(self.sampling) as session:
            played = self.episode_loop.play(starts, session, size, context.clock, self.without_placeholders)
        context.wait_for_ranks()
        if reason := self.monitor.reason_to_stop(played, context.mesh):
            raise StopTraining(reason)
        add_episode_metrics(context.meter, played)
        return played

    def require_finite_weights(self) -> None:
        require_finite(self.policy, self.context.global_step)

    def without_placeholders(self, completion: Completion) -> Completion:
        """Cut a completion at a banned token, which the model would take for a part of an image."""
        ids, banned = completion.token_ids, set(self.sampling.banned_ids)
        if banned.isdisjoint(ids):
            return completion
        end = next(position for position, token in enumerate(ids) if token in banned)
        notice("a completion holds a token that the engine was told not to sample, and is cut there.")
        return Completion(ids[:end] or [self.source.stop_ids[0]], completion.log_probs[: end or 1], truncated=True)
