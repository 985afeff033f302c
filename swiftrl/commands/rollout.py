"""`swiftrl rollout`: this process becomes vLLM's own server, with a trainer's routes and a check of the key."""

import ipaddress
import json
import os
import socket
import sys
from typing import Any, NoReturn

from swiftrl.console import say
from swiftrl.errors import UserError, require
from swiftrl.options.environment import API_KEY
from swiftrl.options.options import Options
from swiftrl.options.readiness import require_package
from swiftrl.rollout.vllm.settings import engine_arguments, prepare_environment

SERVER = "vllm.entrypoints.launchers.api_server.entry"  # with one front end, which keeps the weights' version


def serve(options: Options) -> NoReturn:
    key = options.api_key or os.environ.get(API_KEY, "")
    require(key.isascii() and key.isprintable() and key == key.strip(), "the API key must be plain ASCII text.")
    addresses = _addresses(options.host, options.port)
    require(
        key or all(ipaddress.ip_address(address[0]).is_loopback for _, address in addresses),
        f"with --host {options.host}, anyone on the network could replace the weights. "
        f"Set {API_KEY} to a secret, here and for the trainer.",
    )
    _check_port(options, *addresses[0])
    require_package("vllm", "swiftrl rollout")
    os.environ[API_KEY] = key  # not as an argument, which `ps` would show
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # for its workers' own sockets
    prepare_environment(options)
    words = server_words(options, _located(options), guarded=bool(key))
    say(f"Starting vLLM with {options.model} on {options.host}:{options.port}. A trainer waits until it is up.")
    os.execv(sys.executable, [sys.executable, "-P", "-m", SERVER, *words])


def server_words(options: Options, model: str, guarded: bool) -> list[str]:
    defaults = {
        "dtype": options.torch_dtype,
        "revision": options.model_revision,
        "served_model_name": options.served_model_name,
        "data_parallel_size": options.vllm_data_parallel_size,
        "disable_uvicorn_access_log": True,
    }
    fixed = {"model": model, "host": options.host, "port": options.port, "allowed_origins": "[]"}  # no web page's
    words = []
    for name, value in (engine_arguments(options, defaults) | fixed).items():
        words += _words(name.replace("_", "-"), value)
    # The last is the outermost.
    layers = ["routes.Routes", *["guard.RequireKey"] * guarded]
    return words + [f"--middleware=swiftrl.rollout.vllm.{layer}" for layer in layers]


def _words(flag: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, list):
        return [f"--{flag}", *map(str, value)]
    return [] if value is None else [f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}"]


def _located(options: Options) -> str:
    from transformers import AutoConfig

    from swiftrl.model.source import hub_arguments, locate, opening

    with opening("--model", options.model):
        path = locate(options.model, options, options.model_revision)
        AutoConfig.from_pretrained(path, **hub_arguments(options))
    return path


def _addresses(host: str, port: int) -> list[tuple[Any, Any]]:
    try:
        return [(family, address) for family, *_, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        raise UserError(f"--host {host} is not an address. Give one of this machine's, or 0.0.0.0 for all.") from None


def _check_port(options: Options, family: Any, address: Any) -> None:
    """vLLM would share a busy port in silence."""
    with socket.socket(family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(address)
        except OSError as error:
            raise UserError(
                f"{options.host}:{options.port} cannot be listened on: {error.strerror}. Give another --port or --host."
            ) from None
