"""The middleware that answers 400 where a server would ignore a field, or fail with a 500."""

import json
from collections.abc import Collection, Mapping

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from swiftrl.serving.checks import CHAT, COMPLETIONS, RESPONSES, TRANSFORMERS_FIELDS, BadRequest, Served, checked


def refusal(message: str, name: str | None = None) -> JSONResponse:
    """In the OpenAI API's form."""
    return JSONResponse(
        {"error": {"message": message, "type": "invalid_request_error", "param": name, "code": 400}}, 400
    )


class CheckRequests:
    def __init__(self, app: ASGIApp) -> None:
        self.app, self.served = app, Served.imported()
        self.fields = _vllm_fields() if self.served.backend == "vllm" else TRANSFORMERS_FIELDS

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST" or (route := scope["path"]) not in self.fields:
            return await self.app(scope, receive, send)
        try:
            body = checked(route, await Request(scope, receive).json(), self.served, self.fields[route])
        except (ValueError, RecursionError):
            return await refusal("The body is not valid JSON.")(scope, receive, send)
        except BadRequest as problem:
            return await refusal(str(problem).encode(errors="replace").decode(), ascii(problem.name)[1:-1])(
                scope, receive, send
            )
        content = json.dumps(body).encode()
        unread: list[Message] = [{"type": "http.request", "body": content}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        headers = [header for header in scope["headers"] if header[0] != b"content-length"]
        await self.app({**scope, "headers": [*headers, (b"content-length", str(len(content)).encode())]}, replay, send)


def _vllm_fields() -> Mapping[str, Collection[str]]:
    """vLLM declares the fields that it knows, and drops any other with a line in its log."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

    kinds = {CHAT: ChatCompletionRequest, COMPLETIONS: CompletionRequest, RESPONSES: ResponsesRequest}
    return {route: set(kind.model_fields) for route, kind in kinds.items()}
