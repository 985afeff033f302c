"""The episode loop. Each episode is a coroutine, and the engine steps whenever any of them waits for a reply.

So there is no barrier between turns, and a slow tool holds up only its own episode.
"""

import asyncio
import pickle
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from swiftrl.agents.interface import Agent
from swiftrl.agents.user_code import UserCode
from swiftrl.data.loaded import LoadedRow
from swiftrl.data.media.loader import MediaLoader
from swiftrl.options.options import Options
from swiftrl.rollout.engine import Completion, Request, Session
from swiftrl.rollout.multi_turn.context import Context, Renderer
from swiftrl.rollout.multi_turn.conversation import Limits, LiveConversation
from swiftrl.rollout.multi_turn.results import PlayedEpisode, played_episode
from swiftrl.runs.clock import PhaseClock

IDLE_SECONDS = 0.02  # between two looks at the other ranks' requests, while this rank has nothing to sample
# After a step the loop waits this long for quick tools, so that their episodes' next turns are prefilled together.
LEAST_PATIENCE, PATIENCE_SHARE = 0.003, 0.1  # seconds, and a share of the last step's time


@dataclass(frozen=True)
class EpisodeStart:
    row: LoadedRow
    seed: int
    group_seed: int


class EpisodeLoop:
    def __init__(self, agent: Agent, renderer: Renderer, options: Options) -> None:
        self.agent, self.renderer, self.options = agent, renderer, options
        self.user_code = UserCode(options.tool_timeout)
        # One event loop for the whole run, since a client belongs to the loop that first used it.
        self._loop = asyncio.new_event_loop()
        try:
            self._loop.run_until_complete(agent.start())
            if agent.tools:
                _ = renderer.tool_syntax  # which refuses a template without tools
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if not self._loop.is_closed():
            self._loop.run_until_complete(self.agent.close())
            self._loop.close()

    def play(
        self,
        starts: Sequence[EpisodeStart],
        session: Session,
        context_size: int,
        clock: PhaseClock,
        checked: Callable[[Completion], Completion] = lambda completion: completion,
    ) -> list[PlayedEpisode]:
        """All ranks must call it together, even those with no episodes."""
        options, multimodal = self.options, self.renderer.encoder.multimodal
        is_total = options.completion_length_limit_scope == "total"
        longest_prompt = min(options.max_length or context_size, context_size - 1)
        limits = Limits(options.max_completion_length, is_total, longest_prompt, context_size, options.episode_timeout)
        media_loader = MediaLoader(multimodal.processing, []) if multimodal else None
        driver = _Driver(session, self.user_code, clock, checked)
        conversations = [
            LiveConversation(
                row := pickle.loads(start.row["row"]), uuid.uuid4().hex, start.group_seed, options.max_turns,
                self.user_code, number=number, seed=start.seed, context=Context(self.renderer, row, media_loader),
                limits=limits, sample=driver.sample,
            )
            for number, start in enumerate(starts)
        ]  # fmt: skip
        tasks = [self._loop.create_task(conversation.play(self.agent)) for conversation in conversations]
        for number, task in enumerate(tasks):
            task.add_done_callback(partial(driver.end_episode, number))
        driving = self._loop.create_task(driver.run(len(tasks)))
        try:
            self._loop.run_until_complete(driving)
        finally:  # after an error or Ctrl-C, each environment is still closed
            for task in (driving, *tasks):
                task.cancel()
            self._loop.run_until_complete(asyncio.gather(driving, *tasks, return_exceptions=True))
        return [
            played_episode(conversation, start.row, options.void_turn_filter)
            for conversation, start in zip(conversations, starts, strict=True)
        ]


class _Driver:
    """Steps the engine, and lets the episodes run between its steps."""

    def __init__(
        self, session: Session, user_code: UserCode, clock: PhaseClock, checked: Callable[[Completion], Completion]
    ) -> None:
        self.session, self.user_code, self.clock, self.checked = session, user_code, clock, checked
        self._replies: dict[int, tuple[asyncio.Future[Completion], int | None]] = {}  # by request id, with the episode
        self._unfinished = 0
        self._expected: set[int | None] = set()  # the episodes that got a reply in the last step, and have not answered
        self._progress = asyncio.Event()

    async def sample(self, request: Request) -> Completion:
        reply: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self._replies[self.session.add_request(request)] = reply, request.episode
        self._note_progress(request.episode)
        return await reply

    def end_episode(self, episode: int, task: asyncio.Task[None]) -> None:
        self._unfinished -= 1
        self.session.end_episode(episode)
        self._note_progress(episode)

    async def run(self, episodes: int) -> None:
        self._unfinished += episodes
        self._expected |= set(range(episodes))
        patience = IDLE_SECONDS
        with self.user_code.interrupting_blocked_calls():
            while True:
                with self.clock.phase("tools"):
                    await self._let_episodes_run(patience)
                if self.session.has_unfinished():
                    started = time.monotonic()
                    self._step()
                    patience = max(LEAST_PATIENCE, PATIENCE_SHARE * (time.monotonic() - started))
                elif self.session.on_any_rank(self._unfinished > 0):
                    with self.clock.phase("tools"):
                        await self._wait_for_progress(IDLE_SECONDS)
                else:
                    return

    def _step(self) -> None:
        for output in self.session.step():
            reply, episode = self._replies.pop(output.request_id)
            if not reply.cancelled():
                reply.set_result(self.checked(output.completions[0]))
                self._expected.add(episode)

    async def _let_episodes_run(self, patience: float) -> None:
        await self._wait_for_progress(0)
        while self._expected and await self._wait_for_progress(patience):
            pass
        self._expected.clear()

    async def _wait_for_progress(self, seconds: float) -> bool:
        """Whether an episode has asked for a reply, or has ended, within that time."""
        self._progress.clear()
        self.user_code.expect_progress()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._progress.wait()
        self.user_code.expect_nothing()
        return self._progress.is_set()

    def _note_progress(self, episode: int | None) -> None:
        self._expected.discard(episode)
        self._progress.set()
