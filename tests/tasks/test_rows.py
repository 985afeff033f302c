"""Rows and labels as users write them, good and bad."""

import json
import random
from pathlib import Path

import datasets
import pytest

from swiftrl.cli import main
from swiftrl.commands.encoding import open_encoder
from swiftrl.commands.train import prepare
from swiftrl.data.task_rows import task_row
from swiftrl.errors import UserError
from swiftrl.options.parser import parse
from tests import tiny
from tests.running import argv
from tests.tasks.models import labelled, queries


def opened(folder, rows, flags, name="rows.jsonl"):
    path = tiny.write_jsonl(Path(name), rows) if isinstance(rows, list) else Path(name).write_text(rows) and name
    options, splits = prepare(parse(argv("sft", folder, path, flags)))
    options, source, encoder = open_encoder(options, splits)
    return options, encoder, list(splits.train[0].rows()), source


@pytest.mark.parametrize(
    "record",
    [
        {"query": "q", "positive": "p", "negative": "n"},
        {"anchor": "q", "positive": "p", "negative_1": "n"},
        {"query": "q", "pos": ["p"], "neg": '["n"]'},
        {"query": "q", "response": "p", "rejected_response": ["n"]},
        {"messages": tiny.chat("q", "p"), "negative_messages": [tiny.chat("n")]},
    ],
)
def test_other_tools_columns_give_ms_swifts_row(record):
    expected = {
        "messages": tiny.chat("q"),
        "positive_messages": [tiny.chat("p")],
        "negative_messages": [tiny.chat("n")],
    }
    assert task_row("", 1, record, "embedding", True).as_record() == expected


@pytest.mark.parametrize(
    ("labels", "flags", "kind", "names", "first"),
    [
        ([1, 0, 2], "", "single", ["0", "1", "2"], [1]),
        (["\uff11", " 0", "1.0", "NaN"], "", "single", ["0", "1"], [1]),
        ([True, False], "--num_labels 3", "single", ["0", "1", "2"], [1]),
        (["spam", "ham "], "", "single", ["ham", "spam"], [1]),
        (["spam", 1], "--class_names spam ham", "single", ["spam", "ham"], [0]),
        ([5, 1], "--class_names 1 3 5", "single", ["1", "3", "5"], [2]),
        ([["b", "a"], [], '["c"]'], "", "multi", ["a", "b", "c"], [1, 0]),
        ([2, [0, 1]], "--problem_type multi_label_classification", "multi", ["0", "1", "2"], [2]),
        ([1, 0.5], "", "regression", [], [1]),
        ([3, 4], "--num_labels 1", "regression", [], [3]),
        ([[1, 0.5], [2, 3]], "", "regression", [], [1, 0.5]),
    ],
)
def test_the_kind_and_the_classes_come_from_the_labels(labels, flags, kind, names, first, model_folder):
    options, encoder, rows, source = opened(
        model_folder(), labelled(len(labels), labels.__getitem__), f"--task_type seq_cls {flags}"
    )
    assert options.problem_type.startswith(kind) and options.class_names == names
    assert encoder.encode(rows[0], "seq_cls")[0]["target"] == first
    assert not names or list(source.config.id2label.values()) == names


@pytest.mark.parametrize("names", [["1", "2", "3"], ["0", "10", "2"], ["no", "yes", "maybe"]])
def test_a_tables_classes_keep_their_numbers(names, model_folder):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=names))
    datasets.Dataset.from_dict({"text": list("abc"), "label": [2, 0, 1]}, features).to_parquet("rows.parquet")
    options, splits = prepare(parse(argv("sft", model_folder(), "rows.parquet", "--task_type seq_cls")))
    options, _, encoder = open_encoder(options, splits)
    assert options.class_names == names
    assert [encoder.encode(row, "seq_cls")[0]["target"] for row in splits.train[0].rows()] == [[2], [0], [1]]


def test_a_rerankers_pairs_need_negatives(any_folder):
    pairs = [{"query": "cat", "document": word, "label": label} for word, label in (("red", 1), ("dog", 0))]
    options, encoder, rows, source = opened(any_folder("bert"), pairs, "--task_type reranker --num_labels 2")
    assert [encoder.encode(row, "reranker")[0]["positives"] for row in rows] == [1, 0] and source.config.num_labels == 1
    flags = "--task_type reranker --max_steps 1 --val_dataset rows.jsonl --tuner_type full --use_galore true"
    assert main(argv("sft", options.model, "rows.jsonl", flags)) == 0
    with pytest.raises(UserError, match="no row has a negative"):
        opened(any_folder("bert"), pairs[:1], "--task_type reranker")


def test_a_spreadsheet_gives_the_same_as_messages(model_folder):
    rows = [{"messages": tiny.chat(text), "label": label} for text, label in (("a, cat", 1), ("dog", 0))]
    found = [
        [encoder.encode(row, "seq_cls") for row in read]
        for _, encoder, read, _ in (
            opened(model_folder(), rows, "--task_type seq_cls"),
            opened(model_folder(), '\ufeffText,Label\r\n"a, cat",1\r\ndog,0.0\r\n', "--num_labels 2", "rows.csv"),
        )
    ]
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("labels", "flags", "message"),
    [
        (["cat", 1], "", "rows.jsonl:1 has a name, and rows.jsonl:2 a number"),
        ([[1], 0], "", "rows.jsonl:1 has a list, and rows.jsonl:2 a single label"),
        (["cat", "dog", "Dog."], "", "'Dog.' and 'dog' look like one class"),
        (["4,5", "1,25"], "", "may be a fraction or a list"),
        ([0.5, "n/a"], "", "has a name, and rows.jsonl:1 a fraction"),
        (["cat", "dog", "cow"], "--num_labels 2", "the data names 3 classes"),
        (["cat", "cat"], "", "every row has the same label"),
        ([0, 1, 5000], "", "the labels go up to 5,000"),
        (["low", 1], "--problem_type regression", "regression needs numbers"),
        ([None, None], "", "no row has a `label`"),
    ],
)
def test_labels_that_cannot_be_read_stop_the_run(labels, flags, message, model_folder):
    with pytest.raises(UserError, match=message):
        opened(model_folder(), labelled(len(labels), labels.__getitem__), f"--task_type seq_cls {flags}")


def skipped(folder, rows, flags):
    data = tiny.write_jsonl(Path("rows.jsonl"), rows)
    assert main(argv("sft", folder, data, f"{flags} --max_steps 1 --add_version false --strict false")) == 0
    return {row["line"]: row["reason"] for row in tiny.read_jsonl(Path("out/skipped_rows.jsonl"))}


def test_labels_out_of_range_are_skipped_and_counted(any_folder):
    labels = [2, -1, 0.5, None, {"a": 1}, *[0, 1] * 2]
    reasons = skipped(any_folder("bert"), labelled(len(labels), labels.__getitem__), "--num_labels 2")
    assert sorted(reasons) == [1, 2, 3, 4, 5] and reasons[1] == "the label is not one of the 2 classes"


@pytest.mark.parametrize("task", ["embedding --infonce_use_batch false", "reranker --loss_type listwise_reranker"])
def test_a_query_without_its_documents_is_skipped(task, any_folder):
    rows = queries(6)
    rows[0]["positive_messages"], rows[1]["negative_messages"], rows[2]["positive_messages"] = [], [], [tiny.chat(" ")]
    reasons = skipped(any_folder("bert"), rows, f"--task_type {task}")
    assert "no positive" in reasons[1] and "too few negatives" in reasons[2] and "empty" in reasons[3]


@pytest.mark.parametrize("family", ["qwen2", "bert"])
@pytest.mark.parametrize("strategy", ["left", "right"])
def test_a_long_text_is_cut_inside_what_the_template_writes(family, strategy, any_folder):
    rng = random.Random(0)
    rows = [{"query": tiny.sentence(rng, 1, 60), "positive": tiny.sentence(rng, 1, 60) + " é猫"} for _ in range(40)]
    rows.append({"query": "a", "positive": "猫", "negative": "b"})
    flags = f"--task_type reranker --max_length 48 --truncation_strategy {strategy}"
    _, encoder, read, source = opened(any_folder(family), rows, flags)
    examples = [encoder.encode(row, "reranker")[0] for row in read[:-1]]
    assert 5 < sum(example["truncated"] for example in examples) < 40
    for row, example in zip(rows[:-1], examples, strict=True):
        text = source.tokenizer.decode(example["input_ids"])
        assert (44 if example["truncated"] else 1) <= len(example["input_ids"]) <= 48
        assert text.count("[SEP]" if family == "bert" else "<|im_end|>") == 2 and text.endswith(("[SEP]", "|>\n"))
        assert (row["query"][:1] if strategy == "right" else "猫") in text


def test_a_rerankers_own_template_is_used(model_folder):
    Path("own.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'query' %}Q:{% elif m.role == 'document' %}D:{% endif %}"
        "{{ m.content }}{% endfor %}?"
    )
    answers = "--generative_reranker_positive_token y --generative_reranker_negative_token n"
    flags = f"--task_type generative_reranker --chat_template own.jinja {answers}"
    _, encoder, rows, source = opened(model_folder(), [{"query": "cat", "positive": "dog", "neg": "a"}], flags)
    assert (
        source.tokenizer.decode(encoder.encode(rows[0], "generative_reranker")[0]["input_ids"])
        == "Q:catD:dog?Q:catD:a?"
    )


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("bert", "", "Add --task_type"),
        ("bert", "--task_type generative_reranker", "writes no yes or no"),
        ("qwen2", "--task_type generative_reranker --generative_reranker_negative_token nay", "is not one token"),
        ("qwen2", "--task_type embedding --pooling mean", "its last token's"),
        ("qwen2", """--task_type embedding --mrl_dims '{"64": 1}'""", "only 32 dimensions"),
        ("qwen2", "--task_type embedding --loss_type listwise_reranker", "Choose from: infonce"),
        ("qwen2", "--task_type reranker --predict_with_generate true", "writes text"),
    ],
)
def test_flags_that_do_not_suit_the_model_are_refused(family, flags, message, any_folder, capsys):
    rows = queries(4) if flags else tiny.rows(4)
    assert main(argv("sft", any_folder(family), tiny.write_jsonl(Path("rows.jsonl"), rows), flags)) == 2
    assert message in capsys.readouterr().err


def test_ms_swifts_environment_variables_set_the_flags(monkeypatch, capsys):
    monkeypatch.setenv("INFONCE_TEMPERATURE", "0.01")
    monkeypatch.setenv("INFONCE_USE_BATCH", "False")
    line = "sft --model m --dataset d --task_type embedding --infonce_use_batch true --print_config"
    assert main(line.split()) == 0
    config = json.loads(capsys.readouterr().out)
    assert (config["infonce_temperature"], config["infonce_use_batch"]) == (0.01, True)
