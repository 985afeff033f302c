"""The interface between the episode loop and an agent. An agent asks for the model's replies until it is done."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from swiftrl.agents.user_code import UserCode
from swiftrl.data.rows import Message, Row

Schema = dict[str, Any]  # of a tool, in OpenAI's form
SAMPLED_TEXT = "sampled_text"  # a key of a message with tool calls: the reply before it was parsed


class OutOfTokens(BaseException):
    """No room is left for a reply, so the episode ends as truncated. A plugin's `except Exception` lets it pass."""


@dataclass
class Reply:
    """One turn of the model."""

    text: str  # with any --response_prefix, and without the stop token
    message: Message  # the same as an assistant message, with its tool calls parsed
    prompt_ids: list[int]
    token_ids: list[int]
    log_probs: list[float]
    truncated: bool
    trained: list[bool]  # for each token; an agent may take tokens out of the loss
    is_void: bool  # it has neither a tool call that can be read nor an answer

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return list(self.message.get("tool_calls", ()))


@dataclass
class ToolCounts:
    calls: int = 0
    failures: int = 0  # time-outs are among them
    timeouts: int = 0
    first_failure: str | None = None


@dataclass
class Conversation(ABC):
    """One episode, as its agent sees it."""

    row: Row
    id: str
    group_seed: int  # equal for the episodes of a group, which must get the same task
    max_turns: int | None
    user_code: UserCode
    replies: list[Reply] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # what the model has seen and said, for the rewards
    infos: dict[str, Any] = field(default_factory=dict)  # for the rewards; `total_reward` is the environment's own
    environment: object = None  # for TRL's rewards
    tool_counts: ToolCounts = field(default_factory=ToolCounts)
    reached_max_turns: bool = False  # it would have gone on without that limit
    ran_out_of_tokens: bool = False

    @property
    def has_turns_left(self) -> bool:
        return self.max_turns is None or len(self.replies) < self.max_turns

    @abstractmethod
    async def reply(
        self,
        messages: Sequence[Message],
        tools: Sequence[Schema] | None = None,
        images: Sequence[object] | None = None,
        max_tokens: int | None = None,
    ) -> Reply:
        """Sample the next turn. If the last message is the assistant's, the model continues it.

        `images` has one entry for each <image> tag. None stands for the row's own, whose tags are in its messages.
        """


class Agent(ABC):
    has_reward = False  # whether it gives `total_reward`
    tools: Sequence[Schema] = ()  # all that it may offer, if they are known beforehand

    async def start(self) -> None:  # noqa: B027
        """Connect to what all episodes share. It is called once, before any weights load."""

    @abstractmethod
    async def run(self, conversation: Conversation) -> None:
        """Play one episode. It must release what it holds on every way out, which includes being cancelled."""

    async def close(self) -> None:  # noqa: B027
        """Undo `start`."""


@dataclass(frozen=True)
class Transcript:
    """What the rewards get of a finished episode."""

    id: str
    messages: list[Message]
    prompt_messages: int  # how many of them came before the first reply
    infos: dict[str, Any]
    environment: object = None
