"""The reward worker process. It imports only what the rewards import, and keeps their state between calls."""

import faulthandler
import os
import pickle
import random
import signal
import sys
from multiprocessing.connection import Connection
from types import SimpleNamespace

from swiftrl.console import outlast_output, quieten_libraries
from swiftrl.errors import UserError
from swiftrl.rewards.build import build_rewards
from swiftrl.rewards.extras import Extras
from swiftrl.rewards.plugins import load_plugins
from swiftrl.rewards.scorer import Scorer


def serve(channel: int, lifeline: int, stacks: int) -> None:
    """Answer the trainer's requests. The arguments are file descriptors; `stacks` gets a hang's or crash's stack."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the trainer still needs its last step's scores
        signal.signal(number, lambda *_: None)
    _end_with_trainer(lifeline, channel)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))  # children can be ended
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    quieten_libraries()
    outlast_output()
    trainer = Connection(channel)
    sys.path[:], options, tokenizer, columns = trainer.recv()
    try:
        # The environments' classes are needed to unpickle them.
        load_plugins(options.external_plugins + [name.rpartition(":")[0] for name in options.environment])
        scorer = Scorer(build_rewards(options, pickle.loads(tokenizer)), columns, options.reward_concurrency)
    except UserError as error:
        return trainer.send(error)
    trainer.send(([reward.label for reward in scorer.rewards], scorer.calls))
    history: list[dict[str, float]] = []
    while request := trainer.recv():
        indices, samples, state, seed = request
        history += state["log_history"]  # only the new rows are sent
        _seed(seed)
        try:
            extras = Extras()
            scores = scorer.score(samples, SimpleNamespace(**state | {"log_history": history}), indices, extras)
            trainer.send((scores, extras))
        except UserError as error:
            trainer.send(error)


def _end_with_trainer(lifeline: int, channel: int) -> None:
    """Fork a watchdog that kills this process group after the trainer. Native code could block a mere thread."""
    if not os.fork():
        os.close(channel)
        os.read(lifeline, 1)  # nothing is ever written, so it returns once the trainer is gone
        os.killpg(0, signal.SIGKILL)
    os.close(lifeline)


def _seed(seed: int) -> None:
    """Seed the generators, so that a reward draws the same random numbers after a resume, and in any worker."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
