"""Loss masks, on the real chat templates that TRL ships."""

import random
import re
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import pytest
import trl

from swiftrl.data.chat import ChatTemplate
from swiftrl.data.encode import Encoder
from swiftrl.data.rows import BadRow, Row
from swiftrl.data.tools import check_agent_template
from swiftrl.errors import UserError
from tests import tiny

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
SPECIAL = re.compile(r"<[|\uff5c][^<>'\"{} ]+>|<\w+\|>|</?think>|<(?:start|end)_of_\w+>|\[/?INST\]|</?s>")
DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
# Template: the end tokens that its model declares, EOS first, and the token that really ends a response.
FAMILIES = {
    "smollm2": (["<|im_end|>"], "<|im_end|>"),
    "qwen2_5": (["<|im_end|>"], "<|im_end|>"),
    "qwen2_5_base": (["<|endoftext|>"], "<|im_end|>"),
    "qwen3": (["<|im_end|>"], "<|im_end|>"),
    "qwen3_5_think": (["<|im_end|>"], "<|im_end|>"),
    "llama3": (["<|end_of_text|>"], "<|eot_id|>"),
    "llama3_2": (["<|eot_id|>", "<|end_of_text|>", "<|eom_id|>"], "<|eot_id|>"),
    "gemma": (["<eos>"], "<end_of_turn>"),
    "gemma3": (["<eos>", "<end_of_turn>"], "<end_of_turn>"),
    "phi3": (["<|endoftext|>"], "<|end|>"),
    "phi3_5": (["<|endoftext|>", "<|end|>", "<|assistant|>"], "<|end|>"),
    "mistral": (["</s>"], "</s>"),
    "mistral_v3": (["</s>"], "</s>"),
    "cohere": (["<|END_OF_TURN_TOKEN|>"], "<|END_OF_TURN_TOKEN|>"),
    "deepseekv3": ([DEEPSEEK_END], DEEPSEEK_END),
    "deepseek_r1_distill": ([DEEPSEEK_END], DEEPSEEK_END),
    "glm4moe": (["<|endoftext|>", "<|user|>", "<|observation|>"], "<|user|>"),
}


def encoder(name=None, template=None, stops=("<|im_end|>",), loss_scale="default"):
    if name:
        template, stops = (
            (TEMPLATES / f"{name}.jinja").read_text(),
            FAMILIES.get(name.removesuffix("_training"), [stops])[0],
        )
    tokenizer = tiny.tokenizer(template, sorted({*SPECIAL.findall(template), *stops, "<s>"}), stops[0], bos_token="<s>")
    return Encoder(
        tokenizer, ChatTemplate(tokenizer, tokenizer.convert_tokens_to_ids(list(stops))), loss_scale, 9999, "delete"
    )


def learnt(encoder, messages, **fields):
    """The supervised spans, as text."""
    (example,) = encoder.encode(Row("", 0, {}, messages, fields=fields), "sft")
    assert all(label in (-100, token) for token, label in zip(example["input_ids"], example["labels"], strict=True))
    runs = groupby(example["labels"], key=lambda label: label != -100)
    return [encoder.tokenizer.decode(list(labels)) for supervised, labels in runs if supervised]


@pytest.mark.parametrize("name", FAMILIES)
def test_responses_alone_are_learnt_each_with_its_end_token(name):
    built, end = encoder(name), FAMILIES[name][1]
    assert built.tokenizer.pad_token == built.tokenizer.eos_token
    assert built.tokenizer.convert_tokens_to_ids(end) in built.template.stop_ids
    rng = random.Random(name)
    conversations = [
        ["Say 'the cat sat'.", "the cat sat", "You said: the cat sat", "the cat sat"],
        ["yes", "yes", "yes", "yes", "yes", "yes"],
        ["assistant", "user", "user", "assistant"],
        ["Repeat my next words.", "why is it", "why is it", "Gr\u00fc\u00dfe \u732b\U0001f431"],
        [" padded\n", "two\n\nlines", f"what is {end}?", "a token"],
        *([tiny.sentence(rng) for _ in range(2 * rng.randint(1, 4))] for _ in range(10)),
    ]
    for index, contents in enumerate(conversations):
        system = [{"role": "system", "content": contents[1]}] * (index % 2 and name not in ("gemma", "mistral_v3"))
        messages = system + tiny.chat(*contents)
        assert [span.lstrip() for span in learnt(built, messages)] == [response + end for response in contents[1::2]]
        as_the_template = replace(built, enable_thinking=True, preserve_thinking=False)
        ids = as_the_template.encode(Row("", 0, {}, messages), "sft")[0]["input_ids"]
        rendered = built.tokenizer.apply_chat_template(messages, return_dict=False)
        assert ids[:-1] == rendered[: len(ids) - 1]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "gemma3", "phi3"])
def test_generation_markers_change_nothing_and_agree(name):
    marked, messages = encoder(f"{name}_training"), tiny.chat("one", "two three", "two three", "no")
    spans = learnt(marked, messages)
    assert spans == learnt(encoder(name), messages)
    theirs = marked.tokenizer.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True)
    flagged = [token for token, flag in zip(theirs["input_ids"], theirs["assistant_masks"], strict=True) if flag]
    # The markers also cover what follows a turn's end token, which no sampled response contains.
    assert marked.tokenizer.decode(flagged).replace("\n", "").removesuffix("<|endoftext|>") == "".join(spans)


def test_a_response_may_quote_the_end_token():
    messages = tiny.chat("?", "it is <|im_end|>, see", "?", "also <|im_end|> here")
    assert learnt(encoder("smollm2"), messages) == ["it is <|im_end|>, see<|im_end|>", "also <|im_end|> here<|im_end|>"]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill"])  # the last would drop it
def test_the_last_turn_keeps_its_reasoning_and_follows_the_generation_prompt(name):
    built, end = replace(encoder(name), preserve_thinking=False), FAMILIES[name][1]
    messages = tiny.chat("one", "<think>\nhm\n</think>\n\nred", "two", "<think>\nso\n</think>\n\nblue")
    earlier, final = learnt(built, messages)
    assert (earlier.lstrip(), final) == ("red" + end, messages[-1]["content"] + end)
    text = built.tokenizer.decode(built.encode(Row("", 0, {}, messages), "sft")[0]["input_ids"])
    prompt = built.tokenizer.apply_chat_template(messages[:-1], tokenize=False, add_generation_prompt=True)
    assert text.startswith(prompt) and text == prompt.removesuffix("<think>\n") + final


def test_text_that_the_template_makes_the_model_write_is_learnt():
    built = encoder("gptoss", stops=["<|return|>", "<|call|>"])
    lead = "<|channel|>final<|message|>"
    assert learnt(built, tiny.chat("a", "one", "b", "two")) == [f"{lead}one", f"{lead}two<|return|>"]


def test_a_template_with_no_end_token_gets_eos_on_the_last_turn():
    template = "{% for m in messages %}{{ m.role + ':' + m.content + '\n' }}{% endfor %}"
    template += "{{ 'assistant:' * add_generation_prompt }}"
    assert learnt(encoder(template=template), tiny.chat("a", "one", "b", "two")) == ["one", "two\n<|im_end|>"]


def test_loss_scale_and_a_messages_own_loss():
    messages = tiny.chat("a", "one", "b", "two", "c", "three", "dangling")
    assert learnt(encoder("smollm2", loss_scale="last_round"), messages) == ["three<|im_end|>"]
    (everything,) = learnt(encoder("smollm2", loss_scale="all"), messages)
    assert everything.startswith("system\n")
    assert everything.endswith("user\nc<|im_end|>\n<|im_start|>assistant\nthree<|im_end|>")
    messages[1]["loss"], messages[3]["loss"] = True, False
    for scale in ("default", "last_round"):
        assert learnt(encoder("smollm2", loss_scale=scale), messages) == ["one<|im_end|>", "three<|im_end|>"]


def test_a_row_that_the_template_refuses_says_why():
    with pytest.raises(BadRow, match="System role not supported"):
        learnt(encoder("gemma"), [{"role": "system", "content": "s"}, *tiny.chat("a", "b")])


TOOLS = [
    {
        "type": "function",
        "function": {"name": "add", "description": "Sum.", "parameters": {"type": "object", "properties": {}}},
    }
]
AGENT = [
    *tiny.chat("early", "one", "sum 1 and 2"),
    {"role": "tool_call", "content": '{"name": "add", "arguments": {"a": 1}}'},
    {"role": "tool_response", "content": "RESULT"},
    {"role": "assistant", "content": "three"},
]


@pytest.mark.parametrize(
    ("name", "syntax"),
    [
        ("qwen2_5", "hermes"),
        ("qwen3", "hermes"),
        ("qwen3_5_think", "qwen3_5"),
        ("llama3_2", "llama3"),
        ("glm4moe", "glm4_5"),
    ],
)
def test_calls_are_learnt_and_tools_responses_are_not(name, syntax):
    built, end = encoder(name, loss_scale="last_round"), FAMILIES[name][1]
    call, answer = learnt(built, AGENT, tools=TOOLS)
    assert "add" in call
    assert call.endswith("<|observation|>" if name == "glm4moe" else end)
    assert "RESULT" not in call
    assert answer.lstrip() == "three" + end
    text = built.tokenizer.decode(built.encode(Row("", 0, {}, AGENT, fields={"tools": TOOLS}), "sft")[0]["input_ids"])
    assert "Sum." in text
    assert "RESULT" in text
    check_agent_template(syntax, built.template.source)
    with pytest.raises(UserError, match=f"writes tool calls as {syntax if syntax != 'qwen3_5' else 'qwen3_coder'}"):
        check_agent_template("react_en", built.template.source)


def test_a_template_that_would_drop_tools_stops_the_run():
    with pytest.raises(UserError, match="cannot write them"):
        learnt(encoder("smollm2"), AGENT)


def weighted(built, messages):
    (example,) = built.encode(Row("", 0, {}, messages), "sft")
    runs = groupby(zip(example["input_ids"], example["weights"], strict=True), key=lambda pair: pair[1])
    return [(built.tokenizer.decode([token for token, _ in run]), weight) for weight, run in runs][1:]


def test_modifiers_and_a_messages_own_weight():
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    assert weighted(encoder("qwen2_5", loss_scale="last_round+hermes"), AGENT[2:4]) == [(call, 2), ("<|im_end|>", 1)]
    response = "Thought: hm\nAction: go\nObservation: seen\nFinal Answer: no"
    assert weighted(encoder("smollm2", loss_scale="react"), tiny.chat("?", response)) == [
        ("Thought: hm\n", 1), ("Action: go\nObservation:", 2), (" seen\n", 0), ("Final Answer: no<|im_end|>", 1),
    ]  # fmt: skip
    messages = [*tiny.chat("?"), {"role": "assistant", "content": response, "loss_scale": 0.5}]
    assert weighted(encoder("smollm2", loss_scale="react"), messages) == [(response + "<|im_end|>", 0.5)]
    thinking = tiny.chat("?", "<think>\n\n</think>\n\nyes")
    assert learnt(encoder("smollm2", loss_scale="ignore_empty_think"), thinking) == ["yes<|im_end|>"]
    assert learnt(encoder("smollm2"), thinking) == [thinking[1]["content"] + "<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "settings", "fields", "ending", "prefix"),
    [
        ("qwen3", {}, {}, "<think>\n\n</think>\n\n", ""),
        ("qwen3", {"enable_thinking": True}, {}, "assistant\n", ""),
        ("qwen3", {"enable_thinking": False}, {}, "<think>\n\n</think>\n\n", ""),
        ("qwen3", {"enable_thinking": False}, {"chat_template_kwargs": {"enable_thinking": True}}, "assistant\n", ""),
        ("qwen3", {"response_prefix": "So"}, {}, "assistant\nSo", "So"),
        ("qwen3_5_think", {"enable_thinking": True}, {}, "assistant\n<think>\n", "<think>\n"),
        ("qwen3_5_think", {"response_prefix": "<think>\nSo"}, {}, "assistant\n<think>\nSo", "<think>\nSo"),
    ],
)
def test_how_a_prompt_ends_and_what_rewards_see_of_that(name, settings, fields, ending, prefix):
    built = replace(encoder(name), **settings)
    (example,) = built.encode(Row("", 0, {}, tiny.chat("why"), fields=fields), "grpo")
    assert built.tokenizer.decode(example["prompt"]).endswith(ending)
    assert example["prefix"] == prefix
