"""From the flags to the episode loop. Tools, environments and the template are checked before any weights load."""

from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from swiftrl.agents import mcp_tools, verl_tools
from swiftrl.agents.interface import Agent
from swiftrl.agents.python_code import TEST_COLUMNS, sandbox_tool
from swiftrl.agents.swift_agent import InferEngine, SchedulerAgent
from swiftrl.agents.swift_gym import GYMScheduler, OpenEnvScheduler
from swiftrl.agents.swift_schedulers import multi_turns
from swiftrl.agents.tools import Tool, ToolAgent, function_tool
from swiftrl.agents.trl_environments import TrlEnvironments
from swiftrl.data.encode import Encoder
from swiftrl.errors import require
from swiftrl.options.agents import SANDBOX_TOOLS, check_agent, notice_unused_agent_flags, resolve_agent
from swiftrl.options.groups.agents import SchedulerFlags
from swiftrl.options.options import Options, flags_in
from swiftrl.options.preflight import require_package
from swiftrl.rewards.build import Reward, check_scheduler_names
from swiftrl.rewards.episode_rewards import gym_reward
from swiftrl.rewards.plugins import IN_FILE, load_from_file
from swiftrl.rewards.styles import MS_SWIFT
from swiftrl.rollout.multi_turn.context import Renderer
from swiftrl.rollout.multi_turn.loop import EpisodeLoop
from swiftrl.rollout.vllm.remote import Servers
from swiftrl.sandbox import Sandbox


def with_server_agent(options: Options, servers: Servers) -> Options:
    """ms-swift's recipes name the scheduler on `swift rollout`. It runs here, unless the trainer names its own."""
    named: dict[str, Any] = next((info["episodes"] for info in servers.values() if info.get("episodes")), {})
    taken = {name: named[name] for name in flags_in(SchedulerFlags) if name in named and name not in options.given}
    if taken and not options.has_tools:
        options = resolve_agent(replace(options, **taken))
        check_agent(options)
    notice_unused_agent_flags(options)
    return options


def open_episode_loop(options: Options, encoder: Encoder, columns: set[str]) -> tuple[Options, EpisodeLoop | None]:
    """The options that it returns have a weight for the environment's reward, if there is one."""
    if "python_tests" in options.tools + options.reward_funcs:
        require(
            columns & {*TEST_COLUMNS} or options.streaming,
            "python_tests needs the column `tests`, which the data lacks. Add it, or rename one with --columns.",
        )
    if not options.has_agent:
        return _with_reward_weights(options, has_own_reward=False), None
    renderer = Renderer(encoder, options.max_observation_length)
    agent = _tool_agent(options, columns) if options.has_tools else _scheduler_agent(options, renderer)
    return _with_reward_weights(options, agent.has_reward), EpisodeLoop(agent, renderer, options)


def environment_rewards(options: Options) -> list[Reward]:
    """The environment's own reward comes last, as in ms-swift, where `open_episode_loop` has given it a weight."""
    has_one = len(options.reward_weights) > len(options.reward_funcs + options.reward_model)
    return [Reward("gym_reward", "gym_reward", gym_reward, MS_SWIFT)] if has_one else []


def describe(episodes: EpisodeLoop) -> str:
    options, names = episodes.options, dict.fromkeys(tool["function"]["name"] for tool in episodes.agent.tools)
    agent = f"tools {', '.join(names)}" if options.has_tools else options.gym_env or options.multi_turn_scheduler
    turns = f"up to {options.max_turns} turns" if options.max_turns else "turns until the context is full"
    scope = "in all" if options.completion_length_limit_scope == "total" else "a turn"
    return f"Episodes {agent}; {turns}, {options.max_completion_length:,} tokens {scope}"


def _with_reward_weights(options: Options, has_own_reward: bool) -> Options:
    count, weights = len(options.reward_funcs + options.reward_model), options.reward_weights
    require(
        count or has_own_reward or options.has_teacher or not options.has_rewards,
        f"{options.method.upper()} needs a reward, and no environment gives one. Add --reward_funcs, "
        + ("or a method `get_reward`." if options.environment else "or --use_gym_env true."),
    )
    require(
        len(weights) == count or has_own_reward,
        f"--reward_weights has {len(weights)} values for {count} rewards, and no environment gives one more.",
    )
    return replace(options, reward_weights=[*weights, 1.0][: count + 1]) if has_own_reward else options


def _scheduler_agent(options: Options, renderer: Renderer) -> Agent:
    check_scheduler_names(options)
    engine = InferEngine(options, renderer.tokenizer, renderer.stop_ids)
    agent = SchedulerAgent(multi_turns[str(options.multi_turn_scheduler)], options, engine)
    if isinstance(agent.scheduler, OpenEnvScheduler):
        require_package("openenv", "an OpenEnv scheduler")
    require(
        isinstance(agent.scheduler, GYMScheduler) or not options.context_manager,
        "--context_manager is for environments. Add --gym_env, or edit the messages in the scheduler's `step`.",
    )
    return agent


def _tool_agent(options: Options, columns: set[str]) -> Agent:
    tools = [tool for name in options.tools for tool in _named_tools(name, options)]
    if options.tool_config_path:
        tools += verl_tools.load_tools(options.tool_config_path)
    if options.mcp_servers:
        require_package("mcp", "--mcp_servers")
        require(int(version("mcp").split(".")[0]) >= 2, "--mcp_servers needs mcp 2. Run `pip install -U mcp`.")
    servers = [server for name in options.mcp_servers for server in mcp_tools.named_servers(name)]
    factories: dict[str, Callable[[], Any]] = {}
    for name in options.environment:
        require(IN_FILE.fullmatch(name), f"--environment {name} is not of the form FILE.py:Class.")
        found = load_from_file(name, "--environment")
        factories |= found if isinstance(found, dict) else {name.rpartition(":")[2]: found}
    require(
        len(factories) < 2 or "environment" in columns or options.streaming,
        f"with several environments, the data needs a column `environment` that has one of: {', '.join(factories)}.",
    )
    return ToolAgent(tools, servers, TrlEnvironments(factories) if factories else None)


def _named_tools(name: str, options: Options) -> list[Tool]:
    if name in SANDBOX_TOOLS:
        sandbox = Sandbox(options.sandbox_timeout, options.sandbox_memory)
        sandbox.check()
        return [sandbox_tool(name, sandbox)]
    require(IN_FILE.fullmatch(name), f"there is no tool {name!r}. Give python, python_tests, or FILE.py:function.")
    found = load_from_file(name, "--tools")
    return [function_tool(function) for function in (found if isinstance(found, list | tuple) else [found])]
