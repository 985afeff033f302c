"""The classes that ms-swift's multi-turn schedulers derive from. One instance serves all episodes."""

from contextvars import ContextVar
from itertools import takewhile
from typing import Any

from swiftrl.agents.interface import Conversation, Reply
from swiftrl.agents.swift_records import ChatCompletionResponseChoice as Choice
from swiftrl.agents.swift_records import RolloutInferRequest, RolloutOutput
from swiftrl.errors import require

multi_turns: dict[str, type] = {}
current_conversation: ContextVar[Conversation] = ContextVar("current_conversation")


class RolloutScheduler:
    def __init__(self, infer_engine: Any = None, max_turns: int | None = None, *args: Any, **kwargs: Any) -> None:
        self.infer_engine, self.max_turns = infer_engine, max_turns
        self._tokenizer = kwargs.get("tokenizer")

    @property
    def engine(self) -> Any:
        return self.infer_engine

    @property
    def tokenizer(self) -> Any:
        return self._tokenizer or getattr(self.infer_engine, "tokenizer", None)

    async def run(self, infer_request: RolloutInferRequest, request_config: Any, **kwargs: Any) -> Any:
        """A single turn."""
        return RolloutOutput(await self.infer_engine.infer_async(infer_request, request_config))

    async def on_trajectory_start(self, requests: list[RolloutInferRequest]) -> None:
        """Called before the first turn. It may edit the requests."""

    async def on_turn_end(
        self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int
    ) -> dict[str, Any]:
        """Called after each turn. It may return `done` and `rollout_infos`."""
        return {}

    def append_assistant_completion(self, infer_request: RolloutInferRequest, completion: str) -> bool:
        """Returns whether the completion continued the last message."""
        messages = infer_request.messages
        if is_continuation := messages[-1]["role"] == "assistant":
            messages[-1]["content"] = self.infer_engine.text_of(messages[-1]["content"]) + completion
        else:
            messages.append({"role": "assistant", "content": completion})
        return bool(is_continuation)

    def set_assistant_message_token_ids(self, infer_request: RolloutInferRequest, token_ids: list[int]) -> None:
        last = next(message for message in reversed(infer_request.messages) if message["role"] == "assistant")
        last["content"] = self.infer_engine.text_of(token_ids)

    def get_response_token_data(
        self,
        infer_request: RolloutInferRequest,
        response_choice: Choice,
        is_continuation: bool = False,
        response_token_ids: list[int] | None = None,
        response_loss_mask: list[int] | None = None,
    ) -> tuple[list[int], list[int]]:
        ids = list((response_choice.token_ids or []) if response_token_ids is None else response_token_ids)
        mask = [1] * len(ids) if response_loss_mask is None else list(response_loss_mask)
        require(len(mask) == len(ids), f"response_loss_mask has {len(mask)} values for {len(ids)} response_token_ids")
        return ids, mask

    def prepare_response_continuation(self, response_choice: Choice) -> tuple[list[int], list[int], list[float]]:
        ids = list(response_choice.token_ids or [])
        return ids, [1] * len(ids), self._extract_logprobs_from_choice(response_choice)

    @staticmethod
    def _extract_logprobs_from_choice(response_choice: Choice) -> list[float]:
        return [token["logprob"] for token in (response_choice.logprobs or {}).get("content", ())]


class MultiTurnScheduler(RolloutScheduler):
    def check_finished(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> bool:
        return response_choice.finish_reason == "length" or bool(self.max_turns and current_turn >= self.max_turns)

    def step(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> Any:
        """Prepare the next turn, and return a dict with its `infer_request`."""
        raise NotImplementedError(f"{type(self).__name__} needs a method `step`, or `run`")

    async def run(self, infer_request: RolloutInferRequest, request_config: Any, **kwargs: Any) -> Any:
        conversation, request, turn = current_conversation.get(), infer_request, 0
        call = conversation.user_code.call
        await call(self.on_trajectory_start, [request])
        while True:
            turn += 1
            response = await self.infer_engine.infer_async(request, request_config)
            if conversation.ran_out_of_tokens:
                return RolloutOutput(response, request.messages, rollout_infos=dict(conversation.infos))
            (choice,), reply = response.choices, conversation.replies[-1]
            self.append_assistant_completion(request, choice.message.content)
            before_reply = request.messages[-1]["content"].removesuffix(choice.message.content)
            message = request.messages[-1]

            ended = await call(self.on_turn_end, request, choice, turn) or {}
            conversation.infos |= ended.get("rollout_infos") or {}
            # It stays in the main thread, where the math_verify that many of these use must run.
            is_done = ended["done"] if "done" in ended else self.check_finished(request, choice, turn)
            if is_done or not conversation.has_turns_left:
                conversation.reached_max_turns = not (conversation.has_turns_left or ended.get("done"))
                self._apply_token_data(ended, request, choice, reply)
                infos = conversation.infos | {"num_turns": turn}
                return RolloutOutput(response, request.messages, rollout_infos=infos)

            result = await call(self.step, request, choice, turn)
            require(
                isinstance(result, dict) and "infer_request" in result,
                f"{type(self).__name__}.step must return a dict with `infer_request`",
            )
            conversation.infos |= result.get("rollout_infos") or {}
            text = self._apply_token_data(result, request, choice, reply)
            if text is not None and message["content"] == before_reply + reply.text:  # only the ids were edited
                message["content"] = before_reply + text
            request = result["infer_request"]

    def _apply_token_data(
        self, result: dict[str, Any], request: RolloutInferRequest, choice: Choice, reply: Reply
    ) -> str | None:
        """Take the sampled tokens that a hook cut or masked out of the loss. Returns the reply as its ids spell it."""
        if result.get("response_token_ids") is None and result.get("response_loss_mask") is None:
            return None
        ids, mask = self.get_response_token_data(
            request, choice, False, result.get("response_token_ids"), result.get("response_loss_mask")
        )
        sampled, text = self.infer_engine.text_of(reply.token_ids), self.infer_engine.text_of(ids)
        prefix = reply.text.removesuffix(sampled)
        if prefix and text.startswith(prefix):
            skipped = len(self.tokenizer.encode(prefix, add_special_tokens=False))
            ids, mask, text = ids[skipped:], mask[skipped:], text.removeprefix(prefix)
        equal = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(ids, reply.token_ids, strict=False))))
        # A hook that encodes the reply's text again may get other ids for it. That cuts nothing.
        keeps_rest = text.startswith(sampled) and any(mask[equal:] or mask[-1:])
        reply.trained = [*map(bool, mask[:equal]), *[keeps_rest] * (len(reply.token_ids) - equal)]
        return prefix + text
