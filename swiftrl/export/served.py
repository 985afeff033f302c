"""The folder that a server loads: the checkpoint's weights, with the settings that it was trained under."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download

from swiftrl.errors import UserError
from swiftrl.export.files import write_model, write_preprocessing
from swiftrl.model.source import ModelSource, generation_config, opening
from swiftrl.options.flag import flags_of
from swiftrl.options.groups.inference import DecodingFlags
from swiftrl.options.options import Options

# A server would prefer these to the files written here. All but the first are Mistral's own formats.
LEFT_OUT = ("chat_template.json", "consolidated*", "params.json", "tekken.json", "tokenizer.model.v*")
AS_GOOD_AS_GREEDY = 1e-6  # a temperature
SYSTEM_ROLES = ["system", "developer"]  # the second is OpenAI's newer name
DEVELOPER_AS_SYSTEM = (
    "{%- if messages[0]['role'] == 'developer' -%}"
    "{%- set messages = [{'role': 'system', 'content': messages[0]['content']}] + messages[1:] -%}{%- endif -%}"
)


def write_served(options: Options, source: ModelSource, folder: Path) -> None:
    source.tokenizer.chat_template = _with_defaults(options, source)
    if source.multimodal:
        source.multimodal.processing.processor.chat_template = source.tokenizer.chat_template
    if options.adapters:
        write_model(options, source, folder)
    else:
        write_preprocessing(source, folder)
        if options.rope_scaling:
            source.config.save_pretrained(folder)
    _write_decoding(options, source, folder)
    if not options.adapters:
        for file in _files(options, source):  # linked last, so that nothing is written through a link
            if not (folder / file.name).exists() and not any(map(file.match, LEFT_OUT)):
                (folder / file.name).symlink_to(file)


def _files(options: Options, source: ModelSource) -> list[Path]:
    path = source.path
    if not Path(path).is_dir():
        ignored = ["*/*", *LEFT_OUT]
        with opening("--model", options.model):
            fetch = partial(snapshot_download, path, revision=options.model_revision, ignore_patterns=ignored)
            path = fetch(allow_patterns=["*.safetensors", "*.json", "*.py"])
            if not any(Path(path).glob("*.safetensors")):
                fetch(allow_patterns=["pytorch_model*.bin"])
    return [file for file in Path(path).resolve().iterdir() if file.is_file()]


def _write_decoding(options: Options, source: ModelSource, folder: Path) -> None:
    """Write generation_config.json, where both servers find a request's defaults. With no settings, it is greedy."""
    settings = generation_config(source.path, options.model_revision, source.config).to_diff_dict()
    given = {flag.name: value for flag in flags_of(DecodingFlags) if (value := getattr(options, flag.name)) is not None}
    samples = given.get("temperature", settings.get("do_sample"))
    settings |= given | {"eos_token_id": source.stop_ids, "do_sample": bool(samples)}
    if not samples:
        settings["temperature"] = 0.0
    if given.get("top_k") == -1:
        settings["top_k"] = 0
    if not samples and not options.use_vllm:  # transformers' server would ignore a request's own temperature
        settings |= {"do_sample": True, "temperature": AS_GOOD_AS_GREEDY}
    settings.pop("_from_model_config", None)
    (folder / "generation_config.json").write_text(json.dumps(settings, indent=2))


def _with_defaults(options: Options, source: ModelSource) -> str | dict[str, str] | None:
    """Return the chat template, prefixed with Jinja that fills in a request's defaults. No server has flags for it."""
    template, chat = source.tokenizer.chat_template, source.template
    lead = ""
    if options.enable_thinking is not None or (chat and chat.has_thinking_switch):
        switch = json.dumps(bool(options.enable_thinking))
        lead = f"{{%- set enable_thinking = enable_thinking | default({switch}) -%}}"
    unwanted = chat.default_system if chat and options.system == "" else ()
    if isinstance(template, str) and "developer" not in template:
        lead += DEVELOPER_AS_SYSTEM
    if not (lead or options.system or unwanted):
        return template
    template = source.tokenizer.get_chat_template()
    if unwanted:
        first, last = (json.dumps(part, ensure_ascii=False) for part in (unwanted[0], unwanted[-1]))
        return (
            f"{lead}{{%- set has_system = messages[0]['role'] in {SYSTEM_ROLES} -%}}"
            f"{{%- set whole %}}{template}{{% endset -%}}"
            f"{{{{- whole if has_system else whole.replace({first} if {first} in whole else {last}, '', 1) -}}}}"
        )
    if not options.system:
        return lead + template
    # Templates take a message's content as text or as blocks. A JSON string is also a valid Jinja string.
    for content in (options.system, [{"type": "text", "text": options.system}]):
        system = {"role": "system", "content": content}
        filled = (
            f"{lead}{{%- if messages[0]['role'] not in {SYSTEM_ROLES} -%}}"
            f"{{%- set messages = [{json.dumps(system, ensure_ascii=False)}] + messages -%}}{{%- endif -%}}{template}"
        )
        asked = [{"role": "user", "content": "?" if isinstance(content, str) else [{"type": "text", "text": "?"}]}]
        with suppress(Exception):  # a template may raise anything
            rendered = source.tokenizer.apply_chat_template(asked, chat_template=filled, tokenize=False)
            if options.system.strip() in rendered:
                return filled
    raise UserError("the chat template takes no system prompt. Add --system '', or give another --chat_template.")
