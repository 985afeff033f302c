"""What `swiftrl rollout` and `swiftrl deploy` share: their address, their key, and vLLM's command line."""

import ipaddress
import json
import os
import socket
import sys

from swiftrl.errors import UserError, require
from swiftrl.options.environment import API_KEY
from swiftrl.options.options import Options
from swiftrl.rollout.vllm.settings import engine_arguments, prepare_environment

SERVER = "vllm.entrypoints.launchers.api_server.entry"  # one front-end process, since it tracks the weight version


def api_key(options: Options) -> str:
    key = options.api_key or os.environ.get(API_KEY, "")
    require(key.isascii() and key.isprintable() and key == key.strip(), "the API key must be plain ASCII text.")
    return key


def is_loopback(options: Options) -> bool:
    return all(ipaddress.ip_address(address[0]).is_loopback for _, address in _addresses(options))


def check_port(options: Options) -> None:
    """Stop if the port is in use. vLLM would silently share it with the other process."""
    family, address = _addresses(options)[0]
    with socket.socket(family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(address)
        except OSError as error:
            raise UserError(
                f"{options.host}:{options.port} cannot be listened on: {error.strerror}. Give another --port or --host."
            ) from None


def vllm_command(options: Options, model: str, key: str) -> list[str]:
    """Return the command that starts vLLM's server, and set the environment variables that it needs."""
    os.environ[API_KEY] = key  # not as an argument, which `ps` would show
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # for its workers' own sockets
    prepare_environment(options)
    return [sys.executable, "-P", "-m", SERVER, *server_words(options, model, guarded=bool(key))]


def server_words(options: Options, model: str, guarded: bool) -> list[str]:
    defaults = {
        "dtype": options.torch_dtype,
        "revision": options.model_revision,
        "served_model_name": options.served_model_name,
        "data_parallel_size": options.vllm_data_parallel_size,
        "disable_uvicorn_access_log": True,
        "max_logprobs": options.max_logprobs,
        "max_model_len": options.context_cap,
    }
    fixed: dict[str, object] = {
        "model": model,
        "host": options.host,
        "port": options.port,
        "allowed_origins": "[]",
    }  # no CORS
    if adapters := options.served_adapters:
        fixed["lora_modules"] = [json.dumps({"name": name, "path": path}) for name, path in adapters.items()]
    words = []
    for name, value in (engine_arguments(options, defaults) | fixed).items():
        words += _words(name.replace("_", "-"), value)
    if options.command == "rollout":
        words.append("--middleware=swiftrl.rollout.vllm.routes.Routes")
    else:
        words.append("--middleware=swiftrl.serving.middleware.CheckRequests")
    if guarded:  # the last middleware is the outermost, so the key is checked first
        words.append("--middleware=swiftrl.rollout.vllm.guard.RequireKey")
    return words


def _words(flag: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, list):
        return [f"--{flag}", *map(str, value)]
    return [] if value is None else [f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}"]


def _addresses(options: Options) -> list[tuple[socket.AddressFamily, tuple]]:
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise UserError(f"--host {options.host} is not an address. Give a local one, or 0.0.0.0 for all.") from None
    return [(family, address) for family, *_, address in found]
