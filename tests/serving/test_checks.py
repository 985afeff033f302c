"""No field of a request is ignored, and no malformed one gets past the checks."""

import copy
import random

import pytest

from swiftrl.serving.checks import CHAT, COMPLETIONS, RESPONSES, TRANSFORMERS_FIELDS, BadRequest, Served, checked

SERVED = Served("transformers", takes_tools=False, takes_media=False, systems={"pirate": "Arr"})
ASKED = {"model": "m", "messages": [{"role": "user", "content": "a"}]}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
CALL = {"function": {"name": "f", "arguments": "{}"}}


def check(body, route=CHAT, served=SERVED):
    return checked(route, body, served, TRANSFORMERS_FIELDS[route])


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"presence_penalty": 1}, "presence_penalty"),
        ({"tempreature": 1}, "tempreature"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"messages": []}, "messages"),
        ({"messages": ["a"]}, "messages[0]"),
        ({"messages": [{"role": "human", "content": "a"}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": 1}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}]}, "messages[0].tool_calls"),
    ],
)
def test_a_refusal_names_the_field(fields, name):
    with pytest.raises(BadRequest) as refused:
        check(ASKED | fields)
    assert refused.value.name == name


def test_what_asks_for_nothing_passes_and_each_adapter_has_its_system_prompt():
    assert (
        check(ASKED | {"n": 1, "logprobs": False, "tool_choice": "auto", "user": "me", "top_logprobs": None}) == ASKED
    )
    with pytest.raises(BadRequest):
        check({"prompt": "a", "logprobs": 0}, COMPLETIONS)
    with_system = check(ASKED | {"model": "pirate"})
    assert with_system["messages"] == [{"role": "system", "content": "Arr"}, *ASKED["messages"]]
    assert check(with_system) == with_system
    assert check({"model": "pirate", "input": "a"}, RESPONSES)["instructions"] == "Arr"


def test_any_value_anywhere_is_passed_or_refused():
    rng, served = random.Random(0), Served("transformers", True, True)
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "a"}, IMAGE]},
        {"role": "assistant", "tool_calls": [CALL]},
    ]
    whole, refused = {"messages": messages, "tools": [CALL], "seed": 1}, 0
    assert check(whole, served=served) == whole
    for _ in range(3000):
        place = body = copy.deepcopy(whole)
        key = rng.choice(list(place))
        while isinstance(place[key], dict | list) and rng.random() < 0.8:
            place = place[key]
            key = rng.choice(list(place) if isinstance(place, dict) else range(len(place)))
        place[key] = rng.choice([None, 1, "", "a", [], {}, [None], [[]], {"a": 1}, True])
        try:
            check(body, served=served)
        except BadRequest:
            refused += 1
    assert refused > 2000
