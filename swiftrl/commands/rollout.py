"""`swiftrl rollout`: replaces this process with vLLM's server, plus the trainer's routes and an API key check."""

import json
import os
from dataclasses import replace
from typing import NoReturn

from swiftrl.commands import servers
from swiftrl.console import say
from swiftrl.errors import require
from swiftrl.options.environment import API_KEY, SERVER_EPISODES
from swiftrl.options.groups.agents import SchedulerFlags
from swiftrl.options.options import Options, flags_in
from swiftrl.options.preflight import require_package


def serve(options: Options) -> NoReturn:
    key = servers.api_key(options)
    require(
        servers.is_loopback(options) or key,
        f"with --host {options.host}, anyone on the network could replace the weights. "
        f"Set {API_KEY} to a secret, here and for the trainer.",
    )
    servers.check_port(options)
    require_package("vllm", "swiftrl rollout")
    from swiftrl.model.rope import vllm_config_overrides
    from swiftrl.model.source import open_config

    source = open_config(options)
    if options.rope_scaling:
        overrides = vllm_config_overrides(source.config) | options.vllm_engine_kwargs.get("hf_overrides", {})
        options = replace(options, vllm_engine_kwargs=options.vllm_engine_kwargs | {"hf_overrides": overrides})
    named = {name: getattr(options, name) for name in flags_in(SchedulerFlags) if name in options.given}
    os.environ[SERVER_EPISODES] = json.dumps(named)
    command = servers.vllm_command(options, source.path, key)
    say(f"Starting vLLM with {options.model} on {options.host}:{options.port}. A trainer waits until it is up.")
    os.execv(command[0], command)
