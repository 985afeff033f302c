"""The model sees in training what it sees in use, on the real chat templates that TRL ships. [[..]] is learnt."""

import json
from dataclasses import replace
from itertools import groupby

import pytest

from swiftrl.data import turns
from swiftrl.data.chat import ChatTemplate
from swiftrl.data.encode import DROPS_SYSTEM, Encoder
from swiftrl.data.formats import to_row
from swiftrl.data.rows import BadRow
from tests import tiny
from tests.data.test_masks import TOOLS, encoder

STOPS = {
    "gemma4_v10": ["<eos>", "<turn|>", "<|tool_response>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "glm4_7": ["<|endoftext|>", "<|user|>", "<|observation|>"],
}
HYBRIDS = ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8", "gemma4_v10", "glm4moe", "glm4_7"]
EMPTY = "<think>\n\n</think>\n\n"
CALL = {"role": "tool_call", "content": json.dumps({"name": "add", "arguments": {"a": 1}})}
RESULT = {"role": "tool_response", "content": "R"}


def built(name, loss_scale="default", **settings):
    return replace(encoder(name, stops=STOPS.get(name, ["<|im_end|>"]), loss_scale=loss_scale), **settings)


def example(encoder, messages, method="sft", **columns):
    return encoder.encode(to_row("", 0, {"messages": messages, **columns}), method)[0]


def marked(encoder, messages, **columns):
    made = example(encoder, messages, **columns)
    runs = groupby(zip(made["input_ids"], made["labels"], strict=True), key=lambda pair: pair[1] != -100)
    texts = [(learnt, encoder.tokenizer.decode([token for token, _ in run])) for learnt, run in runs]
    return "".join(f"[[{text}]]" if learnt else text for learnt, text in texts)


def prompt(encoder, messages):
    return encoder.tokenizer.decode(example(encoder, messages, "grpo")["prompt"])


def two_rounds(field):
    messages = tiny.chat("Q1", "A1", "Q2", "A2")
    messages[1][field], messages[3][field] = "T1", "T2"
    return messages


@pytest.mark.parametrize("name", HYBRIDS)
def test_thinking_is_off_by_default_and_a_plain_response_follows_that_prompt(name):
    own, asked = built(name), tiny.chat("Q1")
    off = own.tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True, enable_thinking=False)
    assert prompt(own, asked) == off != prompt(built(name, enable_thinking=True), asked)
    text = marked(own, tiny.chat("Q1", "A1", "Q2", "A2"))
    assert text.startswith(off) and text.removeprefix(off).lstrip().startswith("[[A1")
    block = example(own, asked, "grpo")["empty_thinking"]
    assert block and text.count(block) == 2
    assert not example(own, tiny.chat("Q1", "A1", "Q2", "A2"))["problems"]


@pytest.mark.parametrize("name", [*HYBRIDS, "gptoss", "qwen2_5", "deepseek_r1_distill"])
def test_reasoning_is_learnt_in_every_round_under_each_of_its_names(name):
    own = built(name)
    text, *others = (marked(own, two_rounds(field)) for field in ("reasoning_content", "thinking", "reasoning"))
    assert others == [text, text]
    first, second = (span.partition("]]")[0] for span in text.split("[[")[1:])
    assert first.index("T1") < first.index("A1") and second.index("T2") < second.index("A2")
    assert not example(own, two_rounds("thinking"))["problems"]
    # Each round follows the prompt that the model gets with thinking on.
    assert text.replace("[[", "").startswith(prompt(built(name, enable_thinking=True), tiny.chat("Q1")))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_8"])
def test_rounds_with_and_without_reasoning_are_rendered_as_in_ms_swift(name):
    text = marked(built(name), tiny.chat("Q1", "<think>\nT1\n</think>\n\nA1", "Q2", "A2"))
    assert text[text.index("Q1") :] == (
        "Q1<|im_end|>\n<|im_start|>assistant\n[[<think>\nT1\n</think>\n\nA1<|im_end|>]]\n"
        f"<|im_start|>user\nQ2<|im_end|>\n<|im_start|>assistant\n{EMPTY}[[A2<|im_end|>]]"
    )


@pytest.mark.parametrize(
    ("name", "response"),
    [
        ("gemma4_v10", "<|channel>thought\nT1\n<channel|>A1"),
        ("gptoss", "<|channel|>analysis<|message|>T1<|end|><|start|>assistant<|channel|>final<|message|>A1"),
    ],
)
def test_reasoning_in_a_models_own_tags_is_learnt(name, response):
    assert f"[[{response}" in marked(built(name), tiny.chat("Q1", response))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "qwen3_8", "gemma4_v10", "glm4moe", "gptoss", "qwen2_5"])
def test_preserve_thinking_decides_on_earlier_rounds(name):
    messages = two_rounds("thinking")
    for keeps in (True, False):
        own = built(name, "last_round", preserve_thinking=keeps, enable_thinking=True)
        text, asked = marked(own, messages), prompt(own, messages[:3])
        assert ("T1" in text, "T1" in asked, "T2" in text) == (keeps, keeps, True)
        assert text.replace("[[", "").startswith(asked)
    assert example(built(name, preserve_thinking=False), messages)["problems"] <= {
        turns.DROPS_REASONING,
        turns.OTHER_PROMPT,
    }


def test_add_non_thinking_prefix_decides_whether_a_plain_response_follows_the_empty_block():
    messages = tiny.chat("Q1", "A1")
    assert "model\n<|channel>thought\n<channel|>[[A1" in marked(built("gemma4_v10"), messages)
    assert "model\n[[A1" in marked(built("gemma4_v10", add_non_thinking_prefix=False), messages)


def test_both_sides_of_a_pair_have_one_prompt():
    messages = [*tiny.chat("Q1"), {"role": "assistant", "content": "A1", "thinking": "T1"}]
    own = built("gemma4_v10", "last_round")
    pair = example(own, messages, "dpo", rejected_response="A2")
    assert len({own.tokenizer.decode(pair[side]).partition("Q1")[0] for side in ("input_ids", "rejected_ids")}) == 1


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("glm4moe", "<|observation|>"),
        ("glm4_7", "<|observation|>"),
        ("gemma4_v10", "<|tool_response>"),
        ("gptoss", "<|call|>"),
        ("qwen3", "<|im_end|>"),
    ],
)
def test_a_call_ends_alike_in_the_middle_and_at_the_end(name, end):
    own, asked = built(name), tiny.chat("Q1")
    alone = marked(own, [*asked, CALL], tools=TOOLS)
    assert alone.endswith(f"{end}]]")
    assert marked(own, [*asked, CALL, RESULT, *tiny.chat("", "A1")[1:]], tools=TOOLS).startswith(alone)


def test_nothing_that_a_template_drops_passes_in_silence():
    with pytest.raises(BadRow, match="only one tool call"):
        example(built("gptoss"), [*tiny.chat("Q1"), CALL, CALL, RESULT, RESULT], "grpo", tools=TOOLS)
    beside = [*tiny.chat("Q1", "Let me add."), CALL]
    assert example(built("llama3_2"), beside, tools=TOOLS)["problems"] == {turns.DROPS_TEXT}
    assert example(built("deepseek_r1_distill"), tiny.chat("Q1", "A1"))["problems"] == {turns.OTHER_PROMPT}
    lossy = example(built("qwen3", preserve_thinking=False), two_rounds("thinking"))
    assert lossy["problems"] == {turns.DROPS_REASONING}
    no_system = encoder(template=tiny.CHATML.replace("in messages", "in messages if m.role != 'system'"))
    for method in ("sft", "grpo"):
        messages = tiny.chat("Q1", "A1")[: 1 + (method == "sft")]
        assert example(no_system, messages, method, system="S")["problems"] == {DROPS_SYSTEM}


def test_a_leading_newline_does_not_merge_with_the_header(monkeypatch):
    monkeypatch.setattr(tiny, "WORDS", "a \n\n\n\n \n\n\n\n b")
    tokenizer = tiny.tokenizer()
    assert len(tokenizer.tokenize("\n\n")) == 1
    own = Encoder(tokenizer, ChatTemplate(tokenizer, [1]), "default", 99, "delete")
    asked, whole = example(own, tiny.chat("Q1"), "grpo")["prompt"], example(own, tiny.chat("Q1", "\n\nA1"))
    assert whole["input_ids"][: len(asked)] == asked and whole["labels"].count(-100) == len(asked)


@pytest.mark.parametrize("name", ["qwen2_5", "smollm2", "qwen3", "gemma"])
def test_an_empty_system_prompt_is_no_system_turn(name):
    own, messages = built(name), [{"role": "system", "content": ""}, *tiny.chat("Q1", "A1")]
    assert "system" not in marked(own, messages) + prompt(own, messages[:2])
    assert ("system" in marked(own, messages[1:])) == (name in ("qwen2_5", "smollm2"))
