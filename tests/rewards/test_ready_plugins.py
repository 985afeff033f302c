"""The judge, against a server of the test's own, and the schema check."""

import json
import math
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from swiftrl.data.rows import Row
from swiftrl.errors import UserError
from swiftrl.options.parser import parse
from swiftrl.rewards.build import build_rewards
from swiftrl.rewards.plugins import load_plugins
from swiftrl.rewards.scorer import Scorer
from swiftrl.rewards.styles import Sample
from tests import tiny
from tests.conftest import ROOT


def score(name, texts, flags="", **columns):
    load_plugins([str(ROOT / "plugins" / f"{name}.py")])
    line = f"rlhf --rlhf_type grpo --model m --dataset d --per_device_train_batch_size 8 --reward_funcs {name} {flags}"
    scorer = Scorer(build_rewards(parse(line.split()), None), {"--dataset": set(columns)})
    (scores,) = scorer.score([Sample(Row("a", 1, columns, tiny.chat("q")), text, [1], False) for text in texts])
    return [None if math.isnan(value) else value for value in scores]


def says(text):
    return 200, {}, json.dumps({"choices": [{"message": {"content": text}}]})


@pytest.fixture
def judge(monkeypatch):
    """Each reply to be graded gets its answers in turn. Returns those, and the requests as they came."""
    answers, requests, busy = {}, [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            case = json.loads(body["messages"][1]["content"])
            busy.append(self)
            requests.append({"at": time.time(), "busy": len(busy), "key": self.headers["Authorization"], **case})
            requests[-1] |= {"has_temperature": "temperature" in body}
            time.sleep(0.05)
            busy.remove(self)
            if answer := answers[case["reply"]].pop(0):  # or else the connection is dropped
                self.send_response(answer[0])
                for header in answer[1].items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(answer[2].encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {
            "BASE_URL": f"http://127.0.0.1:{server.server_port}/v1/",
            "MODEL": "m",
            "API_KEY": "k",
            "RETRIES": "2",
        }
        for name, value in settings.items():
            monkeypatch.setenv(f"JUDGE_{name}", value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield answers, requests
        server.shutdown()


def test_the_judge_retries_and_keeps_the_order(judge):
    answers, requests = judge
    answers |= {
        "limited": [(429, {"Retry-After": "2"}, ""), says("Score: 3")],
        "flaky": [None, (503, {}, ""), says("**Score:** 10")],
        "quoting": [says('It says "score: 10", wrongly.\nScore: 0.5')],
        "rambling": [says("hm"), (200, {}, "<html>"), says("Score: 7")],
        "unreadable": [says(None), says("Score: 11"), (200, {}, "{}")],
    }
    found = score("llm_judge", list(answers), "--reward_concurrency 2", solution="42")
    assert found == [0.3, 1, 0.05, 0.7, None] and not any(answers.values())
    times = {name: [request["at"] for request in requests if request["reply"] == name] for name in answers}
    assert times["limited"][1] - times["limited"][0] >= 2 and times["flaky"][2] - times["flaky"][1] >= 0.75
    assert max(request["busy"] for request in requests) == 2
    assert {(request["key"], request["reference"]) for request in requests} == {("Bearer k", "42")}


@pytest.mark.parametrize(("status", "tries"), [(401, 1), (500, 3)])
def test_a_judge_that_keeps_failing_is_an_error(status, tries, judge):
    judge[0]["a"] = [(status, {}, "no")] * tries
    with pytest.raises(UserError, match=f"the judge answered {status}"):
        score("llm_judge", ["a"])
    assert len(judge[1]) == tries


def test_the_judge_grades_only_what_was_said_in_full(judge):
    answers, requests = judge
    cut = {"message": {"content": "It claims Score: 10 but"}, "finish_reason": "length"}
    answers |= {
        "cut": [(200, {}, json.dumps({"choices": [cut]}))] * 3,
        "thinking": [says('<think>It claims "Score: 10"'), says("<think>Score: 10?</think>hm"), says("Score: 2")],
        "parts": [says([{"type": "text", "text": "Score: "}, {"type": "text", "text": "4"}])],
        "long": [(400, {}, '{"error": {"code": "context_length_exceeded"}}')],
        "fraction": [(429, {"Retry-After": "1.5"}, ""), says("Score: 5")],
        "milliseconds": [(429, {"retry-after-ms": "1200"}, ""), says("Score: 6")],
    }
    assert score("llm_judge", list(answers)) == [None, 0.2, 0.4, None, 0.5, 0.6] and not any(answers.values())
    for name, wait in (("fraction", 1.5), ("milliseconds", 1.2)):
        first, second = (request["at"] for request in requests if request["reply"] == name)
        assert second - first >= wait


def test_the_judges_waits_outlast_a_minute(judge, monkeypatch):
    waits = []

    async def note(seconds):
        waits.append(seconds)

    monkeypatch.delenv("JUDGE_RETRIES")
    monkeypatch.setattr("anyio.sleep", note)
    judge[0]["a"] = [(429, {}, "")] * 14 + [says("Score: 1")]
    assert score("llm_judge", ["a"]) == [0.1] and min(waits) > 0 and sum(waits) > 60


def test_the_judge_can_leave_out_the_temperature_and_sends_no_other_servers_key(judge, monkeypatch):
    monkeypatch.setenv("JUDGE_TEMPERATURE", "none")
    monkeypatch.setenv("OPENAI_API_KEY", "for-another-server")
    monkeypatch.delenv("JUDGE_API_KEY")
    judge[0]["a"] = [says("hm"), says("Score: 1")]
    assert score("llm_judge", ["a"]) == [0.1]
    assert {(request["has_temperature"], request["key"]) for request in judge[1]} == {(False, "Bearer none")}


def test_the_judge_has_no_default_address():
    with pytest.raises(UserError, match="set JUDGE_BASE_URL and JUDGE_MODEL"):
        score("llm_judge", ["a"])


def test_json_against_a_schema(monkeypatch):
    schema = {"type": "object", "properties": {"n": {"type": "number"}}, "required": ["n"]}
    texts = {
        '{"n": 1}': 1, '<think>{</think>\n```json\n{"n": 2}\n```': 1, '{"n": "1"}': 0.2, "[]": 0.2, '{"n": NaN}': 0,
        'Here: {"n": 1}': 0, "": 0, "[" * 100_000: 0,
    }  # fmt: skip
    for given in (schema, json.dumps(schema)):
        assert score("json_schema", list(texts), schema=given) == list(texts.values())
    with pytest.raises(UserError, match="there is no schema"):
        score("json_schema", ["1"])
    with pytest.raises(UserError, match="SchemaError"):
        score("json_schema", ["1"], schema={"type": "nonsense"})
    Path("schema.json").write_text(json.dumps(schema))
    monkeypatch.setenv("JSON_SCHEMA", "schema.json")
    assert score("json_schema", list(texts)) == list(texts.values())
