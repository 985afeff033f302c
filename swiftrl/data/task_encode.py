"""A task's row as token ids: one text for a classifier, and several for an embedding or a reranker."""

import re
from dataclasses import dataclass, field, replace

from swiftrl.data.encode import UNLIMITED, Encoder, Example, check_media
from swiftrl.data.labels import Classes
from swiftrl.data.media.sources import with_found_paths
from swiftrl.data.rows import MEDIA, BadRow, Message, Row, Unfit
from swiftrl.data.task_rows import NEGATIVES, POSITIVES, Label, with_document
from swiftrl.data.truncate import within_limit
from swiftrl.data.turns import token_ends

PAIR_LOSSES = ("cosine_similarity", "contrastive", "online_contrastive")
# The prompt that Qwen's generative rerankers were trained with.
JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


@dataclass(frozen=True)
class Text:
    ids: list[int]
    media: bytes | None = None
    second_segment: int = 0  # where BERT's token type 1 begins; 0 if the model takes no token types
    is_truncated: bool = False


@dataclass(frozen=True)
class Task:
    name: str
    is_encoder: bool = False  # a BERT-like model
    classes: Classes | None = None
    loss: str | None = None  # None where nothing trains, and so rows need no label and no positive
    least_documents: int = 1
    most_negatives: int | None = None  # that are ever read


@dataclass
class TaskEncoder(Encoder):
    task: Task = field(default=Task("seq_cls"))

    def __post_init__(self) -> None:
        super().__post_init__()
        bare, whole = (self.tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
        # A decoder's embedding is read at an end token, which many tokenizers do not add.
        self.adds_end_token = whole[-1] == bare[-1] and not self.task.is_encoder
        self._renderer = Encoder(
            self.tokenizer, self.template, "last_round", UNLIMITED, "delete", self.enable_thinking, None,
            self.multimodal, self.preserve_thinking, self.add_non_thinking_prefix,
        )  # fmt: skip

    def _encode(self, row: Row, method: str) -> list[Example]:
        task, location = self.task, f"{row.file}:{row.line}"
        check_media(row.fields.keys() & MEDIA, location, self.multimodal)
        row = with_found_paths(row)
        positives, negatives = (len(row.fields.get(side, ())) for side in (POSITIVES, NEGATIVES))
        target = self._target(row, positives, negatives)
        positives = 1 if task.loss in PAIR_LOSSES else positives
        negatives = negatives if task.most_negatives is None else min(negatives, task.most_negatives)
        is_reranker = "reranker" in task.name
        sides = [(POSITIVES, index) for index in range(positives)] + [(NEGATIVES, index) for index in range(negatives)]
        rows = [row] * (not is_reranker) + [with_document(row, *side, after_query=is_reranker) for side in sides]
        texts = list(map(self._fitted, rows))
        example = {
            "input_ids": [token for text in texts for token in text.ids],
            "lengths": [len(text.ids) for text in texts],
            "second_segments": [text.second_segment for text in texts],
            "text_media": [text.media for text in texts],
            "positives": 0 if is_reranker and target == [0] else positives,
            "target": target,
            "truncated": any(text.is_truncated for text in texts),
            "problems": self._problems(row.messages),
        }
        return [example | {"tokens": sum(len(text.ids) for text in texts)}]

    def _target(self, row: Row, positives: int, negatives: int) -> list[float] | None:
        task, label = self.task, row.fields.get("label")
        if not task.classes and not positives and (task.loss or (task.name != "embedding" and not negatives)):
            raise BadRow("the query has no positive document, in `positive_messages` or `positive`")
        if task.least_documents > 1 + negatives:
            raise BadRow(f"the query has too few negatives: --loss_type {task.loss} needs {task.least_documents - 1}")
        try:
            return self._label(label)
        except BadRow:
            if task.loss:
                raise
            return None  # a row is answered whatever its label, such as a test set's -1

    def _label(self, label: Label | None) -> list[float] | None:
        loss = self.task.loss or ""
        if label is None:
            if self.task.classes or loss in PAIR_LOSSES:
                raise BadRow("there is no `label`")
            return None
        if self.task.classes:
            return self.task.classes.numbers(label)
        if isinstance(label, str | list) or abs(label) > 1:
            raise BadRow("a pair's `label` is not a number from -1 to 1")
        if ("contrastive" in loss or "reranker" in loss) and label not in (0, 1):
            raise BadRow(f"--loss_type {loss} needs a `label` of 0 or 1")
        if loss in ("infonce", "listwise_reranker") and label <= 0:
            raise BadRow(f"the `label` says that the positive is none, which --loss_type {loss} cannot read")
        return [float(label)]

    def _fitted(self, row: Row) -> Text:
        """Too long a text loses part of its longest message, so that what the template writes around it stays."""
        row = within_limit(row, self.max_length, self.truncation, self._count_tokens)
        text, messages = self._text(row), list(row.messages)
        while (excess := len(text.ids) - self.max_length) > 0:
            ends = [token_ends(self.tokenizer, message["content"])[1] for message in messages]
            index, *others = sorted(range(len(messages)), key=lambda index: -len(ends[index]))
            if self.truncation == "delete" or len(ends[index]) <= 1:
                raise Unfit(f"it is longer than --max_length {self.max_length}")
            own, content = ends[index], messages[index]["content"]
            above_next = len(own) - (len(ends[others[0]]) if others else 1)
            cut = min(excess, max(above_next, min(-(-excess // 2), len(own) // 2)))
            kept = content[own[cut - 1] :] if self.truncation == "left" else content[: own[-cut - 1]]
            messages[index] = messages[index] | {"content": kept if kept != content else content[:-1]}
            text = replace(self._text(replace(row, messages=messages)), is_truncated=True)
        return text

    def _text(self, row: Row) -> Text:
        task, messages = self.task, row.messages
        if task.is_encoder:
            return self._for_encoder(messages)
        if task.name == "embedding" and not self.template and not row.fields.keys() & MEDIA:
            ids = self.tokenizer(_joined(messages), verbose=False)["input_ids"]
            return Text(ids + [self.tokenizer.eos_token_id] * self.adds_end_token)
        if task.name == "generative_reranker":
            instruction, query, document = _parts(messages)
            if takes_documents(self.tokenizer.chat_template):
                turns = zip(("system", "query", "document"), (instruction, query, document), strict=True)
                given = [{"role": role, "content": content} for role, content in turns if content]
                return Text(self.prompt_ids(self.tokenizer.apply_chat_template(given, tokenize=False)))
            question = f"<Instruct>: {instruction or INSTRUCTION}\n<Query>: {query}\n<Document>: {document}"
            system = JUDGE if self.template else f"{JUDGE}\n"
            row = replace(row, messages=[{"role": "system", "content": system}, {"role": "user", "content": question}])
        elif self.template and self.template.has_thinking_switch and self.enable_thinking is None:
            # As `apply_chat_template` renders it when it is given no setting.
            settings = {"enable_thinking": self.template.thinks_by_default} | row.fields.get("chat_template_kwargs", {})
            row = replace(row, fields=row.fields | {"chat_template_kwargs": settings})
        if row.messages[-1]["role"] == "assistant":
            example = self._renderer.for_reward_model(row)
            return Text(example["input_ids"], example["media"])
        (example,) = self._renderer.encode(row, "infer")
        return Text(example["prompt"], example["media"])

    def _for_encoder(self, messages: list[Message]) -> Text:
        """A conversation of several turns is a pair of texts, whose second is the last turn."""
        is_pair = sum(message["role"] != "system" for message in messages) > 1 and self.task.name != "embedding"
        texts = [_joined(messages[:-1]), messages[-1]["content"]] if is_pair else [_joined(messages)]
        encoded = self.tokenizer(*texts, verbose=False)
        types = encoded.get("token_type_ids") or []
        return Text(encoded["input_ids"], second_segment=types.index(1) if 1 in types else 0)


def takes_documents(chat_template: object) -> bool:
    """Whether it is a reranker's own template, with the roles `query` and `document`."""
    return all(re.search(f"role.{{1,12}}[\"']{role}[\"']", str(chat_template)) for role in ("query", "document"))


def _joined(messages: list[Message]) -> str:
    return " ".join(filter(None, (message["content"] for message in messages)))


def _parts(messages: list[Message]) -> tuple[str, str, str]:
    """The instruction, the query and the document. A document's own instruction overrides the query's."""
    instructions = [message["content"] for message in messages if message["role"] == "system"]
    *query, document = (message for message in messages if message["role"] != "system")
    return "".join(instructions[-1:]), _joined(query), document["content"]
