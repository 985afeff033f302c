"""Rows as the token ids that each method trains on, within the length limit."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from swiftrl.data.chat import ChatTemplate, Turn, token_ends
from swiftrl.data.rows import BadRow, Message, Row, Unfit, is_document
from swiftrl.data.skipped import Skipped

IGNORED = -100  # the label of a token that is not learnt

Example = dict[str, Any]


@dataclass
class Encoder:
    tokenizer: Any
    template: ChatTemplate | None  # None joins the messages as plain text
    loss_scale: str
    max_length: int
    truncation: str
    truncated: int = 0  # rows cut so far

    def __post_init__(self) -> None:
        # What the tokenizer puts before a text, such as BOS. Chat templates write theirs themselves.
        bare, dressed = (self.tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
        self._lead: list[int] = dressed[: dressed.index(bare[0])]

    def examples(self, rows: list[Row], method: str, skipped: Skipped) -> Iterator[Example]:
        """`row` in an example is its row's index in `rows`."""
        encode = {"sft": self.supervised, "dpo": self.pair, "grpo": self.prompt}[method]
        for index, row in enumerate(rows):
            try:
                yield {"row": index, **encode(row)}
            except BadRow as problem:
                skipped.add(row.file, row.line, problem)

    def supervised(self, row: Row) -> Example:
        ids, labels = self._labelled(row.messages)
        if self._too_long(len(ids)):
            keep = slice(-self.max_length, None) if self.truncation == "left" else slice(self.max_length)
            ids, labels = ids[keep], labels[keep]
            if all(label == IGNORED for label in labels[1:]):
                raise Unfit("truncation leaves nothing to learn")
            self.truncated += 1
        return {"input_ids": ids, "labels": [IGNORED, *labels[1:]]}

    def pair(self, row: Row) -> Example:
        assert row.rejected is not None
        (chosen, chosen_labels), (rejected, rejected_labels) = map(self._labelled, (row.messages, row.rejected))
        # The prompt is what the two have in common before either is scored.
        size = 0
        while chosen[size] == rejected[size] and (not size or chosen_labels[size] == rejected_labels[size] == IGNORED):
            size += 1
        prompt, chosen, rejected = chosen[:size], chosen[size:], rejected[size:]
        if not prompt or chosen == rejected:
            raise BadRow("the two replies have the same tokens, or no prompt in common")
        longer = max(len(chosen), len(rejected))
        if self._too_long(size + longer):
            if self.truncation == "left":
                prompt = prompt[size + longer - self.max_length :]
            else:
                room = max(0, self.max_length - size)
                chosen, rejected = chosen[:room], rejected[:room]
            if not prompt or chosen == rejected:
                raise Unfit("truncation leaves no prompt, or makes the two replies equal")
            self.truncated += 1
        return {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}

    def prompt(self, row: Row) -> Example:
        if self.template:
            ids = token_ends(self.tokenizer, self.template.render(row.messages, prompt=True))[0]
        else:
            ids = self._lead + token_ends(self.tokenizer, "".join(m["content"] for m in row.messages))[0]
        if not ids:
            raise BadRow("the prompt is empty")
        if self._too_long(len(ids)):
            ids = ids[-self.max_length :]
            self.truncated += 1
        return {"prompt": ids}

    def _too_long(self, length: int) -> bool:
        if length > self.max_length and self.truncation == "delete":
            raise Unfit(f"it is longer than --max_length {self.max_length}")
        return length > self.max_length

    def _labelled(self, messages: list[Message]) -> tuple[list[int], list[int]]:
        """Ids through the end of the last assistant turn, and their labels."""
        chat = None if is_document(messages) else self.template
        text, turns = chat.turns(messages) if chat else self._plain_turns(messages)
        ids, ends = token_ends(self.tokenizer, text)
        lead = [] if chat else self._lead
        ids, ends = lead + ids, [0] * len(lead) + ends
        labels = list(ids) if self.loss_scale == "all" else [IGNORED] * len(ids)
        last = 0
        for turn in turns:
            # One character can take several tokens, which then end at the same place.
            first, last = bisect_right(ends, turn.start), bisect_right(ends, ends[bisect_left(ends, turn.end)])
            learnt = messages[turn.message].get("loss", self.loss_scale != "last_round" or turn is turns[-1])
            labels[first:last] = ids[first:last] if learnt else [IGNORED] * (last - first)
        if all(label == IGNORED for label in labels[1:last]):
            raise BadRow("the row has no token to learn")
        return ids[:last], labels[:last]

    def _plain_turns(self, messages: list[Message]) -> tuple[str, list[Turn]]:
        text, turns = "", []
        for index, message in enumerate(messages):
            start = len(text)
            text += message["content"]
            if message["role"] == "assistant":
                text += "" if message["content"].endswith(self.tokenizer.eos_token) else self.tokenizer.eos_token
                turns.append(Turn(index, start, len(text)))
        return text, turns
