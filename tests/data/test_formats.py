"""Any conversation, written in each format and kind of file, reads back the same."""

import json
import random

import pytest

from swiftrl.cli import main
from swiftrl.errors import UserError
from tests import tiny
from tests.data.reading import KINDS, records, rows, write

PIECES = [
    *"ab ,;|\t\n\"'\\{}[]#<>",
    "\u732b",
    "\U0001f431",
    "\u2028",
    "null",
    "1",
    '{"a": 1}',
    "[1, 2]",
    "text",
    "user",
]


def text(rng):
    return rng.choice('xyz{["7') + "".join(rng.choices(PIECES, k=rng.randint(0, 12)))


def conversation(rng):
    return [{"role": "system", "content": text(rng)}] * rng.randint(0, 1) + tiny.chat(
        *(text(rng) for _ in range(2 * rng.randint(1, 3)))
    )


def parts(messages):
    """The system prompt, and the rounds."""
    system = messages[0]["content"] if messages[0]["role"] == "system" else ""
    said = [message["content"] for message in messages[bool(system) :]]
    return system, [list(pair) for pair in zip(said[::2], said[1::2], strict=True)]


def sharegpt(messages):
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    return [{"from": names[message["role"]], "value": message["content"]} for message in messages]


def flat(messages, query, response, **more):
    system, (*history, last) = parts(messages)
    return {query: last[0], response: last[1], "system": system, "history": history, **more}


def blocks(content):
    return [{"type": "text", "text": part} for part in (content[:1], content[1:])]


FORMATS = {
    "messages": lambda m: {"messages": m},
    "blocks": lambda m: {"messages": [{**turn, "content": blocks(turn["content"])} for turn in m]},
    "shouting": lambda m: {" Messages": [{"Role": f" {t['role'].upper()} ", "CONTENT ": t["content"]} for t in m]},
    "sharegpt turns": lambda m: {"conversations": sharegpt(m)},
    "sharegpt pairs": lambda m: {
        "system": parts(m)[0],
        "conversation": [{"human": a, "assistant": b} for a, b in parts(m)[1]],
    },
    "alpaca": lambda m: flat(m, "instruction", "output", input=""),
    "query": lambda m: flat(m, "query", "response"),
    "aliases": lambda m: flat(m, "Question", " ANSWER "),
    "trl": lambda m: {"prompt": m[:-1], "completion": m[-1:]},
}
PAIRS = {
    "ms-swift": lambda m, no: {"messages": m, "rejected_response": no["content"]},
    "ms-swift list": lambda m, no: {"messages": m, "rejected_response": [no]},
    "ms-swift whole": lambda m, no: {"messages": m, "rejected_messages": [*m[:-1], no]},
    "trl explicit": lambda m, no: {"prompt": m[:-1], "chosen": m[-1:], "rejected": [no]},
    "trl implicit": lambda m, no: {"chosen": m, "rejected": [*m[:-1], no]},
    "trl all three": lambda m, no: {"prompt": m[-2]["content"], "messages": m, "chosen": m, "rejected": [*m[:-1], no]},
    "trl text": lambda m, no: flat(m, "prompt", "chosen", rejected=no["content"]),
    "factory alpaca": lambda m, no: flat(m, "instruction", "chosen", input="", rejected=no["content"]),
    "factory sharegpt": lambda m, no: {
        "conversations": sharegpt(m[:-1]),
        "chosen": sharegpt(m)[-1],
        "rejected": sharegpt([no])[0],
    },
}
LABELLED = {
    "ms-swift": lambda m, label: {"messages": m, "label": label},
    "trl": lambda m, label: {"prompt": m[:-1], "completion": m[-1:], "label": label},
    "factory": lambda m, label: flat(m, "instruction", "output", input="", kto_tag=label),
}


def conversations(*seed):
    rng = random.Random(repr(seed))
    return rng, [conversation(rng) for _ in range(25)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", FORMATS)
def test_conversations(name, kind):
    _, expected = conversations(name, kind)
    file = write(f"rows.{kind}", [FORMATS[name](messages) for messages in expected])
    assert records(file) == [{"messages": messages} for messages in expected]
    assert [row.messages for row in rows(f"{file} --rlhf_type grpo")] == [messages[:-1] for messages in expected]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", PAIRS)
def test_preference_pairs(name, kind):
    rng, chosen = conversations(name, kind)
    pairs = [(messages, {"role": "assistant", "content": text(rng) + "!"}) for messages in chosen]
    file = write(f"rows.{kind}", [PAIRS[name](*pair) for pair in pairs])
    assert records(f"{file} --rlhf_type dpo") == [
        {"messages": m, "rejected_response": no["content"]} for m, no in pairs
    ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", LABELLED)
def test_kto_rows(name, kind):
    rng, said = conversations(name, kind)
    expected = [{"messages": messages, "label": rng.random() < 0.5} for messages in said]
    assert (
        records(write(f"rows.{kind}", [LABELLED[name](*row.values()) for row in expected]) + " --rlhf_type kto")
        == expected
    )


SCHEMA = {"name": "add", "parameters": {"type": "object"}}
CALLS = [{"name": "add", "arguments": {"a": 1}}, {"name": "add", "arguments": {"b": "\u732b"}}]
AGENT = {
    "messages": [
        *tiny.chat("sum", "I will."),
        *({"role": "tool_call", "content": json.dumps(call, ensure_ascii=False)} for call in CALLS),
        {"role": "tool_response", "content": "3"},
        {"role": "assistant", "content": "three"},
    ],
    "tools": [{"type": "function", "function": SCHEMA}],
}
OPENAI_CALLS = [
    {"id": "x", "type": "function", "function": {**c, "arguments": json.dumps(c["arguments"])}} for c in CALLS
]
ASK, SAY, *_, END = AGENT["messages"]
USES = [{"type": "tool_use", "name": call["name"], "input": call["arguments"]} for call in CALLS]
AGENT_FORMS = {
    "ms-swift": {**AGENT, "tools": json.dumps(AGENT["tools"])},
    "openai": {**AGENT, "messages": [ASK, {**SAY, "tool_calls": OPENAI_CALLS}, {"role": "tool", "content": "3"}, END]},
    "anthropic": {
        **AGENT,
        "messages": [
            ASK,
            {"role": "assistant", "content": [*blocks("I will."), *USES]},
            {"role": "user", "content": [{"type": "tool_result", "content": "3"}]},
            END,
        ],
    },
    "factory": {
        "tools": json.dumps([SCHEMA]),
        "conversations": [
            *sharegpt([ASK, SAY]),
            {"from": "function_call", "value": json.dumps(CALLS)},
            {"from": "observation", "value": "3"},
            *sharegpt([END]),
        ],
    },
}


@pytest.mark.parametrize("name", AGENT_FORMS)
def test_tool_calls(name):
    for kind in ["jsonl", "csv"] + ["parquet"] * (name != "anthropic"):  # a Parquet column has one type
        assert records(write(f"rows.{kind}", [AGENT_FORMS[name]])) == [AGENT]


@pytest.mark.parametrize(
    ("record", "flags", "expected"),
    [
        (
            {"instruction": "do", "input": "this", "output": 7, "text": "all"},
            "",
            {"messages": tiny.chat("do\nthis", "7"), "text": "all"},
        ),
        ({"problem": "p", "solution": "s"}, "", {"messages": tiny.chat("p", "s"), "solution": "s"}),
        ({"question": "q", "answers": ["a", "b"]}, "", {"messages": tiny.chat("q", "a")}),
        ({"text": "t", "url": "u"}, "--system s", {"messages": [{"role": "assistant", "content": "t"}], "url": "u"}),
        (
            {"Q": "q", "A": "a"},
            """--columns '{"q": "query", "a": "response", "absent": "x"}'""",
            {"messages": tiny.chat("q", "a")},
        ),
        (
            {"query": "q", "response": "a", "system": "own"},
            "--system s",
            {"messages": [{"role": "system", "content": "own"}, *tiny.chat("q", "a")]},
        ),
        (
            {"query": "q", "response": "I am {{NAME}}", "tag": "zh"},
            "--model_name one two",
            {"messages": tiny.chat("q", "I am one"), "tag": "zh"},
        ),
        ({"query": "q", "response": "by {{AUTHOR}}"}, "--model_author one two", {"messages": tiny.chat("q", "by two")}),
        (
            {"chosen": "\n\nHuman: hi\n\nAssistant: yes", "rejected": "\n\nHuman: hi\n\nAssistant: no"},
            "--rlhf_type dpo",
            {"messages": tiny.chat("hi", "yes"), "rejected_response": "no"},
        ),
        (
            {"chosen": "The sky is blue.", "rejected": "The sky is black."},
            "--rlhf_type dpo",
            {"messages": tiny.chat("The sky is", " blue."), "rejected_response": " black."},
        ),
        (
            {"messages": tiny.chat([{"type": "image_url", "image_url": {"url": "a.png"}}, *blocks("what")], "cat")},
            "",
            {"messages": tiny.chat("<image>what", "cat"), "images": ["a.png"]},
        ),
    ],
)
def test_single_records(record, flags, expected):
    assert records(f"{write('rows.jsonl', [record])} {flags}") == [expected]


@pytest.mark.parametrize(
    ("record", "flags", "reason"),
    [
        ({"problem": "p", "solution": "long", "answer": "7"}, "", "`answer` and `solution` could each be the response"),
        ({"ask": "q", "answer": "a"}, "", "no column holds a prompt"),
        ({"question": "q", "answer": "a"}, "--disable_auto_column_mapping", "no column holds a prompt"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "", "'narrator' is unknown"),
        ({"messages": tiny.chat("q", None)}, "", "content is not text"),
        ({"instruction": None, "input": "", "output": "a"}, "", "the prompt is empty"),
        ({"messages": []}, "", "empty or not a list"),
        ({"query": "q"}, "", "--rlhf_type grpo"),
        ({"query": "q", "response": "a", "rejected": "a"}, "--rlhf_type dpo", "equals the chosen"),
        ({"query": "q", "response": "a", "rejected_response": None}, "--rlhf_type dpo", "no `rejected_response`"),
        ({"query": "q", "response": "a", "label": 3}, "--rlhf_type kto", "`label`"),
    ],
)
def test_bad_records_say_why(record, flags, reason):
    with pytest.raises(UserError, match=f"rows.jsonl:1: .*{reason}"):
        records(f"{write('rows.jsonl', [record])} {flags}")


def test_extra_columns_stay_exactly_as_written():
    extras = [
        {"answer": 7, "meta": {"a": 1}},
        {"answer": "7", "meta": {"b": None}},
        {"answer": [7.0, 10**30], "Meta": None},
    ]
    file = write("rows.jsonl", [{"question": "q", **extra} for extra in extras])
    got = rows(f"""{file} --rlhf_type grpo --columns '{{"answer": "solution"}}'""")
    assert repr([sorted(row.columns.items()) for row in got]) == repr(
        [sorted({"question": "q", "solution": extra["answer"], **extra}.items()) for extra in extras]
    )


def test_verls_parquet_gains_no_null_keys():
    infos = [{"index": 0}, {"split": "train", "tests": [{"a": 1}, {"b": 2}]}]
    judge = {"style": "rule", "ground_truth": "72"}
    written = [
        {"prompt": tiny.chat("q"), "data_source": "gsm8k", "reward_model": judge, "extra_info": i} for i in infos
    ]
    got = rows(write("rows.parquet", written) + " --rlhf_type grpo")
    assert [row.columns for row in got] == [{**record, "solution": "72"} for record in written]
    assert [(row.format, row.messages) for row in got] == [("verl", tiny.chat("q"))] * 2


def test_output_reads_back_the_same(tmp_path):
    written = [AGENT_FORMS["openai"] | {"id": 1}, {"prompt": "p", "chosen": "a", "rejected": "b", "label": True}]
    assert main(["data", "--dataset", write("rows.jsonl", written), "--output", "out.jsonl"]) == 0
    assert tiny.read_jsonl(tmp_path / "out.jsonl") == records("rows.jsonl") == records("out.jsonl")
    assert main(["data", "--dataset", "rows.jsonl", "--output", "rows.jsonl"]) == 2
    assert tiny.read_jsonl(tmp_path / "rows.jsonl") == written


def test_shapes_from_other_projects(tmp_path, capsys):
    call = {"function": {"name": "fly", "arguments": json.dumps(json.dumps({"height": 3}))}}
    rows = [
        {"question": "why", "response_chosen": "yes", "response_rejected": "no"},
        {"messages": [{"role": "user", "content": "up"}, {"role": "assistant", "tool_calls": [call]}]},
    ]
    assert main(["data", "--dataset", tiny.write_jsonl(tmp_path / "a.jsonl", rows), "--output", "out.jsonl"]) == 0
    pair, tool = tiny.read_jsonl(tmp_path / "out.jsonl")
    assert pair == {"messages": tiny.chat("why", "yes"), "rejected_response": "no"}
    assert json.loads(tool["messages"][1]["content"]) == {"name": "fly", "arguments": {"height": 3}}
    assert main(["data", "--dataset", tiny.write_jsonl(tmp_path / "b.jsonl", [{"content": "a", "summary": "b"}])]) == 0
    assert "trained on as plain text, without 'summary'" in capsys.readouterr().err
