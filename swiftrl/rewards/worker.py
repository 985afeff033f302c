"""Where rewards run: in a worker process that can be killed, or in the trainer's process."""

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
from typing import TYPE_CHECKING, Any

from swiftrl.errors import OURS, UserError
from swiftrl.options.options import Options
from swiftrl.rewards.extras import Extras
from swiftrl.rewards.scorer import RewardError, Scorer
from swiftrl.rewards.styles import Sample

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, TrainerState

PROGRAM = (
    "import sys; sys.path.append(sys.argv[1]); from swiftrl.rewards.serve import serve; serve(*map(int, sys.argv[2:]))"
)
RunnerResult = tuple[list[list[float]], Extras]  # a list of scores for each reward, and the extras


class InProcessWorker:
    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer

    def ready(self) -> tuple[list[str], list[list[int]]]:
        """Return the rewards' labels, and the indices of the rewards in each call."""
        return [reward.label for reward in self.scorer.rewards], self.scorer.calls

    def score(self, indices: list[int], samples: Sequence[Sample], state: "TrainerState", seed: int) -> RunnerResult:
        extras = Extras()
        return self.scorer.score(samples, state, indices, extras), extras

    def close(self, patience: float) -> None:
        """Do nothing, since there is no process to end."""


class Worker:
    """Runs rewards in a child process. If that hangs or dies, the next call starts another."""

    def __init__(
        self, options: Options, tokenizer: "PreTrainedTokenizerBase | None", columns: Mapping[str, set[str]]
    ) -> None:
        self.options = options
        self._setup = list(sys.path), options, pickle.dumps(tokenizer), columns
        self._closed = False
        self._start()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        lifeline, held = os.pipe()
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115
        self._rows_sent = 0  # the rows of the trainer's log history that the process already has
        passed = theirs.fileno(), lifeline, self._stacks.fileno()
        command = [sys.executable, "-P", "-u", "-c", PROGRAM, str(Path(OURS).parent), *map(str, passed)]
        # In its own session, the process gets no Ctrl-C, and can be killed together with all its children.
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=passed, start_new_session=True)
        self._channel = Connection(ours.detach())
        self._end = weakref.finalize(self, _kill, self._process, held, os.getpid())  # calling it ends the process
        theirs.close()
        os.close(lifeline)

    def ready(self) -> tuple[list[str], list[list[int]]]:
        """Wait for the rewards to be created. That may mean loading a model, so it has no time limit."""
        return tuple(self._answer(self._setup, "a reward that was being created", None))

    def score(self, indices: list[int], samples: Sequence[Sample], state: "TrainerState", seed: int) -> RunnerResult:
        if not self._end.alive and not self._closed:
            self._start()
            self.ready()
        news = state.log_history[self._rows_sent :]
        self._rows_sent = len(state.log_history)
        names = " or ".join(self.options.reward_funcs[index] for index in indices)
        request = indices, samples, vars(state) | {"log_history": news}, seed
        return tuple(self._answer(request, f"the reward {names}", self.options.reward_timeout))

    def close(self, patience: float) -> None:
        """End the process, after giving it `patience` seconds to exit by itself and flush its files."""
        self._closed = True
        if patience and self._end.alive:
            with suppress(OSError, subprocess.TimeoutExpired):
                self._channel.send(None)
                self._process.wait(patience)
        self._end()

    def _answer(self, request: object, subject: str, limit: float | None) -> Any:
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
        time.sleep(0.2)  # give it time to write its stack trace
        self._end()
        text = f"{subject} gave no answer in {limit:g} s. Fix it, or raise --reward_timeout."
        return RewardError(text, "hung", self._where())

    def _died(self, subject: str) -> RewardError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._end()
        code = self._process.returncode
        cause = f"exit code {code}" if code >= 0 else signal.strsignal(-code)
        return RewardError(f"{subject} ended its process ({cause}). Fix it.", "died", self._where())

    def _where(self) -> str:
        self._stacks.seek(0)
        lines = self._stacks.read().decode(errors="replace").splitlines()
        frames = [line for line in lines if line.startswith("  File") and OURS not in line and "<string>" not in line]
        return "\n".join(reversed(frames[:12]))


def _kill(process: subprocess.Popen[bytes], lifeline: int, owner: int) -> None:
    os.close(lifeline)
    if os.getpid() == owner:  # not in a forked data loader worker, which has a copy of this finalizer
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
