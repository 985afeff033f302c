import pytest
from tokenizers.processors import TemplateProcessing

from swiftrl.data.chat import ChatTemplate
from swiftrl.data.encode import Encoder
from swiftrl.data.rows import Row, Unfit
from tests import tiny

TOKENIZER = tiny.tokenizer()
PROMPT = "<|im_start|>user\nthe cat sat on the mat<|im_end|>\n<|im_start|>assistant\n"
PROMPT_SIZE = len(TOKENIZER(PROMPT).input_ids)
ROW = Row(
    "", 0, {}, tiny.chat("the cat sat on the mat", "one two three"), tiny.chat("the cat sat on the mat", "one dog")
)


def encoder(limit=999, strategy="delete"):
    return Encoder(TOKENIZER, ChatTemplate(TOKENIZER, [1]), "last_round", limit, strategy)


def texts(example):
    return [TOKENIZER.decode([token for token in ids if token >= 0]) for ids in example.values()]


def test_a_pair_shares_its_prompt_and_no_more():
    assert texts(encoder().pair(ROW)) == [PROMPT, "one two three<|im_end|>", "one dog<|im_end|>"]


def test_the_limit_is_inclusive_and_longer_rows_are_deleted():
    size = len(encoder().supervised(ROW)["input_ids"])
    for encode in (Encoder.supervised, Encoder.pair):
        assert encode(encoder(size), ROW) == encode(encoder(), ROW)
        with pytest.raises(Unfit, match="longer than"):
            encode(encoder(size - 1), ROW)


def test_truncation_keeps_the_named_end():
    whole = encoder().supervised(ROW)
    left, right = encoder(10, "left"), encoder(PROMPT_SIZE + 2, "right")
    assert left.supervised(ROW) == {name: ids[-10:] for name, ids in whole.items()}
    assert right.supervised(ROW) == {name: ids[: PROMPT_SIZE + 2] for name, ids in whole.items()}
    pair = left.pair(ROW)
    assert pair["prompt_ids"] + pair["chosen_ids"] == whole["input_ids"][-10:]
    assert texts(pair)[2] == "one dog<|im_end|>"
    assert left.prompt(Row("", 0, {}, ROW.messages[:1])) == {"prompt": TOKENIZER(PROMPT).input_ids[-10:]}
    assert (left.truncated, right.truncated) == (3, 1)


@pytest.mark.parametrize(
    ("encode", "limit", "strategy"),
    [(Encoder.supervised, PROMPT_SIZE, "right"), (Encoder.pair, PROMPT_SIZE + 1, "right"), (Encoder.pair, 2, "left")],
)
def test_truncation_that_leaves_nothing_to_learn_drops_the_row(encode, limit, strategy):
    with pytest.raises(Unfit, match="truncation"):
        encode(encoder(limit, strategy), ROW)


def test_plain_text_gets_bos_and_eos_and_a_chat_gets_neither_twice():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", 0)]
    )
    document = Row("", 0, {}, [{"role": "assistant", "content": "the cat"}])
    plain = Encoder(tokenizer, None, "default", 99, "delete")
    assert texts(plain.supervised(document)) == ["<|im_start|>the cat<|im_end|>", "the cat<|im_end|>"]
    assert texts(plain.supervised(Row("", 0, {}, tiny.chat("why", " no")))) == [
        "<|im_start|>why no<|im_end|>",
        " no<|im_end|>",
    ]
    chat = Encoder(tokenizer, ChatTemplate(tokenizer, [1]), "default", 99, "delete")
    assert texts(chat.supervised(ROW))[0].startswith(PROMPT)
    assert chat.supervised(document) == plain.supervised(document)
