"""The file of completions. Each batch is on the disk before the next is sampled."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from swiftrl.data.media.sources import without_url_secrets
from swiftrl.errors import UserError, require
from swiftrl.options.options import Options
from swiftrl.options.stored import own_checkpoint
from swiftrl.rewards.styles import Sample
from swiftrl.runs.folder import json_line


class Results:
    def __init__(self, options: Options) -> None:
        """Create the file at once, so that a bad path fails before any sampling."""
        trained = own_checkpoint(options)
        folder = trained if trained and (trained / "args.json").is_file() else Path("result", Path(options.model).name)
        self.path = Path(options.result_path or folder / "infer_result" / f"{datetime.now():%Y%m%d-%H%M%S}.jsonl")
        self.path = self.path.expanduser().absolute()
        if options.result_path:
            require(
                not (self.path.is_file() and self.path.stat().st_size),
                f"{self.path} holds earlier completions. Give another --result_path.",
            )
            self.add([])
        else:
            with self._writing():
                self.path = _claim(self.path)

    def add(self, records: Iterable[dict[str, Any]]) -> None:
        with self._writing(), self.path.open("a", encoding="utf-8", errors="backslashreplace") as stream:
            stream.writelines(map(json_line, records))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise UserError(f"{self.path} cannot be written: {error.strerror}. Give another --result_path.") from None

    def close(self) -> None:
        if self.path.is_file() and not self.path.stat().st_size:
            self.path.unlink()


def _claim(wanted: Path) -> Path:
    """Create an empty file of this name, numbered if that exists: two commands may start in the same second."""
    path, number = wanted, 1
    while True:
        try:
            path.touch(exist_ok=False)
            return path
        except FileExistsError:
            number += 1
            path = wanted.with_stem(f"{wanted.stem}-{number}")


def record_of(sample: Sample) -> dict[str, Any]:
    """Return a line of the results file, as ms-swift writes it, with the row's other columns."""
    row = sample.row
    own = {
        "response": sample.text,
        "labels": row.columns.get("labels"),
        "messages": sample.messages,
        **({"rollout_infos": sample.infos} if sample.transcript else {}),
        "finish_reason": "length" if sample.truncated else "stop",
    }
    return own | {name: value for name, value in without_url_secrets(row).as_record().items() if name not in own}
