"""The middleware that adds a trainer's routes to vLLM's server. vLLM's development routes stay off."""

import asyncio
import json
import os
import uuid
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from swiftrl.errors import UserError, first_line, require
from swiftrl.options.environment import SERVER_EPISODES
from swiftrl.rollout.engine import Sampling
from swiftrl.rollout.vllm import jobs
from swiftrl.rollout.vllm.client import PREFIX, PROTOCOL, PROTOCOL_HEADER, identity

TO_WORKERS = {"join": ("address", "port", "size"), "receive": ("listed",), "read": ("path",)}


class Routes:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self.trainer: str | None = None  # the id of the trainer that last sent all of its weights
        self.version: str | None = None  # of the weights; None during an update
        self.adapter = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST" or not scope["path"].startswith(PREFIX):
            return await self.app(scope, receive, send)
        try:
            response = JSONResponse(await self._answer(Request(scope, receive)))
        except UserError as error:
            response = JSONResponse({"error": str(error)}, 409)
        except Exception as error:  # the trainer reports it, and the server goes on
            response = JSONResponse({"error": first_line(error)}, 500)
        await response(scope, receive, send)

    async def _answer(self, request: Request) -> object:
        # A web page cannot set this header, so it cannot reach a server that has no key either.
        require(request.headers.get(PROTOCOL_HEADER) == PROTOCOL, "it is of another release. Install the same swiftrl")
        route, engine = request.url.path.removeprefix(PREFIX), request.app.state.engine_client
        asked, content = request.query_params, await request.body()
        if route == "info":
            return _info(engine.vllm_config)
        if route == "begin" and json.loads(content)["whole"]:
            self.trainer = asked["trainer"]
        require(
            asked["trainer"] == self.trainer,
            "it was restarted, or another run has taken it over. Give each run its own server, and resume this one",
        )
        if route == "generate":
            require(asked["version"] == self.version, f"it holds the weights of step {self.version}, not of this one")
            return await self._generate(engine, *jobs.from_bytes(content))
        return await self._update(engine, route, json.loads(content), asked["version"])

    async def _update(self, engine: Any, route: str, body: dict[str, Any], version: str) -> object:
        self.version = None
        if route == "begin":
            # Abort the requests that a dead run may have left, so that the caches can be cleared.
            await engine.pause_generation(mode="abort", clear_cache=False)
            await engine.resume_generation()
            return await engine.collective_rpc("swiftrl_begin")
        if route in TO_WORKERS:
            require(
                route != "read" or os.path.isfile(body["path"]),
                "it cannot see the run folder, which the weights go through. Put --output_dir on a shared disk",
            )
            return await engine.collective_rpc(f"swiftrl_{route}", args=tuple(body[key] for key in TO_WORKERS[route]))
        require(route == "finish", f"it has no route {route}")
        missing = await engine.collective_rpc("swiftrl_finish", args=(body["whole"],))
        await engine.collective_rpc("swiftrl_set_temperature", args=(body["temperature"],))
        require(await engine.reset_prefix_cache(), "another client is using it. Give each run its own server")
        await engine.reset_mm_cache()
        await engine.reset_encoder_cache()
        self.version, self.adapter = version, body["adapter"]
        return missing[0]

    async def _generate(self, engine: Any, work: list[jobs.VllmJob], sampling: Sampling) -> list[list[dict[str, Any]]]:
        async def run(job: jobs.VllmJob) -> list[dict[str, Any]]:
            prompt = jobs.engine_input(job, engine.renderer)
            adapter = jobs.adapter_request() if self.adapter else None
            stream = engine.generate(prompt, jobs.parameters(job, sampling), uuid.uuid4().hex, lora_request=adapter)
            outputs = [output async for output in stream]
            return [vars(completion) for completion in jobs.completions(outputs[-1])]

        version = self.version
        results = await asyncio.gather(*map(run, work))
        require(self.version == version, "another run has taken it over. Give each run its own server")
        return results


def _info(config: Any) -> dict[str, Any]:
    model, parallel = config.model_config, config.parallel_config
    return {
        "model": identity(model.hf_config),
        "tied": bool(getattr(model.hf_text_config, "tie_word_embeddings", model.hf_config.tie_word_embeddings)),
        "dtype": str(model.dtype).removeprefix("torch."),
        "max_model_len": model.max_model_len,
        "max_lora_rank": config.lora_config.max_lora_rank if config.lora_config else 0,
        "episodes": json.loads(os.environ.get(SERVER_EPISODES, "{}")),
        "device": config.device_config.device_type,
        "workers": parallel.world_size * parallel.data_parallel_size,
    }
