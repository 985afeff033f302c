"""The HTTP client for one `swiftrl rollout` server. Every error names the server's address."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import requests
from transformers import PretrainedConfig

from swiftrl.console import notice, printable
from swiftrl.errors import UserError
from swiftrl.model.rope import SCALED, rope_parameters
from swiftrl.options.environment import API_KEY

PREFIX, PROTOCOL_HEADER, PROTOCOL = "/swiftrl/", "x-swiftrl-protocol", "1"
PATIENCE = 5.0  # seconds between health checks while a call is pending
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")


def identity(config: PretrainedConfig) -> dict[str, Any]:
    """The config values in which the trainer's model and the server's must agree."""
    rope = rope_parameters(config)
    scaling = (
        f"{rope['rope_type']} x {rope['factor']:g}" if rope.get("rope_type") in SCALED and rope.get("factor") else None
    )
    sizes = {name: getattr(config.get_text_config(), name, None) for name in SIZES}
    return {"model_type": config.model_type, "rope_scaling": scaling} | sizes


def in_background(work: Callable[..., Any], *args: object) -> Future[Any]:
    """Run `work` on a daemon thread. An executor's thread would keep a failed run from exiting."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Client:
    def __init__(self, url: str, timeout: float) -> None:
        self.url, self.timeout = url, timeout

    def problem(self, what: str) -> UserError:
        return UserError(f"the vLLM server at {self.url}: {printable(what).rstrip('.')}.")

    def connect(self) -> dict[str, Any]:
        """Wait for the server to come up, and return its `info`."""
        deadline = time.monotonic() + self.timeout
        if not self._healthy():
            notice(f"waiting up to {self.timeout:g} s for the vLLM server at {self.url}.")
        while not self._healthy():
            if time.monotonic() > deadline:
                raise self.problem(
                    f"it did not answer in {self.timeout:g} s. Start it with `swiftrl rollout --model ...`, "
                    "or check --vllm_server_host and --vllm_server_port"
                )
            time.sleep(0.5)
        return dict(self.call("info"))

    def call(self, route: str, asked: dict[str, Any] | None = None, body: object = None) -> Any:
        """Call a route and wait for its answer, for as long as the server passes health checks."""
        answer, heard = in_background(self._post, route, asked, body), time.monotonic()
        while not wait([answer], min(PATIENCE, self.timeout)).done:
            if self._healthy():
                heard = time.monotonic()
            elif time.monotonic() - heard > self.timeout:
                raise self.problem(f"it has not answered for {self.timeout:g} s. Restart it, and resume this run")
        return answer.result()

    def _post(self, route: str, asked: dict[str, Any] | None, body: object) -> Any:
        content = {"data": body} if isinstance(body, bytes) else {"json": body or {}}
        try:
            response = self._request("POST", PREFIX + route, params=asked, timeout=(self.timeout, None), **content)
        except requests.RequestException:
            raise self.problem("the connection was lost. See its log, restart it, and resume this run") from None
        if response.status_code == 401:
            raise self.problem(f"it wants another key. Set {API_KEY} to the one that it was started with")
        try:
            answer = response.json()
        except ValueError:
            answer = None
        if response.status_code == 200 and (answer is not None or route != "info"):
            return answer
        if response.status_code in (409, 500) and isinstance(answer, dict) and "error" in answer:
            raise self.problem(str(answer["error"])[:500])
        raise self.problem(f"it answered {response.status_code}. Check that it was started with `swiftrl rollout`")

    def _healthy(self) -> bool:
        try:
            return bool(self._request("GET", "/health", timeout=min(PATIENCE, self.timeout)).status_code == 200)
        except requests.RequestException:
            return False

    def _request(self, method: str, path: str, **arguments: Any) -> requests.Response:
        headers = {PROTOCOL_HEADER: PROTOCOL}
        if (key := os.environ.get(API_KEY)) and method == "POST":
            headers["authorization"] = f"Bearer {key}"
        with requests.Session() as session:
            session.trust_env = False  # a proxy for the internet does not reach a cluster's nodes
            return session.request(method, self.url + path, headers=headers, allow_redirects=False, **arguments)
