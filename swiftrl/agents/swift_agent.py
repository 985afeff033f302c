"""The agent that runs an ms-swift scheduler, and the engine that the scheduler samples from."""

import copy
import inspect
import json
from collections.abc import Collection, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from swiftrl.agents import swift_records as records
from swiftrl.agents.interface import Agent, Conversation, Reply
from swiftrl.agents.swift_gym import GYMScheduler
from swiftrl.agents.swift_schedulers import RolloutScheduler, current_conversation
from swiftrl.errors import plugin_code, require
from swiftrl.options.options import Options

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

FIXED_SETTINGS = ("temperature", "top_k", "top_p", "repetition_penalty", "stop", "n")


class RequestConfig(SimpleNamespace):
    """Of these settings, only `max_tokens` can differ between turns."""


class InferEngine:
    """What a scheduler has as `infer_engine`. It samples for the episode that calls it."""

    def __init__(self, options: Options, tokenizer: "PreTrainedTokenizerBase", stop_ids: Collection[int]) -> None:
        self.tokenizer, self.model_name, self._stop_ids = tokenizer, options.model, stop_ids
        self.default_template = self.template = SimpleNamespace(tokenizer=tokenizer)
        self.request_config = RequestConfig(
            max_tokens=options.max_completion_length, temperature=options.temperature, top_k=options.top_k,
            top_p=options.top_p, repetition_penalty=options.repetition_penalty, stop=list(options.stop_words), n=1,
            seed=None, logprobs=True, return_details=True, stream=False,
        )  # fmt: skip

    def text_of(self, content: Any) -> Any:
        """A message's content as text, if a plugin has stored token ids in it."""
        ids = content.get("token_ids", content.get("input_ids")) if isinstance(content, dict) else content
        if isinstance(ids, list) and all(isinstance(token, int) for token in ids):
            return self.tokenizer.decode([token for token in ids if token not in self._stop_ids])
        return content or ""

    def text_messages(self, messages: list[Any]) -> list[Any]:
        return [message | {"content": self.text_of(message.get("content"))} for message in messages]

    async def infer_async(
        self, infer_request: records.InferRequest, request_config: Any = None, **_: object
    ) -> records.ChatCompletionResponse:
        conversation, settings = current_conversation.get(), vars(request_config or self.request_config)
        for name in FIXED_SETTINGS:
            require(
                settings.get(name) in (None, getattr(self.request_config, name)),
                f"the scheduler changes request_config.{name}. All turns are sampled as the flags say, so set it there",
            )
        row = conversation.row.fields
        require(
            not infer_request.audios and infer_request.videos == row.get("videos", []),
            "the scheduler adds audio or video. It can add only text and images",
        )
        messages = self.text_messages(infer_request.messages)
        if messages[-1]["role"] == "assistant" and not messages[-1]["content"]:
            messages.pop()
        reply = await conversation.reply(
            messages, infer_request.tools, infer_request.images, settings.get("max_tokens")
        )
        sizes = len(reply.prompt_ids), len(reply.token_ids)
        usage = records.UsageInfo(*sizes, sum(sizes))
        return records.ChatCompletionResponse(
            self.model_name, [_choice(reply)], usage, conversation.id, list(reply.prompt_ids)
        )


def _choice(reply: Reply) -> records.ChatCompletionResponseChoice:
    calls = [
        records.ChatCompletionMessageToolCall(
            records.Function(call["function"]["name"], json.dumps(call["function"]["arguments"], ensure_ascii=False)),
            id=call["id"],
        )
        for call in reply.tool_calls
    ]
    return records.ChatCompletionResponseChoice(
        0,
        records.ChatMessage("assistant", reply.text, calls or None),
        "length" if reply.truncated else "stop",
        {"content": [{"logprob": log_prob} for log_prob in reply.log_probs]},
        list(reply.token_ids),
    )


class SchedulerAgent(Agent):
    def __init__(self, scheduler_class: type, options: Options, engine: InferEngine) -> None:
        name = options.multi_turn_scheduler
        require(
            isinstance(scheduler_class, type) and issubclass(scheduler_class, RolloutScheduler),
            f"multi_turns[{name!r}] is not a subclass of MultiTurnScheduler. Register such a class.",
        )
        require(
            not hasattr(scheduler_class, "async_infer"),
            f"the scheduler {name} overrides `async_infer`, and episodes here run one by one. Override `run`.",
        )
        offered = {"infer_engine": engine, "max_turns": options.max_turns, "tokenizer": engine.tokenizer}
        offered |= {key: getattr(options, key) for key in ("gym_env", "context_manager") if getattr(options, key)}
        parameters = inspect.signature(scheduler_class).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        with plugin_code(f"the scheduler {name}"):
            self.scheduler = scheduler_class(**{k: v for k, v in offered.items() if takes_all or k in parameters})
        self.scheduler.infer_engine = self.engine = engine
        self.has_reward = bool(options.use_gym_env)

    async def run(self, conversation: Conversation) -> None:
        current_conversation.set(conversation)
        row = copy.deepcopy(conversation.row)
        given = {name: value for name, value in row.fields.items() if name in vars(records.InferRequest([]))}
        columns = {name: value for name, value in row.columns.items() if value is not None}
        request = records.RolloutInferRequest(
            row.messages, **given, data_dict={"seed": conversation.group_seed} | columns, uuid=conversation.id
        )
        try:
            result = await self.scheduler.run(request, copy.deepcopy(self.engine.request_config))
        finally:
            if isinstance(self.scheduler, GYMScheduler):
                await self.scheduler._close_and_remove(conversation.id)
        for output in result if isinstance(result, list) else [result]:
            require(isinstance(output, records.RolloutOutput), "the scheduler's `run` must return a RolloutOutput")
            conversation.infos |= output.rollout_infos
            if output.messages and output.messages[-1]["role"] == "assistant":
                conversation.messages = self.engine.text_messages(output.messages)
            for ids, mask in _masks(output):
                _apply_mask(conversation.replies, ids, mask)


def _masks(output: records.RolloutOutput) -> Iterator[tuple[list[int], list[int]]]:
    ids, masks = output.response_token_ids, output.response_loss_mask
    if masks:
        yield from zip(ids, masks, strict=True) if isinstance(masks[0], list) else [(ids, masks)]


def _apply_mask(replies: list[Reply], ids: list[int], mask: list[int]) -> None:
    """Find the replies among one message's ids. The others were inserted, and are never trained."""
    require(len(ids) == len(mask), f"response_loss_mask has {len(mask)} values for {len(ids)} response_token_ids")
    first = 0
    for reply in replies:
        count = len(reply.token_ids)
        starts = (at for at in range(first, len(ids) - count + 1) if ids[at : at + count] == reply.token_ids)
        if (start := next(starts, None)) is not None:
            first = start + count
            reply.trained = [was and bool(value) for was, value in zip(reply.trained, mask[start:first], strict=True)]
