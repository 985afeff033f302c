"""The agent that runs an ms-swift scheduler, and the engine that the scheduler samples from."""

import copy
import inspect
import json
from collections.abc import Collection, Iterator
from operator import and_, or_
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from swiftrl.agents import swift_records as records
from swiftrl.agents.interface import Agent, Conversation, OutOfTokens, Reply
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
        was_full = conversation.ran_out_of_tokens or not conversation.replies
        try:
            reply = await conversation.reply(
                messages, infer_request.tools, infer_request.images, settings.get("max_tokens")
            )
        except OutOfTokens:
            if was_full:
                raise
            # The scheduler gets one empty reply, so that it can still return its rewards and masks.
            reply = Reply("", {}, [], [], [], truncated=True, trained=[], is_void=False)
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
        masks: dict[int, list[bool]] = {}  # by reply; a token is trained if any of the outputs says so
        for output in result if isinstance(result, list) else [result]:
            require(isinstance(output, records.RolloutOutput), "the scheduler's `run` must return a RolloutOutput")
            conversation.infos |= output.rollout_infos
            if output.messages and output.messages[-1]["role"] == "assistant" and not conversation.ran_out_of_tokens:
                conversation.messages = self.engine.text_messages(output.messages)
            for index, mask in _reply_masks(output, conversation.replies):
                masks[index] = list(map(or_, masks.get(index, mask), mask))
        for index, mask in masks.items():
            conversation.replies[index].trained = list(map(and_, conversation.replies[index].trained, mask))


def _reply_masks(output: records.RolloutOutput, replies: list[Reply]) -> Iterator[tuple[int, list[bool]]]:
    """Find the replies, in order, among the ids of the output's messages. Any other id is never trained."""
    pairs = [(output.response_token_ids, output.response_loss_mask)] if output.response_loss_mask else []
    if pairs and isinstance(output.response_loss_mask[0], list):
        pairs = list(zip(*pairs[0], strict=True))
    next_reply = 0
    for ids, mask in pairs:
        require(len(ids) == len(mask), f"response_loss_mask has {len(mask)} values for {len(ids)} response_token_ids")
        end = 0
        for index in range(next_reply, len(replies)):
            if found := _find(replies[index], ids, end):
                own = [bool(value) for value in mask[found.start : found.stop]]
                yield index, (own + own[-1:])[: len(replies[index].token_ids)]
                next_reply, end = index + 1, found.stop
            elif end:
                break
        require(
            end or len(set(mask)) < 2,
            "response_loss_mask is for ids that were not sampled. Build response_token_ids from the choices' own",
        )


def _find(reply: Reply, ids: list[int], first: int) -> range | None:
    """Where the reply's ids are, from `first` on. A plugin may have dropped its stop token."""
    for wanted in (reply.token_ids, [] if reply.truncated else reply.token_ids[:-1]):
        for start in range(first, len(ids) - len(wanted) + 1 if wanted else 0):
            if ids[start] == wanted[0] and ids[start : start + len(wanted)] == wanted:
                return range(start, start + len(wanted))
    return None
