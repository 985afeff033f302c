import random

import pytest
from tokenizers.processors import TemplateProcessing

from swiftrl.data import truncate
from swiftrl.data.bins import fill_bins, fill_in_order
from swiftrl.data.chat import ChatTemplate
from swiftrl.data.encode import Encoder
from swiftrl.data.rows import Row, Unfit
from swiftrl.data.truncate import Tokens, fit
from tests import tiny

TOKENIZER = tiny.tokenizer()
QUESTION = "the cat sat on the mat"
PROMPT = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
PROMPT_SIZE = len(TOKENIZER(PROMPT).input_ids)
ROW = Row("", 0, {}, tiny.chat(QUESTION, "one two three"), tiny.chat(QUESTION, "one dog"))


def encode(method, limit=999, strategy="delete", row=ROW):
    return Encoder(TOKENIZER, ChatTemplate(TOKENIZER, [1]), "last_round", limit, strategy).encode(row, method)


def texts(example, *names):
    return [TOKENIZER.decode([token for token in example[name] if token >= 0]) for name in names]


def test_a_pair_is_scored_on_its_whole_responses():
    chosen, rejected = "one two three<|im_end|>", "one dog<|im_end|>"
    names = ("input_ids", "labels", "rejected_ids", "rejected_labels")
    assert texts(encode("dpo")[0], *names) == [PROMPT + chosen, chosen, PROMPT + rejected, rejected]


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_the_limit_is_inclusive_and_longer_rows_are_deleted(method):
    size = len(encode(method)[0]["input_ids"])
    assert encode(method, size) == encode(method)
    with pytest.raises(Unfit, match="longer than"):
        encode(method, size - 1)


def test_truncation_keeps_the_named_end():
    (whole,), (left,), (right,) = encode("sft"), encode("sft", 10, "left"), encode("sft", PROMPT_SIZE + 2, "right")
    for name in ("input_ids", "labels"):
        assert (left[name], right[name]) == (whole[name][-10:], whole[name][: PROMPT_SIZE + 2])
    assert (whole["truncated"], left["truncated"], right["truncated"]) == (False, True, True)
    (pair,) = encode("dpo", 10, "left")
    assert pair["input_ids"] == whole["input_ids"][-10:]
    assert pair["rejected_ids"] == encode("dpo")[0]["rejected_ids"][len(whole["input_ids"]) - 10 :]
    assert (
        encode("grpo", 10, "left", Row("", 0, {}, ROW.messages[:1]))[0]["prompt"] == TOKENIZER(PROMPT).input_ids[-10:]
    )


def test_split_keeps_every_token():
    document = Row("", 0, {}, [{"role": "assistant", "content": QUESTION * 3}])
    parts = encode("sft", 7, "split", document)
    assert [token for part in parts for token in part["input_ids"]] == encode("sft", row=document)[0]["input_ids"]
    assert {len(part["input_ids"]) for part in parts[:-1]} == {7}


@pytest.mark.parametrize(
    ("rounds", "kept"),
    [
        ([(30, 4)], [(16, 4)]),  # a short side stays whole
        ([(4, 30)], [(4, 16)]),
        ([(30, 10)], [(15, 5)]),  # two long ones shrink in proportion
        ([(5, 5), (20, 2), (9, 9)], [(5, 5), (8, 2)]),
    ],
)
def test_proportional_truncation(rounds, kept):
    def row(sizes):
        parts = [(100 * side + 1000 * n, size, side) for n, pair in enumerate(sizes) for side, size in enumerate(pair)]
        weights = [w for _, size, w in parts for _ in range(size)]
        answers = frozenset(place for place, weight in enumerate(weights) if weight)
        return Tokens([start + i for start, size, _ in parts for i in range(size)], weights, responses=answers)

    def assert_cut(rows, expected):
        cut = fit(list(map(row, rows)), 20, "proportional")
        assert [(each.ids, each.weights) for each in cut] == [(each.ids, each.weights) for each in map(row, expected)]

    assert_cut([rounds], [kept])
    assert_cut([[(30, 10)], [(30, 3)]], [[(15, 5)], [(15, 3)]])


@pytest.mark.parametrize(
    ("method", "limit", "strategy"),
    [("sft", PROMPT_SIZE, "right"), ("dpo", PROMPT_SIZE + 1, "right"), ("dpo", 2, "left")],
)
def test_truncation_that_leaves_nothing_to_learn_drops_the_row(method, limit, strategy):
    with pytest.raises(Unfit, match="truncation"):
        encode(method, limit, strategy)


def test_plain_text_gets_bos_and_eos_and_a_chat_gets_neither_twice():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", 0)]
    )
    document, exchange = (
        Row("", 0, {}, [{"role": "assistant", "content": "the cat"}]),
        Row("", 0, {}, tiny.chat("why", " no")),
    )
    plain = Encoder(tokenizer, None, "default", 99, "delete")
    assert texts(plain.encode(document, "sft")[0], "input_ids", "labels") == [
        "<|im_start|>the cat<|im_end|>",
        "the cat<|im_end|>",
    ]
    assert texts(plain.encode(exchange, "sft")[0], "input_ids", "labels") == [
        "<|im_start|>why no<|im_end|>",
        " no<|im_end|>",
    ]
    chat = Encoder(tokenizer, ChatTemplate(tokenizer, [1]), "default", 99, "delete")
    assert texts(chat.encode(ROW, "sft")[0], "input_ids")[0].startswith(PROMPT)
    assert chat.encode(document, "sft") == plain.encode(document, "sft")


def test_packs_hold_every_row_once_and_at_most_one_is_half_empty():
    for seed in range(100):
        rng = random.Random(seed)
        sizes, capacity = rng.choices(range(1, 60), k=rng.randint(1, 80)), rng.randint(40, 200)
        bins = fill_bins(sizes, capacity)
        loads = [sum(sizes[index] for index in members) for members in bins]
        assert sorted(index for members in bins for index in members) == list(range(len(sizes)))
        assert all(load <= capacity or len(members) == 1 for load, members in zip(loads, bins, strict=True))
        assert sum(load <= capacity / 2 for load in loads) <= 1


@pytest.mark.parametrize("strategy", ["left", "right"])
def test_a_huge_row_is_truncated_as_if_all_of_it_were_tokenised(strategy, monkeypatch):
    rng = random.Random(0)
    text = " ".join(tiny.sentence(rng) for _ in range(400))
    encoder = Encoder(TOKENIZER, ChatTemplate(TOKENIZER, [1]), "default", 200, strategy)
    row = Row("a", 1, {}, tiny.chat("cat", text))
    whole = encoder.encode(row, "sft")
    monkeypatch.setattr(truncate, "LONG", 1000)
    monkeypatch.setattr(truncate, "BLOCK", 100)
    assert len(truncate.within_limit(row, 200, strategy, len).messages[1]["content"]) < len(text) / 4
    assert encoder.encode(row, "sft") == whole


def test_sequential_packs_keep_the_rows_order():
    assert fill_in_order([3, 4, 9, 1, 2, 5, 1], 8) == [[0, 1], [2], [3, 4, 5], [6]]
