"""A finished episode as training, the rewards and the logs take it."""

import math
from dataclasses import dataclass, replace
from itertools import groupby

import torch

from swiftrl.agents.interface import Reply, Transcript
from swiftrl.agents.trl_environments import can_pickle
from swiftrl.data.loaded import LoadedRow
from swiftrl.data.media.inputs import Media
from swiftrl.model.source import ModelSource
from swiftrl.packing.sequence import TokenSequence
from swiftrl.packing.tree import common_length
from swiftrl.rewards.styles import Sample
from swiftrl.rollout.episodes import Episode
from swiftrl.rollout.multi_turn.conversation import LiveConversation


@dataclass(frozen=True)
class PlayedEpisode:
    episode: Episode
    sample: Sample
    metrics: dict[str, float]  # NaN where one does not apply
    error: str | None  # why it failed, and so is neither scored nor trained on
    first_tool_failure: str | None
    group_seed: int


def played_episode(conversation: LiveConversation, row: LoadedRow, drops_void: bool) -> PlayedEpisode:
    replies, first = conversation.replies, conversation.first_prompt
    truncated = conversation.ran_out_of_tokens or bool(replies and replies[-1].truncated)
    is_trained = not conversation.error and not (drops_void and any(reply.is_void for reply in replies))
    trained = [
        (token, log_prob)
        for reply in (replies if is_trained else ())
        for token, log_prob, is_in_loss in zip(reply.token_ids, reply.log_probs, reply.trained, strict=True)
        if is_in_loss
    ]
    prompt, media = (first.ids, first.media) if first and replies else (row["prompt"], row.get("media"))
    episode = Episode(
        prompt, [token for token, _ in trained], media, row["place"], truncated,
        torch.tensor([log_prob for _, log_prob in trained]), scores=[],
        turn_sequences=training_sequences(replies, conversation.media) if trained else [],
    )  # fmt: skip

    infos = {name: value for name, value in conversation.infos.items() if can_pickle(value)}
    messages = conversation.messages or conversation.row.messages
    transcript = Transcript(
        conversation.id, messages, len(first.messages) if first else len(messages),
        {"num_turns": len(replies)} | infos, conversation.environment,
    )  # fmt: skip
    last = messages[-1] if replies else {"content": ""}
    sample = Sample(
        conversation.row, replies[-1].text if "tool_calls" in last else str(last["content"]),
        [token for reply in replies for token in reply.token_ids], truncated, first.empty_thinking if first else "",
        transcript=transcript,
    )  # fmt: skip
    failure = conversation.tool_counts.first_failure
    return PlayedEpisode(episode, sample, _metrics(conversation), conversation.error, failure, conversation.group_seed)


def training_sequences(replies: list[Reply], media: list[Media | None]) -> list[TokenSequence]:
    """Each trained token in the context that sampled it. A turn joins the sequence before it, if it continues that."""
    sequences: list[TokenSequence] = []
    for reply, seen in zip(replies, media, strict=True):
        first = len(reply.prompt_ids) - 1
        positions = [first + index for index, is_trained in enumerate(reply.trained) if is_trained]
        if not positions:
            continue
        if sequences and _continues(sequences[-1], reply.prompt_ids, seen):
            positions = sequences.pop().output_positions + positions
        sequences.append(TokenSequence(reply.prompt_ids + reply.token_ids, 0, positions, seen))
    prompt_length = common_length([replies[0].prompt_ids, *(sequence.ids for sequence in sequences)])
    return [replace(each, prompt_length=prompt_length, is_branch=len(sequences) > 1) for each in sequences]


def _continues(sequence: TokenSequence, prompt_ids: list[int], media: Media | None) -> bool:
    earlier, now = ([item.key for item in each.items] if each else [] for each in (sequence.media, media))
    end = sequence.output_positions[-1] + 2  # through the last trained token
    return prompt_ids[:end] == sequence.ids[:end] and now[: len(earlier)] == earlier


def _metrics(conversation: LiveConversation) -> dict[str, float]:
    counts = conversation.tool_counts
    metrics = {
        "num_turns": len(conversation.replies),
        "episodes/failed_ratio": bool(conversation.error),
        "episodes/timeout_ratio": conversation.timed_out,
        "episodes/max_turns_ratio": conversation.reached_max_turns,
        "episodes/void_ratio": any(reply.is_void for reply in conversation.replies),
        "episodes/shortened_observations": conversation.context.shortened_observations,
        "episodes/wait_seconds": conversation.waited,
        "tools/call_frequency": counts.calls,
        "tools/failure_frequency": counts.failures / counts.calls if counts.calls else math.nan,
        "tools/timeout_frequency": counts.timeouts / counts.calls if counts.calls else math.nan,
    }
    has_tools = "tool_syntax" in vars(conversation.context.renderer)
    return {name: float(value) for name, value in metrics.items() if has_tools or not name.startswith("tools/")}


def marked_text(episode: Episode, source: ModelSource) -> list[dict[str, object]]:
    """The episode after its prompt, in parts that are trained or not.

    A part with `from_token` does not follow the one before. The template rendered the history anew from that token on.
    """
    parts: list[dict[str, object]] = []
    earlier = episode.prompt
    for sequence in episode.turn_sequences:
        trained = {position + 1 for position in sequence.output_positions}
        start = min(common_length([earlier, sequence.ids]), *trained)
        for number, (is_trained, run) in enumerate(groupby(range(start, len(sequence.ids)), trained.__contains__)):
            text = source.readable([sequence.ids[index] for index in run])
            rewound = {"from_token": start} if not number and start < len(earlier) else {}
            parts.append({"text": text, "trained": is_trained, **rewound})
        earlier = sequence.ids
    return parts
