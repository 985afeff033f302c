"""The flags of multi-turn episodes."""

from swiftrl.options.flag import flag, flag_group


@flag_group
class SchedulerFlags:
    """Episodes: schedulers and environments"""

    multi_turn_scheduler: str | None = flag(
        None,
        "ms-swift's scheduler: math_tip_trick, thinking_tips_scheduler, gym_scheduler, openenv_scheduler, or a name "
        "that a plugin registers.",
    )
    gym_env: str | None = flag(None, "ms-swift's environment: math_env, or a name that a plugin registers.")
    use_gym_env: bool | None = flag(None, "Add the environment's reward as the last one. Default: with --gym_env.")
    context_manager: str | None = flag(None, "What edits an environment's messages before each turn, from a plugin.")
    max_turns: int | None = flag(None, "Most replies in an episode. Default: until the context is full.", least=1)


@flag_group
class ToolFlags:
    """Episodes: tools and limits"""

    tools: list[str] = flag([], "Tools that the model may call: python, python_tests, or FILE.py:function.")
    environment: list[str] = flag(
        [], "TRL's environment classes, as FILE.py:Class. With several, each row's `environment` names its own.",
        aliases=("environment_factory",),
    )  # fmt: skip
    tool_config_path: str | None = flag(None, "verl's YAML file of tools.")
    mcp_servers: list[str] = flag([], "MCP servers: a Python file, a URL, or a JSON file with `mcpServers`.")
    completion_length_limit_scope: str = flag(
        "per_round", "Whether --max_completion_length limits each turn, or all turns and observations together.",
        choices=("per_round", "total"),
    )  # fmt: skip
    max_observation_length: int = flag(2048, "Most tokens in an observation. A longer one loses its middle.", least=8)
    tool_timeout: float = flag(
        120, "Seconds that a tool's or an environment's call may take. 0 runs it in the main thread, with no limit.",
        least=0,
    )  # fmt: skip
    episode_timeout: float = flag(1800, "Seconds that an episode may take, apart from sampling.", above=0)
    void_turn_filter: bool = flag(
        False, "Do not learn from episodes that have a turn with neither a call nor an answer."
    )


@flag_group
class SandboxFlags:
    """Model-written code"""

    sandbox_timeout: float = flag(10, "Seconds that a program may run.", above=0)
    sandbox_memory: int = flag(1024, "MiB of memory for each of its processes.", least=64)
