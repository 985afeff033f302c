"""A trained model behind one of training's engines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from swiftrl.data.loaded import LoadedRow
from swiftrl.model.source import ModelSource, generation_config
from swiftrl.options.no_effect import notice_no_effect
from swiftrl.options.options import Options
from swiftrl.rewards.styles import Sample
from swiftrl.rollout.completions import context_size, max_new_tokens, sample_of, sampling_of, text_of
from swiftrl.rollout.engine import Engine, Output, Request
from swiftrl.rollout.multi_turn.loop import EpisodeLoop, EpisodeStart
from swiftrl.rollout.multi_turn.results import PlayedEpisode
from swiftrl.runs.clock import PhaseClock
from swiftrl.seeds import seeded

NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
AS_GREEDY = {"temperature": 0.05, "top_k": 1, "top_p": 0.05}  # up to these; Qwen-VL ships with such


@dataclass(frozen=True)
class Generator:
    options: Options
    source: ModelSource
    engine: Engine

    def answer(
        self, prompts: Sequence[LoadedRow], first: int, show: Callable[[str], None] | None = None
    ) -> list[Sample]:
        """Each prompt's responses. Their random numbers follow from its place alone, counted from `first`."""
        options, source, requests = self.options, self.source, []
        for place, prompt in enumerate(prompts, first):
            seed = self._seed(place)
            limit, media = max_new_tokens(prompt, options, source), prompt.get("media")
            requests.append(Request(prompt["prompt"], options.num_generations, limit, seed, media, stream=bool(show)))

        def show_text(output: Output) -> None:
            if show:
                show(prompts[output.request_id]["prefix"] + text_of(source, output.completions[0].token_ids))

        completions = self.engine.generate(requests, sampling_of(options, source), show_text)
        owners = [prompt for prompt in prompts for _ in range(options.num_generations)]
        samples = list(map(partial(sample_of, source), owners, completions))
        if options.logprobs:
            return [replace(each, log_probs=own.log_probs) for each, own in zip(samples, completions, strict=True)]
        return samples

    def play(self, prompts: Sequence[LoadedRow], first: int, episode_loop: EpisodeLoop) -> list[PlayedEpisode]:
        """Each prompt's multi-turn episodes, which are seeded in the same way."""
        starts = [
            EpisodeStart(prompt, self._seed(place) + index, self._seed(place))
            for place, prompt in enumerate(prompts, first)
            for index in range(self.options.num_generations)
        ]
        with self.engine.session(sampling_of(self.options, self.source)) as session:
            return episode_loop.play(starts, session, context_size(self.options, self.source), PhaseClock())

    def _seed(self, place: int) -> int:
        return seeded((self.options.seed, place)).getrandbits(31)


def choose_decoding(options: Options, source: ModelSource) -> Options:
    """What the flags leave open is the model's own. A group of greedy completions would be one completion."""
    own = generation_config(source.path, options.model_revision, source.config)
    if options.temperature is None and options.num_generations == 1 and not own.do_sample:
        options = replace(options, temperature=0.0)
    wants_variety = options.num_generations > 1 or options.temperature
    chosen: dict[str, Any] = {}
    for name, neutral in NEUTRAL.items():
        if getattr(options, name) is None:
            value = getattr(own, name, None) or neutral
            chosen[name] = neutral if wants_variety and value <= AS_GREEDY.get(name, 0) else value
    options = replace(options, **chosen)
    notice_no_effect(options, not options.temperature, "top_k top_p min_p", "on greedy completions: add --temperature")
    return options
