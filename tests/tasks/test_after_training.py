"""infer, export and deploy, against plain transformers and sentence-transformers."""

import io
from pathlib import Path

import openai
import pytest
import torch
import transformers as hf
from peft import PeftModel
from sentence_transformers import CrossEncoder, SentenceTransformer
from starlette.testclient import TestClient

from swiftrl.cli import main
from swiftrl.commands.task_encoding import open_task
from swiftrl.inference.predictor import Predictor
from swiftrl.model.device import choose_device
from swiftrl.options.parser import parse
from swiftrl.serving.task_server import TaskServer
from tests import tiny, tiny_vision
from tests.running import argv, assert_close, logged, weights
from tests.tasks import plain
from tests.tasks.cases import CASES, train
from tests.tasks.models import labelled
from tests.vision.plain import encode

NAMED = labelled(8, lambda index: ["spam", "ham", "eggs"][index % 3])


def infer(checkpoint, name="answers.jsonl"):
    assert main(f"infer {checkpoint} --val_dataset rows.jsonl --result_path {name} --use_cpu true".split()) == 0
    return tiny.read_jsonl(Path(name))


def export(checkpoint):
    assert main(f"export {checkpoint} --merge_lora true --output_dir merged".split()) == 0


@pytest.mark.parametrize(("family", "flags"), [("qwen2", ""), ("llama", "--tuner_type full"), ("bert", "")])
def test_a_classifier_keeps_its_names(family, flags, any_folder, capsys):
    checkpoint = train(any_folder(family), CASES["single"], flags, NAMED)
    answers = infer(checkpoint)
    assert f"acc {logged(Path('out'), 'eval_acc')[-1]:.4g}  f1" in capsys.readouterr().out
    export(checkpoint)
    model, tokenizer = (
        hf.AutoModelForSequenceClassification.from_pretrained("merged"),
        hf.AutoTokenizer.from_pretrained("merged"),
    )
    assert model.config.id2label == {0: "eggs", 1: "ham", 2: "spam"}
    for row, answer in zip(NAMED, answers, strict=True):
        logits = plain.output(model, tokenizer, "seq_cls", row["messages"])
        assert_close(answer["probabilities"], logits.softmax(0))
        assert (answer["response"], answer["label"]) == (model.config.id2label[int(logits.argmax())], row["label"])
    assert [each["response"] for each in infer("--model merged", "again.jsonl")] == [a["response"] for a in answers]
    if not flags:
        base = hf.AutoModelForSequenceClassification.from_pretrained(any_folder(family), num_labels=3)
        adapted = PeftModel.from_pretrained(base, "out/checkpoint-2")
        assert_close(plain.output(adapted, tokenizer, "seq_cls", row["messages"]), logits)


@pytest.mark.parametrize(
    ("family", "flags"),
    [("qwen2", "--system 'a cat:'"), ("llama", "--tuner_type full"), ("bert", ""), ("roberta", "--pooling cls")],
)
def test_sentence_transformers_gives_the_same_embeddings(family, flags, any_folder):
    checkpoint = train(any_folder(family), CASES["infonce"], flags)
    answers = infer(checkpoint)
    export(checkpoint)
    texts = [row["messages"][0]["content"] for row in CASES["infonce"].rows]
    expected = SentenceTransformer("merged", device="cpu").encode_query(texts)
    assert_close([answer["response"] for answer in answers], expected)
    assert_close([answer["response"] for answer in infer("--model merged", "again.jsonl")], expected)


@pytest.mark.parametrize(("name", "family"), [("listwise", "qwen2"), ("generative", "qwen2"), ("pointwise", "bert")])
def test_an_exported_reranker_gives_the_same_scores(name, family, any_folder):
    case = CASES[name]
    answers = infer(checkpoint := train(any_folder(family), case))
    export(checkpoint)
    auto = hf.AutoModelForCausalLM if name == "generative" else hf.AutoModelForSequenceClassification
    model, tokenizer = auto.from_pretrained("merged"), hf.AutoTokenizer.from_pretrained("merged")
    for row, answer in zip(case.rows, answers, strict=True):
        assert_close(answer["response"], plain.row_outputs(model, tokenizer, case.task, row)[:, 0].sigmoid())
    if family == "bert":
        pair = row["messages"][0]["content"], row["positive_messages"][0][0]["content"]
        assert_close(answer["response"][:1], CrossEncoder("merged", device="cpu").predict([pair]))


@pytest.mark.parametrize(
    ("name", "family", "flags"), [("infonce", "qwen2", ""), ("single", "bert", "--tuner_type full")]
)
def test_a_resumed_run_ends_where_the_whole_run_does(name, family, flags, any_folder):
    flags += " --lora_dropout 0.1 --max_tokens_per_micro_batch 60"
    train(any_folder(family), CASES[name], flags)
    train(any_folder(family), CASES[name], f"{flags} --resume_from_checkpoint out/checkpoint-1 --output_dir resumed")
    ours, theirs = (weights(Path(folder, "checkpoint-2")) for folder in ("resumed", "out"))
    assert all(ours[key].equal(theirs[key]) for key in theirs)


def test_a_document_is_embedded_without_the_querys_instruction(model_folder):
    export(checkpoint := train(model_folder(), CASES["infonce"], "--system 'a cat:'"))
    model, server = SentenceTransformer("merged", device="cpu"), served(checkpoint)
    for kind, text in (("query", "a cat: red"), ("document", "red")):
        (found,) = server.post("/v1/embeddings", json={"input": "red", "input_type": kind}).json()["data"]
        assert_close(found["embedding"], model.encode(text))
        assert_close(found["embedding"], getattr(model, f"encode_{kind}")("red"))
    assert server.post("/v1/embeddings", json={"input": "red"}).status_code == 400
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]}
    assert "takes only text" in server.post("/v1/embeddings", json={"messages": [image], "input_type": "query"}).text


def test_a_checkpoint_goes_on_with_its_task_and_answers_rows_without_a_class(any_folder, capsys):
    checkpoint = train(any_folder("bert"), CASES["single"])
    assert main(argv("sft", any_folder("bert"), "rows.jsonl", f"{checkpoint} --max_steps 1 --output_dir on")) == 0
    tiny.write_jsonl(Path("rows.jsonl"), labelled(8, lambda index: index % 5 - 1))
    assert len(infer(checkpoint)) == 8 and "on 5 rows" in capsys.readouterr().out
    assert main(argv("sft", any_folder("bert"), "rows.jsonl", f"{checkpoint} --output_dir on")) == 2
    assert "has 3 classes, and the data 4" in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["", "--use_chat_template false"])
def test_an_embedding_of_images_is_used_as_it_was_trained(flags, vision_folder):
    checkpoint = train(vision_folder(), CASES["infonce"], flags)
    assert bool(open_task(parse(f"infer {checkpoint}".split()), None)[1].template) == (not flags)


def test_a_classifier_of_images(vision_folder, tmp_path):
    rows = [{"messages": tiny.chat("<image>how"), "images": [name], "label": name} for name in tiny_vision.IMAGES]
    tiny_vision.write_rows(tmp_path, rows)
    answers = infer(checkpoint := train(vision_folder(), CASES["single"], "--freeze_aligner false", rows))
    export(checkpoint)
    model, processor = (
        hf.AutoModelForImageTextToText.from_pretrained("merged"),
        hf.AutoProcessor.from_pretrained("merged"),
    )
    head = weights(Path("merged"))["score.weight"]
    for row, answer in zip(rows, answers, strict=True):
        state = model.model(**encode(processor, row, row["messages"], prompt=True)).last_hidden_state[0, -1]
        assert_close(answer["probabilities"], (head @ state).softmax(0))
    assert len({tuple(answer["probabilities"]) for answer in answers}) == 3


@pytest.mark.parametrize("name", ["infonce", "listwise"])
def test_documents_may_be_images(name, vision_folder, tmp_path):
    rows = [
        {"query": f"why {n}", "positive": "<image>", "positive_images": [[own]], "negative": ["<image>", "no"]}
        | {"negative_images": [[other], []]}
        for n, (own, other) in enumerate([("a.png", "b.png"), ("b.png", "wide.png")])
    ]
    tiny_vision.write_rows(tmp_path, rows)
    if name == "listwise":  # a chat template writes no image in the assistant's turn
        rows = [row | {"positive": [tiny.chat("<image>")], "negative": [tiny.chat("<image>"), "no"]} for row in rows]
    answers = infer(train(vision_folder(), CASES[name], rows=rows))
    assert min(logged(Path("out"), "grad_norm")) > 1e-3 and not Path("out/skipped_rows.jsonl").exists()
    assert len(set(answers[0]["response"])) == (3 if name == "listwise" else 32)


def served(checkpoint, key=""):
    options, source, encoder = open_task(parse(f"deploy {checkpoint} --served_model_name ours".split()), None)
    return TestClient(TaskServer(Predictor(choose_device(options, None), source, []), encoder, key).app())


def test_the_server_of_an_embedding(any_folder):
    answers = infer(checkpoint := train(any_folder("bert"), CASES["infonce"]))
    server, texts = served(checkpoint, "secret"), [answer["messages"][0]["content"] for answer in answers]
    client = openai.OpenAI(base_url="http://testserver/v1", api_key="secret", http_client=server)
    expected = torch.tensor([answer["response"] for answer in answers])
    assert_close([each.embedding for each in client.embeddings.create(model="ours", input=texts).data], expected)
    short = client.embeddings.create(model="ours", input=texts[0], dimensions=8).data[0].embedding
    assert_close(short, expected[0, :8] / expected[0, :8].norm())
    assert server.post("/v1/embeddings", json={"input": "a"}).status_code == server.get("/v1/models").status_code == 401
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "rows.jsonl"}}]}
    for body, cause in (
        ({"input": [1, 2]}, "`input`"),
        ({"input": ""}, "empty"),
        ({"input": "cat " * 500}, "128 tokens"),
        ({"input": "a", "dimensions": 33}, "1 to 32"),
        ({"input": "a", "temperature": 1}, "`temperature`"),
        ({"input": "a", "model": "other"}, "is not ours"),
        ({"messages": [image]}, "data: URLs"),
        ({"messages": 5}, "refused"),
        ([], "JSON object"),
    ):
        response = server.post("/v1/embeddings", json=body, headers={"Authorization": "Bearer secret"})
        assert response.status_code == 400 and cause in response.json()["error"]["message"], body


def test_the_servers_of_a_classifier_and_a_reranker(model_folder, monkeypatch, capsys):
    first = infer(checkpoint := train(model_folder(), CASES["single"], rows=NAMED))[0]
    server = served(checkpoint)
    (found,) = server.post("/classify", json={"input": first["messages"][0]["content"]}).json()["data"]
    assert found["label"] == first["response"] and found["probs"] == pytest.approx(first["probabilities"], abs=1e-5)
    reply = server.post("/v1/chat/completions", json={"messages": first["messages"]}).json()
    assert reply["choices"][0]["message"]["content"] == first["response"]
    monkeypatch.setattr("sys.stdin", io.StringIO(first["messages"][0]["content"]))
    assert main(f"infer {checkpoint}".split()) == 0 and f'"response": "{first["response"]}"' in capsys.readouterr().out

    train(model_folder(), CASES["listwise"], "--output_dir ranker")
    row = infer("--adapters ranker/checkpoint-2", "ranked.jsonl")[2]
    documents = [each[0]["content"] for each in row["positive_messages"] + row["negative_messages"]]
    body = {"query": row["messages"][0]["content"], "documents": documents, "top_n": 3}
    results = served("--adapters ranker/checkpoint-2").post("/v1/rerank", json=body).json()["results"]
    assert_close([each["relevance_score"] for each in results], sorted(row["response"], reverse=True)[:3])
    assert_close([each["relevance_score"] for each in results], [row["response"][each["index"]] for each in results])
    assert main(["sample", "--adapters", "ranker/checkpoint-2", "--dataset", "rows.jsonl"]) == 2
    assert "task is reranker" in capsys.readouterr().err
