"""A conversation in the terminal."""

import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

from swiftrl.console import notice, printable, say
from swiftrl.data.encode import Encoder
from swiftrl.data.loaded import LoadedRow, LoadRows
from swiftrl.data.rows import BadRow, Row, Unfit, with_system
from swiftrl.errors import UserError
from swiftrl.inference.generate import Generator
from swiftrl.inference.records import record_of
from swiftrl.inference.results import Results

TAG = re.compile("<(image|video)>")
HELP = "Type a message; end a line with \\ to go on with it. `clear` starts anew, and `exit` or Ctrl-D leaves."


class StreamPrinter:
    def __init__(self) -> None:
        self._shown = 0

    def show(self, text: str) -> None:
        whole = text.rstrip("\ufffd")  # a character may take several tokens
        print(printable(whole[self._shown :]), end="", flush=True)
        self._shown = max(self._shown, len(whole))

    def end(self, text: str) -> None:
        print(printable(text[self._shown :]), end="\n\n", flush=True)
        self._shown = 0


@dataclass
class ChatTurn:
    question: str
    media: dict[str, list[str]] = field(default_factory=dict)
    completion: str | None = None


@dataclass
class Chat:
    generator: Generator
    encoder: Encoder
    load: LoadRows
    results: Results | None
    history: list[ChatTurn] = field(default_factory=list)

    def run(self) -> None:
        with suppress(ImportError):
            import readline  # noqa: F401  (input() then edits lines, and keeps their history)
        say(f"{HELP} <image> or <video> in a message asks for a file." if self.encoder.multimodal else HELP)
        with suppress(EOFError):
            for turn in count():
                question = _read_message()
                if question.strip().lower() in ("exit", "quit"):
                    return
                if question.strip().lower() == "clear":
                    self.history = []
                elif question.strip():
                    self._respond_to(self._with_media(question), turn)

    def _with_media(self, question: str) -> ChatTurn:
        asked = ChatTurn(question)
        if self.encoder.multimodal:
            for kind in TAG.findall(question):
                name = _read(f"Path or URL of the {kind} <<< ").strip().strip("'\"")  # a dropped file comes in quotes
                asked.media.setdefault(f"{kind}s", []).append(name)
        return asked

    def _respond_to(self, asked: ChatTurn, turn: int) -> None:
        try:
            history, prompt = self._fitted([*self.history, asked])
        except (BadRow, UserError) as problem:
            return notice(f"that message is left out: {problem}.")
        if len(history) <= len(self.history):
            notice("the conversation has outgrown the model's context, so its beginning is forgotten.")
        printer = StreamPrinter()
        streams = self.generator.options.stream is not False
        (sample,) = self.generator.answer([prompt], turn, printer.show if streams else None)
        printer.end(sample.text)
        if sample.truncated:
            notice("the completion ran out of tokens. --max_new_tokens allows more, within the model's context.")
        asked.completion = sample.text
        self.history = history
        if self.results:
            self.results.add([record_of(sample, self.generator.source.tokenizer)])

    def _fitted(self, history: list[ChatTurn]) -> tuple[list[ChatTurn], LoadedRow]:
        """Drop the oldest turns until the prompt fits. Return the turns that are left, and their prompt."""
        while True:
            try:
                return history, self.load(self.encoder.encode(self._row(history), "infer"))[0]
            except Unfit:
                if not (history := history[1:]):
                    raise

    def _row(self, history: list[ChatTurn]) -> Row:
        turns = [turn for one in history for turn in (("user", one.question), ("assistant", one.completion))][:-1]
        messages = with_system([{"role": role, "content": text} for role, text in turns], self.generator.options.system)
        media = {name: [item for one in history for item in one.media.get(name, ())] for name in ("images", "videos")}
        fields = {name: items for name, items in media.items() if items}
        return Row("the chat", len(history), {}, messages, fields=fields)


def _read(prompt: str) -> str:
    """Read a line. Piped input gets no prompt, so that the output holds only the completions."""
    return input(prompt if sys.stdin.isatty() else "").encode(errors="replace").decode()


def _read_message() -> str:
    text = _read("<<< ")
    while text.endswith("\\"):
        text = f"{text[:-1]}\n{_read('... ')}"
    return text
