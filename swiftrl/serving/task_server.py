"""The server of a classifier, an embedding or a reranker. transformers' own has no such routes.

The routes are those of OpenAI and vLLM. Unlike vLLM's, they render each text as training did.
"""

import base64
import hmac
import json
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from torch import Tensor
from torch.nn.functional import normalize

from swiftrl.data.encode import Encoder
from swiftrl.data.rows import MEDIA, BadRow
from swiftrl.data.task_rows import typed_row
from swiftrl.errors import UserError
from swiftrl.inference.predictor import Predictor, answer
from swiftrl.serving.checks import LABELS, BadRequest, Body
from swiftrl.serving.middleware import refusal

MAX_BODY = 32 * 2**20  # bytes
MAX_TEXTS = 2048  # in one request, as in OpenAI's API


class TaskServer:
    def __init__(self, predictor: Predictor, encoder: Encoder, key: str) -> None:
        self.predictor, self.encoder, self.key, self.options = predictor, encoder, key, predictor.options
        self.name = str(self.options.served_model_name)
        self._lock = threading.Lock()  # one request has the model at a time

    def app(self) -> Starlette:
        chat = ("/v1/chat/completions", self._chat, "messages")
        routes = {
            "seq_cls": [("/classify", self._classify, "input messages"), chat],
            "embedding": [("/v1/embeddings", self._embed, "input messages input_type encoding_format dimensions")],
        }.get(self.options.task_type, [("/v1/rerank", self._rerank, "query documents top_n"), chat])
        posts = [Route(path, self._handler(run, fields.split()), methods=["POST"]) for path, run, fields in routes]
        return Starlette(routes=[*posts, Route("/v1/models", self._models), Route("/health", _health)])

    def _handler(self, run: Callable[[Body], Body], fields: list[str]) -> Callable[[Request], Awaitable[JSONResponse]]:
        async def handle(request: Request) -> JSONResponse:
            if refused := self._unauthorised(request):
                return refused
            content = bytearray()
            async for part in request.stream():
                if len(content := content + part) > MAX_BODY:
                    return refusal(f"The body is larger than {MAX_BODY // 2**20} MiB.")
            try:
                body = self._checked(content, fields)
                return JSONResponse({"model": self.name} | await run_in_threadpool(run, body))
            except BadRequest as problem:
                return refusal(str(problem).encode(errors="replace").decode(), ascii(problem.name)[1:-1])
            except (BadRow, UserError) as problem:
                return refusal(f"A text is refused: {str(problem).rstrip('.')}.".encode(errors="replace").decode())

        return handle

    def _unauthorised(self, request: Request) -> JSONResponse | None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if self.key and not hmac.compare_digest(given, f"Bearer {self.key}".encode()):
            return JSONResponse({"error": {"message": "The API key is wrong or missing.", "code": 401}}, 401)
        return None

    def _checked(self, content: bytearray, fields: list[str]) -> Body:
        try:
            body = json.loads(content)
            json.dumps(body, ensure_ascii=False).encode()  # a lone surrogate is no text
        except (ValueError, RecursionError):
            raise BadRequest("body", "is not valid JSON") from None
        if not isinstance(body, dict):
            raise BadRequest("body", "is not a JSON object")
        body = {name: value for name, value in body.items() if value is not None and (name, value) != ("stream", False)}
        if body.pop("model", self.name) != self.name:
            raise BadRequest("model", f"is not {self.name}")
        for name in body.keys() - {*fields, *LABELS}:
            raise BadRequest(name, f"is not a field here. These are: {', '.join(fields)}")
        return body

    async def _models(self, request: Request) -> JSONResponse:
        listed = {"object": "list", "data": [{"id": self.name, "object": "model", "owned_by": "swiftrl"}]}
        return self._unauthorised(request) or JSONResponse(listed)

    def _run(self, records: list[Body], are_documents: bool = False) -> tuple[list[Tensor], Body]:
        task = self.options.task_type
        rows = [typed_row(record, task, None if are_documents else self.options.system) for record in records]
        # A path or a URL would let a client read the server's files and network.
        if not all(_is_inline(row.fields[name]) for row in rows for name in MEDIA if name in row.fields):
            raise BadRequest("messages", "may hold media only as data: URLs")
        with self._lock:
            examples = [self.encoder.encode(row, task)[0] for row in rows]
            outputs = [values for _, values in self.predictor(examples)]
        tokens = sum(example["tokens"] for example in examples)
        return outputs, {"usage": {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}}

    def _inputs(self, body: Body) -> list[Body]:
        if "messages" in body and "input" not in body:
            return [{"messages": body["messages"]}]
        return [{"messages": [{"role": "user", "content": text}]} for text in _texts(body, "input")]

    def _classify(self, body: Body) -> Body:
        outputs, usage = self._run(self._inputs(body))
        answers = [answer(each, self.options) for each in outputs]
        data = [
            {"index": index, "label": each["response"], "probs": each.get("probabilities")}
            for index, each in enumerate(answers)
        ]
        return {"object": "list", "data": data} | usage

    def _embed(self, body: Body) -> Body:
        form = body.get("encoding_format", "float")
        if form not in ("float", "base64"):
            raise BadRequest("encoding_format", "is neither float nor base64")
        size = _count(body, "dimensions", self.predictor.model.config.get_text_config().hidden_size)
        kind = body.get("input_type", None if self.options.system else "document")
        if kind not in ("query", "document"):
            raise BadRequest("input_type", "must be query or document, since only a query gets the model's instruction")
        outputs, usage = self._run(self._inputs(body), are_documents=kind == "document")
        vectors = [normalize(each[0, :size], dim=0) for each in outputs]
        written = [v.tolist() if form == "float" else base64.b64encode(v.numpy().tobytes()).decode() for v in vectors]
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(written)]
        return {"object": "list", "data": data} | usage

    def _rerank(self, body: Body) -> Body:
        if not isinstance(query := body.get("query"), str):
            raise BadRequest("query", "is not a text")
        documents, most = _texts(body, "documents"), _count(body, "top_n", MAX_TEXTS)
        (outputs,), usage = self._run([{"messages": [{"role": "user", "content": query}], "positive": documents}])
        ranked = sorted(enumerate(answer(outputs, self.options)["response"]), key=lambda pair: -pair[1])[:most]
        results = [{"index": i, "relevance_score": score, "document": {"text": documents[i]}} for i, score in ranked]
        return {"results": results} | usage

    def _chat(self, body: Body) -> Body:
        """As ms-swift's server answers: the class or the score is the message's content."""
        (outputs,), usage = self._run([{"messages": body.get("messages")}])
        message = {"role": "assistant", "content": answer(outputs, self.options)["response"]}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return {"object": "chat.completion", "choices": [choice]} | usage


async def _health(request: Request) -> JSONResponse:
    return JSONResponse({"status": "ok"})


def _texts(body: Body, name: str) -> list[str]:
    texts = [value] if isinstance(value := body.get(name), str) else value
    if not isinstance(texts, list) or not 0 < len(texts) <= MAX_TEXTS or not all(isinstance(t, str) for t in texts):
        raise BadRequest(name, f"is not a text, or a list of 1 to {MAX_TEXTS} texts")
    return texts


def _count(body: Body, name: str, most: int) -> int:
    if type(value := body.get(name, most)) is not int or not 0 < value <= most:
        raise BadRequest(name, f"is not a whole number from 1 to {most}")
    return value


def _is_inline(value: Any) -> bool:
    return all(map(_is_inline, value)) if isinstance(value, list) else str(value).startswith("data:")
