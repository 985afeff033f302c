"""One episode while it is played: its limits, its turns, and how it ended."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from swiftrl import thinking
from swiftrl.agents.interface import SAMPLED_TEXT, Agent, Conversation, OutOfTokens, Reply, Schema
from swiftrl.agents.time_limit import time_limit
from swiftrl.agents.user_code import episode_thread
from swiftrl.data.media.inputs import Media
from swiftrl.data.rows import BadRow, Message
from swiftrl.errors import UserError, located, require
from swiftrl.rollout.engine import Completion, Request
from swiftrl.rollout.multi_turn.context import Context, TurnPrompt
from swiftrl.seeds import seeded


@dataclass(frozen=True)
class Limits:
    completion: int  # --max_completion_length
    is_total: bool  # whether that covers all turns and observations
    prompt: int  # tokens before any turn
    context: int
    seconds: float  # apart from sampling


@dataclass(kw_only=True)
class LiveConversation(Conversation):
    number: int  # among this rank's episodes of the rollout
    seed: int
    context: Context
    limits: Limits
    sample: Callable[[Request], Awaitable[Completion]]
    first_prompt: TurnPrompt | None = None
    media: list[Media | None] = field(default_factory=list)  # what each reply saw
    error: str | None = None  # why it failed, and so has no score
    timed_out: bool = False
    waited: float = 0.0  # seconds outside sampling
    _turns_started: int = 0

    async def play(self, agent: Agent) -> None:
        try:
            self._since = time.monotonic()
            with episode_thread():
                async with time_limit(self.limits.seconds) as self._countdown:
                    await agent.run(self)
            require(self.replies, "the agent ended without asking the model for a reply")
        except OutOfTokens:
            if not self.replies:
                self.error = f"its first prompt is longer than {self.limits.prompt} tokens. Raise --max_length"
        except TimeoutError as error:
            self.timed_out = True
            over_all = f"it took over --episode_timeout {self.limits.seconds:g}"
            self.error = over_all if self._countdown.expired else f"{located(error)} (see --tool_timeout)"
        except asyncio.CancelledError:  # by the loop as the run ends, or by something that a plugin awaited
            self.error = "it was cancelled"
        except (UserError, BadRow) as error:
            self.error = str(error)
        except (Exception, SystemExit) as error:
            self.error = located(error)
        self.waited += time.monotonic() - self._since

    async def reply(
        self,
        messages: Sequence[Message],
        tools: Sequence[Schema] | None = None,
        images: Sequence[object] | None = None,
        max_tokens: int | None = None,
    ) -> Reply:
        with self.user_code.own_work():
            prompt = self.context.prompt(messages, tools or (), images)
        self.first_prompt = self.first_prompt or prompt
        room = self._room(prompt)
        if room < 1:
            self.ran_out_of_tokens = True
            raise OutOfTokens
        self._turns_started += 1
        turn = self._turns_started
        seed = self.seed if turn == 1 else seeded((self.seed, turn)).getrandbits(31)
        request = Request(prompt.ids, 1, min(room, max_tokens or room), seed, prompt.media, episode=self.number)

        self._countdown.stop()
        self.waited += time.monotonic() - self._since
        completion = await self.sample(request)
        self._since = time.monotonic()
        self._countdown.start()
        with self.user_code.own_work():
            return self._add_reply(prompt, completion, tools or (), turn)

    def _add_reply(self, prompt: TurnPrompt, completion: Completion, tools: Sequence[Schema], turn: int) -> Reply:
        renderer, ids = self.context.renderer, completion.token_ids
        syntax = renderer.tool_syntax if tools else None
        self.context.add_reply(prompt, ids)
        text = prompt.prefix + renderer.tokenizer.decode(ids[:-1] if ids[-1] in renderer.stop_ids else ids)
        message, is_malformed = {"role": "assistant", "content": text}, False
        if syntax and not completion.truncated:
            message, is_malformed = syntax.parse(text, ids, prompt.ids, tools, turn)
        is_void = is_malformed or not ("tool_calls" in message or thinking.INLINE.sub("", text, count=1).strip())
        trained = [True] * len(ids)
        reply = Reply(text, message, prompt.ids, ids, completion.log_probs, completion.truncated, trained, is_void)
        self.replies.append(reply)
        self.media.append(prompt.media)
        self.messages = _with_reply(prompt.messages, message)
        return reply

    def _room(self, prompt: TurnPrompt) -> int:
        """The most tokens of the next reply. An observation that leaves no room is never shown in part."""
        limits, length = self.limits, len(prompt.ids)
        if length > limits.prompt:
            return 0
        used = 0
        if limits.is_total and self.first_prompt:
            used = max(length - len(self.first_prompt.ids), sum(len(reply.token_ids) for reply in self.replies))
        return min(limits.completion - used, limits.context - length)


def _with_reply(messages: list[Message], reply: Message) -> list[Message]:
    if messages[-1]["role"] == "assistant":
        return [
            *messages[:-1],
            messages[-1] | {"content": messages[-1]["content"] + reply.get(SAMPLED_TEXT, reply["content"])},
        ]
    return [*messages, {name: value for name, value in reply.items() if name != SAMPLED_TEXT}]
