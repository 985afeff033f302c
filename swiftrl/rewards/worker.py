"""Where rewards run: in a process that can be ended, or in the trainer."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from swiftrl.errors import OURS, UserError
from swiftrl.options.options import Options
from swiftrl.rewards.extras import Extras
from swiftrl.rewards.scorer import RewardError, Scorer
from swiftrl.rewards.styles import Sample

PROGRAM = (
    "import sys; sys.path.append(sys.argv[1]); from swiftrl.rewards.serve import serve; serve(*map(int, sys.argv[2:]))"
)
Scores = tuple[list[list[float]], Extras]  # with a list for each reward


class InTrainer:
    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer

    def ready(self) -> tuple[list[str], list[list[int]]]:
        """The rewards' labels, and the places of those that are called at once."""
        return [reward.label for reward in self.scorer.rewards], self.scorer.calls

    def score(self, places: list[int], samples: Sequence[Sample], state: Any, seed: int) -> Scores:
        extras = Extras()
        return self.scorer.score(samples, state, places, extras), extras

    def close(self, patience: float) -> None:
        """There is nothing to end."""


class Worker:
    """If its process hangs or dies, the next call starts another."""

    _end: Any  # call it to end the process
    _rows_sent: int  # of the trainer's log

    def __init__(self, options: Options, tokenizer: Any, columns: Mapping[str, set[str]]) -> None:
        self.options, self._setup = options, (list(sys.path), options, pickle.dumps(tokenizer), columns)
        self._closed = False
        self._start()

    def ready(self) -> tuple[list[str], list[list[int]]]:
        """Creating a reward may mean loading a model, so that has no time limit."""
        return tuple(self._answer(self._setup, "a reward that was being created", None))

    def score(self, places: list[int], samples: Sequence[Sample], state: Any, seed: int) -> Scores:
        if not self._end.alive and not self._closed:
            self._start()
            self.ready()
        news, self._rows_sent = state.log_history[self._rows_sent :], len(state.log_history)
        names = " or ".join(self.options.reward_funcs[place] for place in places)
        request = places, samples, vars(state) | {"log_history": news}, seed
        return tuple(self._answer(request, f"the reward {names}", self.options.reward_timeout))

    def close(self, patience: float) -> None:
        """With `patience`, it has so many seconds to end by itself, and to flush its files."""
        self._closed = True
        if patience and self._end.alive:
            with suppress(OSError, subprocess.TimeoutExpired):
                self._channel.send(None)
                self._process.wait(patience)
        self._end()

    def _start(self) -> None:
        (ours, theirs), (lifeline, held) = socket.socketpair(), os.pipe()
        self._stacks, self._rows_sent = tempfile.TemporaryFile(), 0  # noqa: SIM115
        passed = theirs.fileno(), lifeline, self._stacks.fileno()
        command = [sys.executable, "-P", "-u", "-c", PROGRAM, str(Path(OURS).parent), *map(str, passed)]
        # In a session of its own, Ctrl-C does not reach it, and all that it starts can be ended with it.
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=passed, start_new_session=True)
        self._channel = Connection(ours.detach())
        self._end = weakref.finalize(self, _kill, self._process, held, os.getpid())
        theirs.close()
        os.close(lifeline)

    def _answer(self, request: Any, subject: str, limit: float | None) -> Any:
        started = time.monotonic()
        try:
            self._channel.send(request)
            while not self._channel.poll(0.2):
                if self._process.poll() is not None:
                    raise EOFError
                if limit and time.monotonic() - started > limit:
                    raise self._hung(subject, limit)
            answer = self._channel.recv()
        except (EOFError, OSError):
            raise self._died(subject) from None
        if isinstance(answer, UserError):
            raise answer
        return answer

    def _hung(self, subject: str, limit: float) -> RewardError:
        self._process.send_signal(signal.SIGUSR1)
        time.sleep(0.2)  # for it to write where it is
        self._end()
        text = f"{subject} gave no answer in {limit:g} s. Mend it, or raise --reward_timeout."
        return RewardError(text, "hung", self._where())

    def _died(self, subject: str) -> RewardError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._end()
        code = self._process.returncode
        cause = f"exit code {code}" if code >= 0 else signal.strsignal(-code)
        return RewardError(f"{subject} ended its process ({cause}). Mend it.", "died", self._where())

    def _where(self) -> str:
        self._stacks.seek(0)
        lines = self._stacks.read().decode(errors="replace").splitlines()
        frames = [line for line in lines if line.startswith("  File") and OURS not in line and "<string>" not in line]
        return "\n".join(reversed(frames[:12]))


def _kill(process: subprocess.Popen[bytes], lifeline: int, owner: int) -> None:
    os.close(lifeline)
    if os.getpid() == owner:  # and not a loader's worker, which has a copy of everything
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
