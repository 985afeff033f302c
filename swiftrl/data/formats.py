"""Detecting a record's format from its columns, and converting it to a row. Each record is detected separately."""

import os
import re
from typing import Any

from swiftrl import thinking
from swiftrl.data.cells import structured
from swiftrl.data.columns import ALIASES, KNOWN, Columns, renamed
from swiftrl.data.messages import ROLES, text_of, tidy_keys, to_messages
from swiftrl.data.rows import MEDIA, RESPONSE_ROLES, BadRow, Message, Row, prompt_of, with_system
from swiftrl.options.flag import BOOLEANS

MediaColumns = dict[str, list[Any]]
TRANSCRIPT = re.compile(r"\n\n(Human|Assistant): ?")  # Anthropic's HH-RLHF
TURN_KEYS = {
    "role", "from", "content", "value", "tool_calls", "function_call", "tool_call_id", "loss", "loss_scale", "weight",
    "loss_weight", *thinking.FIELDS,
}  # fmt: skip
NAMES_A_ROLE = re.compile(r"""['"](role|from)['"]\s*:""", re.IGNORECASE)
PRINTED_TURNS = re.compile(r"\s*\[\{'(role|from|content|value)': ")


def to_row(file: str, line: int, record: dict[str, Any], prompt_only: bool = False, use_aliases: bool = True) -> Row:
    """Convert a record in any known format. With `prompt_only`, response columns are left for the rewards."""
    if "preferred_output" in record and isinstance(record.get("input"), dict):  # OpenAI's preference pairs
        record = renamed(record, {"preferred_output": "chosen", "non_preferred_output": "rejected"})
        record |= record.pop("input")
    columns, media = Columns(record, use_aliases), MediaColumns()
    paired = bool(columns.candidates("chosen"))
    name, messages = _conversation(columns, media, with_response=not (prompt_only or paired))
    rejected, other = None, MediaColumns()
    if paired:
        name = f"{name} with chosen/rejected" if messages else "chosen/rejected"
        messages, rejected = _preference(columns, messages, media, other)
        columns.taken.add("prompt")  # beside whole conversations, `prompt` only repeats their start
    elif "rejected_messages" in columns:
        rejected = to_messages(columns.take("rejected_messages"), "rejected_messages", other)
    elif messages and (response := columns.take("rejected_response")) is not None:
        rejected = prompt_of(messages) + _turns(response, "rejected_response", "assistant", {})
    if not messages:
        raise BadRow(_why_no_prompt(record))
    system = text_of(columns.take("system") or "", "`system`") or None
    if "tools" not in columns and (tools := _tools_in_turns(columns)):
        columns.values["tools"] = tools
    elif "tools" not in columns and "functions" in columns and any(m["role"] == "tool_call" for m in messages):
        columns.values["tools"] = columns.take("functions")  # OpenAI's earlier name
    media |= {f"rejected_{name}": items for name, items in other.items() if items != media.get(name)}
    fields = _fields(columns, media, messages)
    if "videos" in fields and _are_frames(fields["videos"], messages):
        fields["videos"] = [fields["videos"]]
    extra = {column: value for column, value in record.items() if column != "messages"}
    if isinstance(verl := structured(record.get("reward_model")), dict) and "ground_truth" in verl:
        name, extra = "verl", {"solution": verl["ground_truth"], **extra}
    messages, rejected = with_system(messages, system), rejected and with_system(rejected, system)
    return Row(file, line, extra, messages, rejected, fields, tuple(sorted(columns.taken - {"solution"})), name)


def response_of(record: dict[str, Any], use_aliases: bool) -> str | None:
    try:
        last = to_row("", 0, record, use_aliases=use_aliases).messages[-1]
    except BadRow:
        return None
    return str(last["content"]) if last["role"] in RESPONSE_ROLES else None


def _why_no_prompt(record: dict[str, Any]) -> str:
    for column, value in record.items():
        if isinstance(value, list) and value and isinstance(value[0], dict) and KNOWN & tidy_keys(value[0]).keys():
            return f"the rows are wrapped in `{column}`; save that list alone, or if it holds turns, use --columns"
    found = ", ".join(f"`{column}`" for column in list(record)[:8]) or "none"
    return f"no column holds a prompt or a conversation (found: {found}); name one with --columns"


def _tools_in_turns(columns: Columns) -> object:
    """Return the tools listed on the first message, where GLM's and Phi's data have them."""
    value = next((columns.values[name] for name in ("messages", *ALIASES["messages"]) if name in columns), None)
    turns = None if isinstance(value, str) and "tools" not in value else structured(value)
    return turns[0].get("tools") if isinstance(turns, list) and turns and isinstance(turns[0], dict) else None


def _conversation(columns: Columns, media: MediaColumns, with_response: bool) -> tuple[str, list[Message]]:
    if found := columns.candidates("messages"):
        turns = structured(columns.take("messages"))
        keys = tidy_keys(turns[0]) if isinstance(turns, list) and turns and isinstance(turns[0], dict) else {}
        name = "messages" if "role" in keys else "ShareGPT turns" if "from" in keys else "ShareGPT pairs"
        return name, to_messages(turns, found[0], media)
    has_context = columns.use_aliases and columns.candidates("query") in (["instruction"], ["question"])
    if "instruction" in columns and ("input" in columns or "output" in columns) and "query" not in columns:
        parts = [text_of(columns.take(part), f"`{part}`") for part in ("instruction", "input") if part in columns]
        name, query = "Alpaca", "\n".join(filter(None, parts))
        column = "output" if "output" in columns and "response" not in columns else "response"
        response = columns.take(column) if with_response else None
    else:
        name = "prompt/completion" if "prompt" in columns else "query/response"
        query = columns.take("query")
        response = columns.take("response") if with_response else None
    context = columns.values.get("context")
    passages = context if isinstance(context, list) else [context]
    if has_context and all(isinstance(text, str) for text in (query, *passages)):  # as in Dolly
        columns.take("context")
        query = "\n".join(filter(None, [query, *passages]))
    if query is None and response is not None:
        # Training on answers alone, as if they were documents, would look fine and learn the wrong thing.
        if not columns.taken & columns.values.keys() & {"text", "content"} and len(columns.values) > 1:
            return name, []
        name = "text"
    return name, plain_messages(columns.take("history"), query, response, media)


def plain_messages(history: object, query: object, response: object, media: MediaColumns) -> list[Message]:
    rounds = structured(history) or []
    if not isinstance(rounds, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in rounds):
        messages = to_messages(rounds, "history", media)
    else:
        turns = [(role, text) for pair in rounds for role, text in zip(("user", "assistant"), pair, strict=True)]
        messages = [{"role": role, "content": text_of(text, "a turn of `history`")} for role, text in turns]
    if isinstance(response, list) and response and not isinstance(response[0], dict):
        response = response[0]  # the first of several right answers
    if query is not None:
        messages += _turns(query, "query", "user", media)
    if isinstance(response, str) and not (_as_turns(query) or _are_responses(response)):
        messages.append({"role": "assistant", "content": response})
    elif response is not None:
        messages += _turns(response, "response", "assistant", media)
    return messages


def _are_responses(text: str) -> bool:
    """Whether a cell holds a list of the assistant's messages. Any other JSON after a text prompt is the answer."""
    first = tidy_keys(((text.lstrip().startswith("[") and _as_turns(text)) or [{}])[0])
    return ROLES.get(str(first.get("role", first.get("from")))) in RESPONSE_ROLES


def _turns(value: object, what: str, role: str, media: MediaColumns) -> list[Message]:
    """Convert a value that is plain text, one message or a list of messages. Plain text gets `role`."""
    if turns := _as_turns(value):
        return to_messages(turns, what, media)
    if isinstance(value, str) and PRINTED_TURNS.match(value) and NAMES_A_ROLE.search(value):
        raise BadRow(f"`{what}` is a printed list of messages that cannot be read back; save the data as JSONL")
    if (isinstance(value, dict) and all(map(str.isdecimal, value))) or (isinstance(value, list) and value[1:]):
        raise BadRow(f"`{what}` holds several values; if it is a whole column, save the data with orient='records'")
    return [{"role": role, "content": text_of(value, f"`{what}`")}]


def _as_turns(value: object) -> list[Any] | None:
    """Return the messages in a value, or None. JSON text counts only if it has the keys and roles of messages."""
    is_text = isinstance(value, str)
    parsed = None if isinstance(value, str) and not NAMES_A_ROLE.search(value) else structured(value)
    items = parsed if isinstance(parsed, list) else [parsed]
    for turn in (tidy_keys(item) if isinstance(item, dict) else {} for item in items):
        if not (turn.keys() & {"role", "from"} and turn.keys() & {"content", "value", "tool_calls"}):
            return None
        if is_text and str(turn.get("role", turn.get("from"))).strip().lower() not in ROLES:
            return None
        if is_text and not isinstance(parsed, list) and turn.keys() - TURN_KEYS:
            return None
    return items


def _preference(
    columns: Columns, prompt: list[Message], media: MediaColumns, rejected_media: MediaColumns
) -> tuple[list[Message], list[Message] | None]:
    chosen = columns.take("chosen")
    rejected_column = next((name for name in ("rejected", "rejected_messages") if name in columns), "rejected_response")
    rejected = columns.take(rejected_column)
    if not prompt and isinstance(chosen, str) and isinstance(rejected, str) and not _as_turns(chosen):
        return _implicit_prompt(chosen, rejected)

    has_conversation = bool(columns.taken & {"messages", *ALIASES["messages"]})

    def whole(value: object, column: str, media: MediaColumns) -> list[Message]:
        own = MediaColumns()
        is_text = isinstance(value, str) and value.lstrip().startswith("{") and not has_conversation
        turns = [{"role": "assistant", "content": value}] if is_text else _turns(value, column, "assistant", own)
        if turns[0]["role"] in ("system", "user"):
            media.update(own)  # this side repeats the prompt, with the prompt's media
            return turns
        if own:
            raise BadRow(f"the response in `{column}` holds an image or video")
        return (prompt_of(prompt) if prompt and prompt[-1]["role"] == "assistant" else prompt) + turns

    return whole(chosen, "chosen", media), None if rejected is None else whole(rejected, "rejected", rejected_media)


def _implicit_prompt(chosen: str, rejected: str) -> tuple[list[Message], list[Message]]:
    """Split two texts with a common start into conversations. They are transcripts, or continue one prompt."""
    if TRANSCRIPT.match(chosen) and TRANSCRIPT.match(rejected):
        return _from_transcript(chosen), _from_transcript(rejected)
    common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (by character is what is wanted)
    prompt = common[: max(0, common.rfind(" "), common.rfind("\n"))]  # whole words only
    if not prompt:
        raise BadRow("`chosen` and `rejected` have no prompt, and do not begin alike")
    first, second = (plain_messages(None, prompt, text[len(prompt) :], {}) for text in (chosen, rejected))
    return first, second


def _from_transcript(text: str) -> list[Message]:
    parts = TRANSCRIPT.split(text)
    turns = [{"role": role, "content": said} for role, said in zip(parts[1::2], parts[2::2], strict=True)]
    return to_messages(turns, "chosen", {})


def _are_frames(videos: list[object], messages: list[Message]) -> bool:
    """Whether `videos` holds the frames of one video, written without the outer list."""
    images = all(isinstance(item, str) and item.lower().endswith((".jpg", ".jpeg", ".png")) for item in videos)
    return images and sum(message["content"].count("<video>") for message in messages) <= 1


def _each_once(in_blocks: list[object], in_column: list[object], tags: int) -> list[object]:
    """Merge the media named in content blocks with those in a column, since a row may name them in both."""
    if in_blocks and len(in_column) == tags:
        return in_blocks if len(in_blocks) == tags else in_column
    return in_blocks + [item for item in in_column if item not in in_blocks]


def _fields(columns: Columns, media: MediaColumns, messages: list[Message]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name in MEDIA:
        value = structured(columns.take(name)) or []
        if not (value or media.get(name)):
            continue
        tags = sum(message["content"].count(f"<{name.removeprefix('rejected_')[:-1]}>") for message in messages)
        if items := _each_once(media.get(name, []), value if isinstance(value, list) else [value], tags):
            fields[name] = items
    objects = structured(columns.values.get("objects"))
    if "images" in fields and isinstance(objects, dict) and objects.keys() & {"ref", "bbox"}:
        fields["objects"] = structured(columns.take("objects"))
    if tools := structured(columns.take("tools")):
        tools = [structured(tool) for tool in tools] if isinstance(tools, list) else [tools]
        if not all(isinstance(tool, dict) for tool in tools):
            raise BadRow("`tools` is not a list of function schemas")
        fields["tools"] = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    if settings := structured(columns.take("chat_template_kwargs")):
        if not isinstance(settings, dict):
            raise BadRow("`chat_template_kwargs` is not an object")
        fields["chat_template_kwargs"] = settings
    written = str(columns.values.get("label", columns.values.get("kto_tag")))
    if (label := BOOLEANS.get(written.strip().lower().removesuffix(".0"))) is not None:
        fields["label"] = label
        columns.taken |= {"label", "kto_tag"}
    return fields
