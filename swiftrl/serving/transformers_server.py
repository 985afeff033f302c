"""transformers' command line, with our checks in front of its server. That has no option for a middleware."""

from typing import Any

from jinja2 import TemplateError
from transformers.cli import transformers as command_line
from transformers.cli.serving import server

from swiftrl.errors import first_line
from swiftrl.serving.middleware import CheckRequests, refusal

plain_build = server.build_server


def build_server(*args: object, **keywords: object) -> Any:
    app = plain_build(*args, **keywords)
    app.add_middleware(CheckRequests)
    # A chat template may refuse messages, and an image may be unreadable.
    for kind in (TemplateError, OSError, ValueError):
        app.add_exception_handler(
            kind, lambda request, error: refusal(f"The request cannot be read: {first_line(error)}")
        )
    return app


if __name__ == "__main__":
    server.build_server = build_server
    command_line.main()
