"""Defaults and checks for the flags of multi-turn episodes."""

from dataclasses import replace

from swiftrl.errors import require
from swiftrl.options.groups.agents import SandboxFlags, SchedulerFlags, ToolFlags
from swiftrl.options.no_effect import notice_no_effect, switched_on
from swiftrl.options.options import Options, flags_in

SANDBOX_TOOLS = ("python", "python_tests")


def resolve_agent(options: Options) -> Options:
    if options.use_gym_env is None and options.gym_env:
        options = replace(options, use_gym_env=True)
    if not options.multi_turn_scheduler and (options.use_gym_env or options.gym_env):
        options = replace(options, multi_turn_scheduler="gym_scheduler")
    if options.has_agent and "truncation_strategy" not in options.given:
        options = replace(options, truncation_strategy="delete")
    return options


def notice_unused_agent_flags(options: Options) -> None:
    names = [name for name in flags_in(SchedulerFlags, ToolFlags) if name != "completion_length_limit_scope"]
    given = switched_on(options, " ".join(names))
    notice_no_effect(options, not options.has_agent, given, "without a scheduler, tools or an environment")


def check_agent(options: Options) -> None:
    uses_sandbox = {*options.tools, *options.reward_funcs} & {*SANDBOX_TOOLS}
    notice_no_effect(options, not uses_sandbox, " ".join(flags_in(SandboxFlags)), "without python or python_tests")
    if not options.has_agent:
        if options.engine != "server":  # a rollout server may still name a scheduler
            notice_unused_agent_flags(options)
        return
    require(
        not (options.multi_turn_scheduler and options.has_tools),
        "a scheduler or --gym_env runs its own tools, so it cannot be used with --tools, --environment, "
        "--tool_config_path or --mcp_servers. Keep one kind.",
    )
    require(options.has_sampler, "episodes need a method that samples. Use --rlhf_type grpo, ppo or gkd.")
    require(options.row_kind == "prompts", "GKD plays episodes only on its own completions. Add --lmbda 1.")
    require(not options.async_generate, "--async_generate does not work with multi-turn episodes. Leave it out.")
    require(options.use_chat_template, "episodes need a chat template. Leave out --use_chat_template false.")
    require(
        options.truncation_strategy == "delete",
        "an episode's prompt is never cut, since each turn renders it again. Leave out --truncation_strategy.",
    )
    require(
        options.trains or options.has_validation,
        "infer plays episodes on a data set, and not in a chat. Add --val_dataset.",
    )
    notice_no_effect(options, options.stream, "stream", "on episodes, which are written to the results")
