"""Converts flags to an engine's sampling settings, and its token ids to text for the rewards."""

import pickle

from swiftrl.data.loaded import LoadedRow
from swiftrl.model.parts import placeholder_ids
from swiftrl.model.source import UNLIMITED, ModelSource
from swiftrl.options.options import Options
from swiftrl.rewards.styles import Sample
from swiftrl.rollout.engine import Completion, Sampling


def sampling_of(options: Options, source: ModelSource) -> Sampling:
    return Sampling(
        temperature=options.temperature,
        top_k=options.top_k,
        top_p=options.top_p,
        min_p=options.min_p,
        repetition_penalty=options.repetition_penalty,
        stop_ids=tuple(source.stop_ids),
        stop_words=tuple(options.stop_words),
        banned_ids=tuple(placeholder_ids(source.config)),
    )


def context_size(options: Options, source: ModelSource) -> int:
    return min(source.context_size, (options.engine and options.vllm_max_model_len) or UNLIMITED)


def max_new_tokens(prompt: LoadedRow, options: Options, source: ModelSource) -> int:
    """The token limit of this prompt's completion."""
    return min(options.max_completion_length, context_size(options, source) - len(prompt["prompt"]))


def text_of(source: ModelSource, ids: list[int], skip_special_tokens: bool = False) -> str:
    """Decode `ids` without a final stop token. Other special tokens stay by default: rewards look for <think>."""
    ids = ids[:-1] if ids and ids[-1] in source.stop_ids else ids
    return str(source.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens))


def sample_of(source: ModelSource, prompt: LoadedRow, completion: Completion) -> Sample:
    ids = completion.token_ids
    text = prompt["prefix"] + text_of(source, ids)
    stripped = prompt["prefix"] + text_of(source, ids, skip_special_tokens=True)
    row, other = pickle.loads(prompt["row"]), None if stripped == text else stripped
    return Sample(row, text, ids, completion.truncated, prompt["empty_thinking"], other)
