"""What swiftrl prints. Only rank 0 prints, and lines go above the progress bar."""

import io
import logging
import os
import re
import sys
import warnings
from typing import Any, TextIO

from swiftrl.redact import redacted

QUIET_LOGGERS = ("trl", "accelerate", "math_verify", "bitsandbytes", "kernels", "vllm", "torch.utils.cpp_extension")


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def is_debugging() -> bool:
    return os.environ.get("LOG_LEVEL", "").upper() == "DEBUG"


def say(text: str, stream: TextIO | None = None, in_colour: bool = False) -> None:
    """Print on rank 0. Control characters are escaped, since any name may come from a user's data."""
    from tqdm import tqdm  # slow to import, and --help never needs it

    if is_first_rank():
        stream = stream or sys.stdout
        tqdm.write(text if in_colour else printable(text), file=stream)
        stream.flush()


def notice(text: str) -> None:
    say(f"note: {redacted(text)}", sys.stderr)


def quoted(text: str, limit: int = 100) -> str:
    """Return text from data or a model as one quoted line, cut to `limit`, with its control characters escaped."""
    return repr(text if len(text) <= limit else text[:limit] + "...")


def printable(text: str) -> str:
    """Escape the control characters of a text, except for newlines and tabs."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


class _ErrorIgnoringFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def outlast_output() -> None:
    """Drop any output that cannot be written from now on, so that a closed terminal or pipe does not end a run."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) and stream is getattr(sys, f"__{name}__"):
            file = io.BufferedWriter(_ErrorIgnoringFile(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(file, stream.encoding, "backslashreplace", line_buffering=True))


def quieten_libraries() -> None:
    """Silence libraries' warnings about what swiftrl does on purpose, even at import. LOG_LEVEL=DEBUG keeps them."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # or it warns in every forked process
    if not is_debugging():
        for name in ("TRANSFORMERS_VERBOSITY", "DATASETS_VERBOSITY"):
            os.environ.setdefault(name, "error")
        for name in ("TORCH_CPP_LOG_LEVEL", "VLLM_LOGGING_LEVEL"):
            os.environ.setdefault(name, "ERROR")
        for name in QUIET_LOGGERS:
            logging.getLogger(name).setLevel(logging.ERROR)
        # DeepSpeed sets its own level, and calls collectives that torch has renamed.
        logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
        warnings.filterwarnings("ignore", "This DataLoader will create")  # swiftrl gives its own notice, once
        warnings.filterwarnings("ignore", "Attempting to save a model with offloaded modules")  # by llm-compressor
        # With new tokens PEFT saves both layers whole, and so some of their tensors under two names.
        warnings.filterwarnings("ignore", "Setting `save_embedding_layers` to `True`")
        duplicate_keys = r"Found unexpected adapter keys: \[('\S+(tokens_delta|to_save.weight)',? ?)+\]"
        warnings.filterwarnings("ignore", duplicate_keys)
