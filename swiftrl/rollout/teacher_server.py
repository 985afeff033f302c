"""A teacher behind vLLM's OpenAI API. It gets token ids, and so sees exactly what the student saw."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import requests
from transformers import PreTrainedTokenizerBase

from swiftrl.console import notice, printable
from swiftrl.distributed.mesh import Mesh
from swiftrl.errors import UserError
from swiftrl.options.environment import API_KEY
from swiftrl.options.options import Options
from swiftrl.packing.sequence import TokenSequence
from swiftrl.redact import redacted
from swiftrl.rollout.engine import Completion, Engine, Output, Request, Sampling, Session
from swiftrl.runs.context import StopTraining

AT_ONCE = 16  # requests from each rank
PROBE_TOKENS = 200
Item = TypeVar("Item")
Result = TypeVar("Result")


class NoAnswer(UserError):
    pass


@dataclass(frozen=True)
class TeacherServer:
    url: str
    timeout: float
    model: str = ""

    @classmethod
    def connect(cls, options: Options, tokenizer: PreTrainedTokenizerBase) -> "TeacherServer":
        """Wait for the server, and check that it has the student's vocabulary and gives enough log-probs."""
        server = cls(str(options.teacher_model_server).rstrip("/").removesuffix("/v1"), options.vllm_server_timeout)
        names = server._model_names()
        if (options.teacher_model or names[1:]) and options.teacher_model not in names:
            raise server._problem(f"it serves {', '.join(names)}. Name one as --teacher_model")
        server = replace(server, model=options.teacher_model or names[0])
        server._check_vocabulary(tokenizer)
        probe = TokenSequence.from_completion(*[tokenizer.encode("a b", add_special_tokens=False)] * 2)
        server.log_probs(probe, options.gkd_logits_topk or 0)
        return server

    def log_probs(self, sequence: TokenSequence, top_k: int) -> list[dict[int, float]]:
        """For each output position, the log-probs of the token that follows it and of the `top_k` likeliest."""
        if not sequence.output_positions:
            return []
        ids = sequence.ids[: sequence.output_positions[-1] + 2]
        choice = self._complete(ids, max_tokens=1, prompt_logprobs=top_k)
        if len(found := choice.get("prompt_logprobs") or ()) != len(ids):
            raise self._problem("it gives no `prompt_logprobs`. Start it with `swiftrl deploy --infer_backend vllm`")
        entries = (found[position + 1] for position in sequence.output_positions)
        return [{int(token): each["logprob"] for token, each in entry.items()} for entry in entries]

    def sample(self, request: Request, sampling: Sampling) -> Completion:
        choice = self._complete(
            list(request.prompt_ids), max_tokens=request.max_tokens, seed=request.seed, return_token_ids=True,
            temperature=sampling.temperature, top_k=max(0, sampling.top_k), top_p=sampling.top_p, min_p=sampling.min_p,
            repetition_penalty=sampling.repetition_penalty, stop_token_ids=sampling.stop_ids, stop=sampling.stop_words,
        )  # fmt: skip
        return Completion(choice["token_ids"], [], truncated=choice["finish_reason"] == "length")

    def _model_names(self) -> list[str]:
        deadline, has_said = time.monotonic() + self.timeout, False
        while True:
            try:
                first, *others = (str(each["id"]) for each in self._call("/v1/models")["data"])
                return [first, *others]
            except NoAnswer:
                if time.monotonic() > deadline:
                    raise
            except (LookupError, TypeError, ValueError):
                raise self._problem("it lists no model. Start it with `swiftrl deploy --infer_backend vllm`") from None
            if not has_said:
                notice(f"the teacher server at {redacted(self.url)} does not answer. Waiting up to {self.timeout:g} s.")
            has_said = True
            time.sleep(0.5)

    def _check_vocabulary(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """A teacher of the same family may have more tokens at the end, so only the student's are compared."""
        size = tokenizer.vocab_size
        text = tokenizer.decode(list(range(0, size, max(1, size // PROBE_TOKENS)))) + (tokenizer.eos_token or "")
        theirs = self._call("/tokenize", {"model": self.model, "prompt": text, "add_special_tokens": False})
        if theirs.get("tokens") != tokenizer.encode(text, add_special_tokens=False):
            raise self._problem(f"{self.model} has another vocabulary than --model. Serve a model of the same family")

    def _complete(self, ids: list[int], **settings: object) -> dict[str, Any]:
        return dict(self._call("/v1/completions", {"model": self.model, "prompt": ids, **settings})["choices"][0])

    def _call(self, route: str, body: dict[str, object] | None = None) -> dict[str, Any]:
        headers = {"authorization": f"Bearer {key}"} if (key := os.environ.get(API_KEY)) else {}
        try:
            with requests.Session() as session:
                session.trust_env = False  # a proxy for the internet does not reach a cluster's nodes
                response = session.request(
                    "POST" if body else "GET", self.url + route, json=body, headers=headers, timeout=self.timeout,
                    allow_redirects=False,
                )  # fmt: skip
        except requests.Timeout:
            cause = f"it did not answer in {self.timeout:g} s. See its log, or raise --vllm_server_timeout"
            raise NoAnswer(str(self._problem(cause))) from None
        except requests.RequestException:
            cause = "it cannot be reached. Start it with `swiftrl deploy --infer_backend vllm`, or check the address"
            raise NoAnswer(str(self._problem(cause))) from None
        if response.status_code == 401:
            raise self._problem(f"it wants another key. Set {API_KEY} to the one that it was started with")
        try:
            answer = response.json()
        except ValueError:
            answer = None
        if response.status_code == 200 and isinstance(answer, dict):
            return answer
        error = answer.get("error") if isinstance(answer, dict) else None
        if not isinstance(error, dict):
            raise self._problem(f"{route} answered {response.status_code}. Give the address of a vLLM server")
        message = str(error.get("message"))[:300].rstrip(".")
        fix = ". Raise the server's --max_logprobs, or lower --gkd_logits_topk" if "logprobs" in message else ""
        raise self._problem(message + fix)

    def _problem(self, what: str) -> UserError:
        return UserError(f"the teacher server at {redacted(self.url)}: {printable(what)}.")


def for_each(ask: Callable[[Item], Result], items: Sequence[Item], mesh: Mesh) -> list[Result]:
    """Ask the server about several items at once. If it fails on any rank, all of them save and stop."""
    results, problem = [], None
    pool = ThreadPoolExecutor(AT_ONCE)
    try:
        results = list(pool.map(ask, items))
    except UserError as error:
        problem = str(error)
    finally:
        pool.shutdown(cancel_futures=True)
    if problem := next(filter(None, mesh.gather(problem)), None):
        raise StopTraining(problem)
    return results


@dataclass(frozen=True)
class TeacherEngine(Engine):
    """For --seq_kd. Each request has one completion, which comes without log-probs."""

    server: TeacherServer
    mesh: Mesh

    @contextmanager
    def session(self, sampling: Sampling) -> Iterator[Session]:
        yield _TeacherSession(self, sampling)


class _TeacherSession(Session):
    def __init__(self, engine: TeacherEngine, sampling: Sampling) -> None:
        super().__init__()
        self.engine, self.sampling = engine, sampling

    def step(self) -> list[Output]:
        waiting, server = self.take_waiting(), self.engine.server
        completions = for_each(lambda each: server.sample(each, self.sampling), [*waiting.values()], self.engine.mesh)
        return [Output(key, [completion], True) for key, completion in zip(waiting, completions, strict=True)]

    def has_unfinished(self) -> bool:
        return any(self.engine.mesh.gather(bool(self.waiting)))
