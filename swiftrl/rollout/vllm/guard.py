"""The middleware that asks for the API key. vLLM's own asks only on the OpenAI routes."""

import os
import secrets
from typing import Any

from starlette.responses import JSONResponse

from swiftrl.options.environment import API_KEY


class RequireKey:
    def __init__(self, app: Any) -> None:
        self.app, self.expected = app, f"Bearer {os.environ[API_KEY]}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health" or self._has_key(scope):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            await JSONResponse({"error": "the API key is missing or wrong"}, 401)(scope, receive, send)

    def _has_key(self, scope: dict[str, Any]) -> bool:
        return secrets.compare_digest(dict(scope["headers"]).get(b"authorization", b""), self.expected)
