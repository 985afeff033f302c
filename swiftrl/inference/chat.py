"""A conversation in the terminal."""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

from swiftrl.console import notice, printable, say
from swiftrl.data.encode import Encoder, Example
from swiftrl.data.rows import BadRow, Row, Unfit, with_system
from swiftrl.errors import UserError
from swiftrl.inference.generate import Generator
from swiftrl.inference.results import Results, record_of

TAG = re.compile("<(image|video)>")
HELP = "Type a message; end a line with \\ to go on with it. `clear` starts anew, and `exit` or Ctrl-D leaves."


class Typing:
    """Prints a reply as it grows."""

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
class Round:
    question: str
    media: dict[str, list[str]] = field(default_factory=dict)
    reply: str | None = None


@dataclass
class Chat:
    generator: Generator
    encoder: Encoder
    load: Callable[[list[Example]], list[Example]]
    results: Results | None
    rounds: list[Round] = field(default_factory=list)

    def run(self) -> None:
        with suppress(ImportError):
            import readline  # noqa: F401  (input() then edits lines, and keeps their history)
        say(HELP + " <image> or <video> in a message asks for a file." * bool(self.encoder.multimodal))
        with suppress(EOFError):
            for turn in count():
                question = _read_message()
                if question.strip().lower() in ("exit", "quit"):
                    return
                if question.strip().lower() == "clear":
                    self.rounds = []
                elif question.strip():
                    self._reply_to(self._with_media(question), turn)

    def _with_media(self, question: str) -> Round:
        asked = Round(question)
        for kind in TAG.findall(question) if self.encoder.multimodal else ():
            name = _read(f"Path or URL of the {kind} <<< ").strip().strip("'\"")  # a dropped file comes in quotes
            asked.media.setdefault(f"{kind}s", []).append(name)
        return asked

    def _reply_to(self, asked: Round, turn: int) -> None:
        try:
            rounds, prompt = self._fitted([*self.rounds, asked])
        except (BadRow, UserError) as problem:
            return notice(printable(f"that message is left out: {problem}."))
        if len(rounds) <= len(self.rounds):
            notice("the conversation has outgrown the model's context, so its beginning is forgotten.")
        typing, streams = Typing(), self.generator.options.stream is not False
        (sample,) = self.generator.answer([prompt], turn, typing.show if streams else None)
        typing.end(sample.text)
        if sample.truncated:
            notice("the reply ran out of tokens. --max_new_tokens allows more, within the model's context.")
        asked.reply, self.rounds = sample.text, rounds
        if self.results:
            self.results.add([record_of(sample)])

    def _fitted(self, rounds: list[Round]) -> tuple[list[Round], Example]:
        """The last rounds that fit, and their prompt."""
        while True:
            try:
                return rounds, self.load(self.encoder.encode(self._row(rounds), "infer"))[0]
            except Unfit:
                if not (rounds := rounds[1:]):
                    raise

    def _row(self, rounds: list[Round]) -> Row:
        turns = [turn for one in rounds for turn in (("user", one.question), ("assistant", one.reply))][:-1]
        messages = with_system([{"role": role, "content": text} for role, text in turns], self.generator.options.system)
        media = {name: [item for one in rounds for item in one.media.get(name, ())] for name in ("images", "videos")}
        return Row(
            "the chat", len(rounds), {}, messages, fields={name: items for name, items in media.items() if items}
        )


def _read(prompt: str) -> str:
    """Piped messages get no prompt, which leaves the replies alone in the output."""
    return input(prompt if sys.stdin.isatty() else "").encode(errors="replace").decode()


def _read_message() -> str:
    text = _read("<<< ")
    while text.endswith("\\"):
        text = f"{text[:-1]}\n{_read('... ')}"
    return text
