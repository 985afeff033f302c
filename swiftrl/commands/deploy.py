"""`swiftrl deploy`: runs vLLM's or transformers' server on a temporary model folder."""

import gc
import os
import re
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from swiftrl.child import supervised
from swiftrl.commands import servers
from swiftrl.console import notice, say
from swiftrl.errors import require
from swiftrl.export.lineage import check_lineage
from swiftrl.options.environment import API_KEY
from swiftrl.options.no_effect import notice_no_effect
from swiftrl.options.options import Options
from swiftrl.options.preflight import require_package
from swiftrl.runs.signals import unwinding
from swiftrl.scratch import Scratch
from swiftrl.serving.checks import Served

TRANSFORMERS_NEEDS = ("fastapi", "uvicorn", "openai", "pydantic")
LEAST_TOKENS = 1024  # transformers' server raises a smaller default for max_new_tokens to this
FOLDER_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")


def deploy(options: Options) -> int:
    key = servers.api_key(options)
    name = options.served_model_name or Path(options.model).resolve().name
    options = replace(options, served_model_name=name)
    _check(options, key, name)
    if options.has_task:
        return _serve_task(options, key)

    from swiftrl.commands.encoding import open_trained
    from swiftrl.export.files import writing
    from swiftrl.export.served import write_served
    from swiftrl.export.served_adapters import settle_adapters
    from swiftrl.model.score_head import has_score_head

    options, source = open_trained(options)
    require(not has_score_head(options, source), "that is a reward model, which writes no text. Give a language model.")
    require(source.tokenizer.chat_template, f"{options.model} has no chat template. Give one with --chat_template.")
    systems: dict[str, str] = {}
    if options.served_adapters:
        options, systems = settle_adapters(options, source)
    takes_tools = "tools" in str(source.tokenizer.chat_template)
    Served(options.infer_backend, takes_tools, bool(source.multimodal), systems).export()
    say(f"Model    {' + '.join([options.model, *options.adapters])}, in {options.torch_dtype}")
    for adapter, path in options.served_adapters.items():
        say(f"Adapter  {adapter}: {path}")
    with unwinding(), Scratch() as scratch:
        # transformers' server knows a model by its path, so the folder has the model's name.
        folder = Path(scratch, "model" if options.use_vllm else name)
        with writing(folder, "Set TMPDIR to a folder with room, or deploy the result of `swiftrl export`."):
            folder.mkdir(parents=True)
            write_served(options, source, folder)
        gc.collect()  # free the merged weights
        options = replace(options, model_revision=None)
        say(f"Starting {options.infer_backend} on {_url(options)}/v1, with the model name {name}.")
        if options.use_vllm:
            if options.torch_dtype == "bfloat16" and "torch_dtype" not in options.given:
                options = replace(options, torch_dtype=None)  # vLLM then takes float16 on a GPU that has no bfloat16
            return supervised(servers.vllm_command(options, str(folder), key))
        return supervised(_transformers_command(options, name), cwd=scratch)


def _serve_task(options: Options, key: str) -> int:
    import uvicorn

    from swiftrl.commands.task_encoding import open_task
    from swiftrl.inference.predictor import Predictor
    from swiftrl.model.device import choose_device
    from swiftrl.serving.task_server import TaskServer

    options, source, encoder = open_task(options, None)
    options = choose_device(options, source.config.dtype)
    say(f"Model    {' + '.join([options.model, *options.adapters])}, in {options.torch_dtype}")
    app = TaskServer(Predictor(options, source, ["images", "audios"]), encoder, key).app()
    routes = ", ".join(getattr(route, "path", "") for route in app.routes)
    say(f"Starting on {_url(options)}, with the model name {options.served_model_name}: {routes}")
    uvicorn.run(app, host=options.host, port=options.port, log_level="warning")
    return 0


def _url(options: Options) -> str:
    return f"http://{f'[{options.host}]' if ':' in options.host else options.host}:{options.port}"


def _check(options: Options, key: str, name: str) -> None:
    if not servers.is_loopback(options) and not key:
        notice(f"with --host {options.host}, anyone on the network can use the model. {API_KEY} sets a key.")
    servers.check_port(options)
    check_lineage(options)
    require(name not in options.served_adapters, f"the base is served as {name} too. Give the adapter another name.")
    if options.use_vllm:
        return require_package("vllm", "--infer_backend vllm")
    require(
        all(map(find_spec, TRANSFORMERS_NEEDS)),
        "deploy needs a server. Run `pip install vllm` for a GPU, or `pip install 'transformers[serving]'`.",
    )
    if options.has_task:
        return None
    require(
        not key, f"transformers' server checks no key. Use --infer_backend vllm, or leave out --api_key and {API_KEY}."
    )
    if (options.max_new_tokens or LEAST_TOKENS) < LEAST_TOKENS:
        reason = f"below {LEAST_TOKENS} on transformers' server: set it in requests"
        notice_no_effect(options, True, "max_new_tokens", reason)
    require(
        FOLDER_NAME.fullmatch(name),
        f"transformers' server cannot call a model {name}. Give a plain --served_model_name.",
    )


def _transformers_command(options: Options, name: str) -> list[str]:
    words = ["serve", name, "--host", options.host, "--port", str(options.port), "--dtype", str(options.torch_dtype)]
    if options.trust_remote_code:
        words.append("--trust-remote-code")
    os.environ["HF_HUB_DISABLE_UPDATE_CHECK"] = "1"
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # without a route to the hub, a GPU could not load the model
    return [sys.executable, "-P", "-m", "swiftrl.serving.transformers_server", *words]
