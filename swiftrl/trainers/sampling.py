"""What the trainers that sample share: an engine, and requests whose seeds do not depend on the layout."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from swiftrl import ranks
from swiftrl.console import notice
from swiftrl.data.encode import Example
from swiftrl.model.shards import require_finite
from swiftrl.model.source import ModelSource
from swiftrl.options.options import Options
from swiftrl.rollout.completions import max_new_tokens, sampling_of
from swiftrl.rollout.engine import Completion, Request
from swiftrl.rollout.vllm.remote import Servers
from swiftrl.seeds import seeded
from swiftrl.trainers.engines import build_engine
from swiftrl.trainers.gap import Gap
from swiftrl.trainers.pieces import PieceTrainer


class SamplingTrainer(PieceTrainer):
    def __init__(self, options: Options, source: ModelSource, servers: Servers, **arguments: Any) -> None:
        super().__init__(options, **arguments)
        self.source, self.servers, self.gap = source, servers, Gap(options)
        self.sampling = sampling_of(options, source)

    def settle(self) -> None:
        super().settle()
        self.put_to_rest()  # first, so that vLLM finds that memory free
        if self.options.has_sampler:
            self.engine: Any = build_engine(self, self.servers)

    def put_to_rest(self) -> None:
        """Offload the frozen models that the flags name."""
        raise NotImplementedError

    def close(self) -> None:
        if self.options.engine == "colocate":
            ranks.meet()
            self.engine.close()
        super().close()

    def review(self, logs: dict[str, float]) -> None:
        self.gap.review(logs)

    def requests(self, prompts: Iterable[tuple[int, Example]], group_size: int, *occasion: int) -> list[Request]:
        """Each prompt comes with its place among all ranks'. A seed follows from the run, the occasion and those."""
        requests = []
        for group, run in groupby(prompts, key=lambda item: item[0] // group_size):
            (place, prompt), *others = run  # a group may straddle two ranks
            # Every evaluation draws the same numbers, which makes before and after comparable.
            when = (*occasion, group) if self.model.training else "eval"
            media = prompt.get("media")
            identity = (prompt["prompt"], media.line) if media else prompt["prompt"]
            seed = seeded((self.args.seed, when, identity)).getrandbits(31) + place % group_size
            room = max_new_tokens(prompt, self.options, self.source)
            requests.append(Request(prompt["prompt"], 1 + len(others), room, seed, media))
        return requests

    def generate(self, requests: list[Request]) -> list[Completion]:
        require_finite(self.model, self.state.global_step)
        with self.clock.phase("generate"), self.accelerator.autocast():
            completions = list(map(self._without_placeholders, self.sample(requests)))
        self.wait_for_ranks()
        return completions

    def _without_placeholders(self, completion: Completion) -> Completion:
        """Engines are told to bar them. One that slipped through would be taken for a part of a picture."""
        ids, banned = completion.token_ids, set(self.sampling.banned_ids)
        if banned.isdisjoint(ids):
            return completion
        end = next(place for place, token in enumerate(ids) if token in banned)
        notice("a reply holds a token that the engine was told not to sample, and is cut there.")
        return Completion(ids[:end] or [self.source.stop_ids[0]], completion.log_probs[: end or 1], truncated=True)

    def sample(self, requests: list[Request]) -> list[Completion]:
        return list(self.engine.generate(requests, self.sampling))
