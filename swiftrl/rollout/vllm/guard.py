"""The middleware that checks the API key. vLLM's own check covers only the OpenAI routes."""

import os
import secrets

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from swiftrl.options.environment import API_KEY


class RequireKey:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self.expected = f"Bearer {os.environ[API_KEY]}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health" or self._has_key(scope):
            await self.app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            await JSONResponse({"error": "the API key is missing or wrong"}, 401)(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        return secrets.compare_digest(dict(scope["headers"]).get(b"authorization", b""), self.expected)
