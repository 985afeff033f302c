"""ms-swift's environments: `reset` gives the prompt, and each `step` an observation and a reward."""

import copy
import json
import re
from contextlib import suppress
from typing import Any

from swiftrl.agents.swift_records import ChatCompletionResponseChoice as Choice
from swiftrl.agents.swift_records import RolloutInferRequest
from swiftrl.agents.swift_schedulers import MultiTurnScheduler, current_conversation, multi_turns
from swiftrl.data.cells import structured
from swiftrl.data.rows import Message
from swiftrl.errors import require

envs: dict[str, type] = {}
context_managers: dict[str, type] = {}


class Env:
    def __init__(self, env_config: dict[str, Any]) -> None:
        self.env_config = env_config

    async def reset(self, config: RolloutInferRequest) -> tuple[str, dict[str, Any], str]:
        """Return the first observation, an info and the system message."""
        raise NotImplementedError(f"{type(self).__name__} needs a method `reset`")

    async def step(self, action: list[Message]) -> tuple[str, float, bool, dict[str, Any]]:
        """Given all messages so far, return the observation, the reward, whether it is done, and an info."""
        raise NotImplementedError(f"{type(self).__name__} needs a method `step`")

    async def close(self) -> None:
        """Called once, however the episode ends."""


class ContextManager:
    def __init__(self, ctx_config: dict[str, Any]) -> None:
        self.ctx_config = ctx_config

    def manage_context(self, history: list[Message], trajectory_id: str) -> list[Message]:
        """Return the messages for the next turn."""
        return history


class GYMScheduler(MultiTurnScheduler):
    """Plugins that derive from it use its four dicts, which are keyed by each request's uuid."""

    def __init__(self, infer_engine: Any = None, max_turns: int | None = None, **kwargs: Any) -> None:
        super().__init__(infer_engine, max_turns, **kwargs)
        self.gym_env_name, self.context_manager_name = kwargs.get("gym_env"), kwargs.get("context_manager")
        self._envs: dict[str, Any] = {}
        self._total_rewards: dict[str, float] = {}
        self._step_rewards: dict[str, list[float]] = {}
        self._pending_obs: dict[str, Any] = {}
        self._context_managers: dict[str, ContextManager] = {}

    async def on_trajectory_start(self, requests: list[RolloutInferRequest]) -> None:
        for request in requests:
            key = str(request.uuid)
            # It is stored before its reset, so that it is closed even if that fails.
            self._envs[key] = self._create_env(self._env_config(request))
            self._total_rewards[key], self._step_rewards[key] = 0.0, []
            observation, system = await self._reset_env(self._envs[key], request)
            request.messages = [{"role": "system", "content": system}] if system else []
            request.messages.append({"role": "user", "content": observation})
            config = _config(request, "ctx_config")
            if name := config.get("name", self.context_manager_name):
                self._context_managers[key] = _registered(context_managers, name, "context manager")(config)
            self._manage_context(request)

    async def on_turn_end(
        self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int
    ) -> dict[str, Any]:
        key = str(infer_request.uuid)
        observation, reward, done, info = await self._step_env(self._envs[key], infer_request, response_choice)
        self._pending_obs[key] = observation
        self._step_rewards[key].append(float(reward))
        self._total_rewards[key] += float(reward)
        infos = {
            "total_reward": self._total_rewards[key],
            "step_rewards": list(self._step_rewards[key]),
            "gym_done": done,
            "trajectory_id": key,
            "trajectory_info": [*current_conversation.get().infos.get("trajectory_info", ()), info],
        }
        return {"done": done, "rollout_infos": infos}

    def step(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> dict[str, Any]:
        if (observation := self._pending_obs.pop(str(infer_request.uuid), None)) is not None:
            infer_request.messages.append({"role": "user", "content": observation})
        self._manage_context(infer_request)
        return {"infer_request": infer_request}

    async def _close_and_remove(self, uuid: str) -> None:
        for state in (self._total_rewards, self._step_rewards, self._pending_obs, self._context_managers):
            state.pop(uuid, None)
        if (env := self._envs.pop(uuid, None)) is not None:
            await current_conversation.get().user_code.call(env.close)

    def _env_config(self, request: RolloutInferRequest) -> dict[str, Any]:
        return _config(request, "env_config")

    def _create_env(self, env_config: dict[str, Any]) -> Any:
        return _registered(envs, env_config.get("name", self.gym_env_name), "environment")(env_config)

    async def _reset_env(self, env: Any, request: RolloutInferRequest) -> tuple[str, str]:
        observation, _, system = await env.reset(request)
        return observation, system

    async def _step_env(self, env: Any, request: RolloutInferRequest, choice: Choice) -> Any:
        return await env.step(copy.deepcopy(request.messages))

    def _manage_context(self, request: RolloutInferRequest) -> None:
        if manager := self._context_managers.get(str(request.uuid)):
            request.messages = manager.manage_context(request.messages, str(request.uuid))


class OpenEnvWrapper:
    """A connection to an OpenEnv server. Its methods block."""

    def __init__(self, env_config: dict[str, Any]) -> None:
        from openenv.core.generic_client import GenericEnvClient

        self.env_config = env_config
        self.base_url = env_config.get("base_url", "http://localhost:8000")
        self.reset_kwargs = {"seed": current_conversation.get().group_seed} | env_config.get("reset_kwargs", {})
        self._client = GenericEnvClient(base_url=self.base_url).sync()

    def reset(self) -> tuple[Any, Any]:
        self._client.connect()
        result = self._client.reset(**self.reset_kwargs)
        return result.observation, getattr(result, "metadata", None)

    def step(self, action_dict: dict[str, Any]) -> tuple[Any, float, bool, Any]:
        result = self._client.step(action_dict)
        return result.observation, result.reward or 0.0, bool(result.done), getattr(result, "metadata", None)

    def close(self) -> None:
        self._client.close()


class OpenEnvScheduler(GYMScheduler):
    def parse_action(self, text: str) -> dict[str, Any]:
        """A JSON object, which may be in a code fence. Any other text is sent as a `message`."""
        bare = re.sub(r"(?s)\A```[^\n]*\n(.*)```\Z", r"\1", text.strip()).strip()
        with suppress(ValueError, RecursionError):
            if isinstance(action := json.loads(bare), dict):
                return action
        return {"message": bare}

    def format_observation(self, observation: Any) -> str:
        return json.dumps(observation, ensure_ascii=False, default=str)

    def _env_config(self, request: RolloutInferRequest) -> dict[str, Any]:
        return {**getattr(self, "env_config_defaults", {}), **super()._env_config(request)}

    def _create_env(self, env_config: dict[str, Any]) -> Any:
        return OpenEnvWrapper(env_config)

    async def _reset_env(self, env: Any, request: RolloutInferRequest) -> tuple[str, str]:
        observation, _ = await current_conversation.get().user_code.call(env.reset)
        return self.format_observation(observation), self._env_config(request).get("system_message", "")

    async def _step_env(self, env: Any, request: RolloutInferRequest, choice: Choice) -> Any:
        action = self.parse_action(choice.message.content)
        observation, reward, done, info = await current_conversation.get().user_code.call(env.step, action)
        return None if done else self.format_observation(observation), reward, done, info


def _config(request: RolloutInferRequest, column: str) -> dict[str, Any]:
    """A table fills the keys that only other rows have with None."""
    config = structured(request.data_dict.get(column)) or {}
    require(isinstance(config, dict), f"the row's `{column}` is not an object")
    return {name: value for name, value in config.items() if value is not None}


def _registered(registry: dict[str, type], name: str | None, kind: str) -> type:
    require(name, f"no {kind} is named. Add --gym_env, or a `name` in the row's `env_config`")
    require(name in registry, f"there is no {kind} {name}. These are registered: {', '.join(registry)}")
    return registry[str(name)]


multi_turns |= {"gym_scheduler": GYMScheduler, "openenv_scheduler": OpenEnvScheduler}
context_managers["dummyContextManager"] = ContextManager
