"""The part of the OpenAI API that EvalScope needs, on a loopback port, answered in batches by one of our engines."""

import json
import secrets
import threading
import time
from collections import Counter
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Empty, SimpleQueue
from typing import Any

from swiftrl.console import notice
from swiftrl.data.encode import Encoder
from swiftrl.data.formats import to_row
from swiftrl.data.loaded import LoadedRow, LoadRows
from swiftrl.data.rows import BadRow, with_system
from swiftrl.distributed.mesh import Mesh
from swiftrl.errors import UserError
from swiftrl.inference.generate import Generator
from swiftrl.rollout.completions import context_size, sampling_of, text_of
from swiftrl.rollout.engine import Completion, Request, Sampling
from swiftrl.seeds import seeded

Body = dict[str, Any]
Reply = tuple[int, Body]  # with its HTTP status
DECODING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
FIELDS = {"model", "messages", "max_tokens", "max_completion_tokens", "stop", "seed", "chat_template_kwargs", *DECODING}
QUIET = 0.3  # seconds without a further request, after which a batch starts


class Endpoint(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.key = f"http://127.0.0.1:{self.server_port}/v1", secrets.token_hex(16)
        self.waiting: SimpleQueue[tuple[Body, Future[Reply]]] = SimpleQueue()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def take(self, most: int) -> list[tuple[Body, Future[Reply]]]:
        batch: list[tuple[Body, Future[Reply]]] = []
        with suppress(Empty):
            while len(batch) < most:
                batch.append(self.waiting.get(timeout=QUIET))
        return batch

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Endpoint

    def do_POST(self) -> None:
        if not secrets.compare_digest(
            self.headers.get("authorization", "").encode(), f"Bearer {self.server.key}".encode()
        ):
            return self.send_error(401)
        reply: Future[Reply] = Future()
        self.server.waiting.put((json.loads(self.rfile.read(int(self.headers["content-length"]))), reply))
        status, body = reply.result()
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *args: object) -> None:
        pass


@dataclass(frozen=True)
class Responder:
    generator: Generator
    encoder: Encoder
    load: LoadRows
    mesh: Mesh
    asked: Counter[int] = field(default_factory=Counter)  # so that a question that is repeated gets another seed
    refusals: set[str] = field(default_factory=set)

    def replies(self, bodies: list[Body]) -> list[Reply]:
        """Every rank must call it with the same requests, and answers a share of them."""
        replies: dict[int, Reply] = {}
        groups: dict[Sampling, list[tuple[int, LoadedRow, Request]]] = {}
        for index, body in enumerate(bodies):
            group, seed = groups.setdefault(self._sampling(body), []), self._seed(body)
            try:
                if index % self.mesh.size == self.mesh.rank:
                    group.append((index, *self._request(body, seed)))
            except (BadRow, UserError) as problem:
                replies[index] = 400, {"error": {"message": str(problem)}}
        for sampling, group in groups.items():
            completions = self.generator.engine.generate([request for *_, request in group], sampling)
            for (index, prompt, _), completion in zip(group, completions, strict=True):
                replies[index] = 200, self._reply(prompt, completion, sampling)
        ordered = [reply for _, reply in sorted(self.mesh.concatenate(list(replies.items()))[0], key=lambda x: x[0])]
        for refusal in {body["error"]["message"] for status, body in ordered if status != 200} - self.refusals:
            self.refusals.add(refusal)
            notice(f"a benchmark's question cannot be answered: {refusal}.")
        return ordered

    def _sampling(self, body: Body) -> Sampling:
        stop = body.get("stop") or []
        base = sampling_of(self.generator.options, self.generator.source)
        words = (*base.stop_words, *([stop] if isinstance(stop, str) else stop))
        return replace(base, stop_words=words, **{name: body[name] for name in DECODING if body.get(name) is not None})

    def _seed(self, body: Body) -> int:
        """It does not depend on the order in which different questions arrive."""
        seed = seeded((self.generator.options.seed, body.get("seed"), body["messages"])).getrandbits(30)
        self.asked[seed] += 1
        return seed + self.asked[seed]

    def _request(self, body: Body, seed: int) -> tuple[LoadedRow, Request]:
        options, source = self.generator.options, self.generator.source
        if unknown := [
            name for name, value in body.items() if name not in FIELDS and value and (name, value) != ("n", 1)
        ]:
            raise BadRow(f"it sets `{unknown[0]}`. For that, start `swiftrl deploy`, and use `swiftrl eval --eval_url`")
        record: Body = {name: body[name] for name in ("messages", "chat_template_kwargs") if name in body}
        row = to_row("a request", 1, record, prompt_only=True)
        row = replace(row, messages=with_system(row.messages, options.system))
        (prompt,) = self.load(self.encoder.encode(row, "infer"))
        wanted = body.get("max_completion_tokens") or body.get("max_tokens") or options.max_completion_length
        limit = min(wanted, context_size(options, source) - len(prompt["prompt"]))
        return prompt, Request(prompt["prompt"], 1, limit, seed, prompt.get("media"))

    def _reply(self, prompt: LoadedRow, completion: Completion, sampling: Sampling) -> Body:
        text = text_of(self.generator.source, completion.token_ids)
        for word in filter(None, sampling.stop_words):
            text = text.partition(word)[0]
        read, written = len(prompt["prompt"]), len(completion.token_ids)
        message = {"role": "assistant", "content": prompt["prefix"] + text}
        choice = {"index": 0, "message": message, "finish_reason": "length" if completion.truncated else "stop"}
        return {
            "id": secrets.token_hex(8), "object": "chat.completion", "created": int(time.time()), "model": "swiftrl",
            "choices": [choice],
            "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        }  # fmt: skip
