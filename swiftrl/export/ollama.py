"""Ollama's Modelfile. Its Go template is derived from what the chat template writes between the messages."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from swiftrl.data.encode import Encoder
from swiftrl.data.rows import BadRow, Row, with_system
from swiftrl.errors import UserError
from swiftrl.model.source import ModelSource, generation_config
from swiftrl.options.options import Options

MARK = re.compile(r"\ue000\d\ue001")  # stands for a message's content; the two characters are for private use
# Ollama's names, with the values that change nothing. Its own defaults would change how the model samples.
PARAMETERS = {
    "temperature": ("temperature", 1.0), "top_k": ("top_k", 0), "top_p": ("top_p", 1.0), "min_p": ("min_p", 0.0),
    "repetition_penalty": ("repeat_penalty", 1.0),
}  # fmt: skip


@dataclass(frozen=True)
class Frame:
    """The text around the contents of a conversation."""

    before_system: str
    after_system: str  # up to the first question
    without_system: str  # up to the first question, with any default system prompt
    before_answer: str  # of an earlier round
    after_answer: str  # up to the next question
    last: str  # after the last question


def modelfile(options: Options, source: ModelSource) -> str:
    frame, system = _frame(options, source), options.system
    template = (
        "{{ if .System }}" + _go(frame.before_system) + "{{ .System }}" + _go(frame.after_system)
        + "{{ else }}" + _go(frame.without_system) + "{{ end }}"
        + '{{ $answered := false }}{{ range .Messages }}{{ if eq .Role "assistant" }}'
        + _go(frame.before_answer) + "{{ .Content }}{{ $answered = true }}"
        + '{{ else if ne .Role "system" }}{{ if $answered }}' + _go(frame.after_answer)
        + "{{ end }}{{ .Content }}{{ $answered = false }}{{ end }}{{ end }}" + _go(frame.last)
    )  # fmt: skip
    lines = ["FROM .", f'TEMPLATE """{template}"""']
    # A Modelfile cannot escape quotes. The template has the system prompt as its default in any case.
    if system and '"""' not in system and not system.endswith('"'):
        lines.append(f'SYSTEM """{system}"""')
    stops = source.tokenizer.convert_ids_to_tokens(source.stop_ids)
    lines += [f'PARAMETER stop "{token}"' for token in stops if token.isprintable() and '"' not in token]
    own = generation_config(source.path, options.model_revision, source.config)
    for name, (theirs, neutral) in PARAMETERS.items():
        value = getattr(options, name) if name in options.given else getattr(own, name, None) or neutral
        if name == "temperature" and name not in options.given and not own.do_sample:
            value = 0
        lines.append(f"PARAMETER {theirs} {max(0, value)}")
    return "\n".join(lines) + "\n"


def add_rope_keys(folder: Path) -> None:
    """Ollama's converter reads the keys of transformers 4, and silently takes a default for any that is missing."""
    config = json.loads((file := folder / "config.json").read_bytes())
    for part in (config, config.get("text_config") or {}):
        rope = part.get("rope_parameters") or {}
        if local := rope.get("sliding_attention"):
            part["rope_local_base_freq"] = local.get("rope_theta")
        rope = dict(rope.get("full_attention") or rope)
        if "rope_theta" in rope:
            part["rope_theta"] = rope["rope_theta"]
        if rope.get("rope_type", "default") != "default":
            part["rope_scaling"] = rope | {"type": rope["rope_type"]}
    file.write_text(json.dumps(config, indent=2), encoding="utf-8")


def _frame(options: Options, source: ModelSource) -> Frame:
    encoder = Encoder(source.tokenizer, source.template, "default", 2**31, "delete", options.enable_thinking)
    tokenizer = source.tokenizer
    adds_bos = tokenizer.bos_token and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id  # and so does Ollama

    def parts(*roles: str) -> list[str]:
        messages = [{"role": role, "content": f"\ue000{index}\ue001"} for index, role in enumerate(roles)]
        messages = with_system(messages, options.system)
        text, prefix, _ = encoder.prompt_text(Row("--to_ollama", 1, {}, messages), messages)
        return MARK.split((text + prefix).removeprefix(tokenizer.bos_token if adds_bos else ""))

    try:
        start, after_system, before, after, last = parts("system", "user", "assistant", "user")
        without_system, _ = parts("user")
        rounds = ("user", "assistant", "user", "assistant", "user")
        if parts("system", *rounds) == [start, after_system, before, after, before, after, last] and parts(*rounds) == [
            without_system, before, after, before, after, last,
        ]:  # fmt: skip
            return Frame(start, after_system, without_system, before, after, last)
    except (BadRow, ValueError):
        pass
    raise UserError(
        "this chat template does not write every round alike, or has no system turn, so no Modelfile can be derived "
        "from it. Export without --to_ollama, and write one by hand."
    )


def _go(text: str) -> str:
    """As a string constant of Go's templates, in which no character can end the template or the Modelfile's quotes."""
    escaped = "".join(each if each.isprintable() and each not in '"\\' else _escape(each) for each in text)
    return f'{{{{ "{escaped}" }}}}' if text else ""


def _escape(character: str) -> str:
    return "\\n" if character == "\n" else f"\\U{ord(character):08x}"
