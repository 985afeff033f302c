"""Each loss, with its flags, its rows and its plain computation."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from swiftrl.cli import main
from tests import tiny
from tests.running import argv
from tests.tasks import plain
from tests.tasks.models import labelled, queries

ANSWERS = f"--generative_reranker_positive_token {plain.YES} --generative_reranker_negative_token {plain.NO}"
ROWS = 8
SAVED = "--max_steps 2 --save_strategy steps --save_steps 1 --add_version false --gradient_accumulation_steps 4"


@dataclass(frozen=True)
class Case:
    task: str
    flags: str
    rows: list
    loss: object

    @property
    def words(self):
        return f"--task_type {self.task} {self.flags} {ANSWERS * (self.task == 'generative_reranker')}"


def pairs(label):
    return queries(ROWS, negatives=lambda index: 0, label=label)


LISTS = queries(ROWS, "assistant")
EVERYTHING = (
    "--infonce_mask_fake_negative true --infonce_fake_neg_margin 0.02 --infonce_include_qq --infonce_include_dd"
)
CASES = {
    "single": Case("seq_cls", "", labelled(ROWS), plain.single_label),
    "multi": Case("seq_cls", "", labelled(ROWS, lambda n: [[0, 2], [], [1]][n % 3]), plain.multi_label),
    "regression": Case("seq_cls", "", labelled(ROWS, lambda n: n / 4 - 0.3), plain.regression),
    "infonce": Case("embedding", "", queries(ROWS), plain.infonce),
    "hard": Case("embedding", "--infonce_use_batch false", queries(ROWS), partial(plain.infonce, in_batch=False)),
    "masked": Case("embedding", EVERYTHING, queries(ROWS), partial(plain.infonce, margin=0.02, qq=True, dd=True)),
    "mrl": Case("embedding", """--mrl_dims '{"8": 2, "32": 1}'""", queries(ROWS), plain.matryoshka),
    "cosine": Case("embedding", "--loss_type cosine_similarity", pairs(lambda n: n / 10), plain.cosine),
    "contrastive": Case("embedding", "--loss_type contrastive", pairs(lambda n: n % 2), plain.contrastive),
    "online": Case("embedding", "--loss_type online_contrastive", pairs(lambda n: n % 2), plain.online_contrastive),
    "pointwise": Case("reranker", "", LISTS, plain.pointwise),
    "listwise": Case(
        "reranker", "--loss_type listwise_reranker --listwise_reranker_temperature 2", LISTS,
        partial(plain.listwise, temperature=2),
    ),
    "generative": Case("generative_reranker", "", LISTS, plain.pointwise),
    "generative_listwise": Case("generative_reranker", "--loss_type listwise_reranker", LISTS, plain.listwise),
}  # fmt: skip


def train(folder, case, flags="", rows=None):
    data = tiny.write_jsonl(Path("rows.jsonl"), rows or case.rows)
    assert main(argv("sft", folder, data, f"{SAVED} {case.words} --val_dataset {data} --eval_steps 2 {flags}")) == 0
    return f"--{'model' if 'full' in flags else 'adapters'} out/checkpoint-2"
