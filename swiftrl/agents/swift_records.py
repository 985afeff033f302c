"""The records that ms-swift's schedulers and environments read and write."""

from dataclasses import dataclass, field
from typing import Any

from swiftrl.data.rows import Message


@dataclass
class InferRequest:
    messages: list[Message]
    images: list[Any] = field(default_factory=list)
    audios: list[Any] = field(default_factory=list)
    videos: list[Any] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    objects: dict[str, Any] = field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def remove_response(messages: list[Message]) -> Any:
        return messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else None


@dataclass
class RolloutInferRequest(InferRequest):
    data_dict: dict[str, Any] = field(default_factory=dict)
    uuid: str | None = None


@dataclass
class Function:
    name: str
    arguments: str  # JSON


@dataclass
class ChatCompletionMessageToolCall:
    function: Function
    type: str = "function"
    id: str = ""


@dataclass
class ChatMessage:
    role: str
    content: Any
    tool_calls: list[ChatCompletionMessageToolCall] | None = None


@dataclass
class ChatCompletionResponseChoice:
    index: int
    message: ChatMessage
    finish_reason: str | None
    logprobs: dict[str, Any] | None = None
    token_ids: list[int] | None = None


@dataclass
class UsageInfo:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


@dataclass
class ChatCompletionResponse:
    model: str
    choices: list[ChatCompletionResponseChoice]
    usage: UsageInfo | None = None
    id: str = ""
    prompt_token_ids: list[int] | None = None


@dataclass
class RolloutOutput:
    """The three lists have an entry for each assistant message, or are flat if there is one."""

    response: ChatCompletionResponse
    messages: list[Message] | None = None
    response_token_ids: list[Any] = field(default_factory=list)
    response_loss_mask: list[Any] = field(default_factory=list)
    rollout_logprobs: list[Any] = field(default_factory=list)
    rollout_infos: dict[str, Any] = field(default_factory=dict)


RECORDS = (
    InferRequest, RolloutInferRequest, Function, ChatCompletionMessageToolCall, ChatMessage,
    ChatCompletionResponseChoice, UsageInfo, ChatCompletionResponse, RolloutOutput,
)  # fmt: skip
