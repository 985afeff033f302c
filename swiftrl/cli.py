"""The `swiftrl` command: pick a subcommand, and turn users' mistakes into exit code 2."""

import fcntl
import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr

from swiftrl.console import printable, quieten_libraries
from swiftrl.errors import UserError
from swiftrl.options.environment import RELAUNCHED
from swiftrl.options.parser import parse


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a reply may hold what the terminal's encoding cannot
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except UserError as error:
        with _once_a_node():
            print(f"swiftrl: error: {printable(str(error))}", file=sys.stderr, flush=True)
        return 2
    except KeyboardInterrupt:
        print("swiftrl: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


@contextmanager
def _once_a_node() -> Iterator[None]:
    """Ranks mostly meet the same mistake. The others wait for the first, since a rank's exit ends them all."""
    if not os.path.isdir(folder := os.environ.get(RELAUNCHED, "")):
        yield
        return
    with open(os.path.join(folder, "said"), "a") as said:
        fcntl.flock(said, fcntl.LOCK_EX)
        with redirect_stderr(io.StringIO()) if os.fstat(said.fileno()).st_size else nullcontext():
            yield
        said.write("yes")


def _run(words: list[str]) -> int:
    """Commands are imported once chosen, which keeps --help and --print_config quick."""
    if words[:1] == ["train"] and words[1:] and not {"-h", "--help"} & set(words):
        from swiftrl.commands.llama_factory import equivalent_words

        words = equivalent_words(words[1:])
    # The process that started the ranks has given the notices about flags.
    with redirect_stderr(io.StringIO()) if RELAUNCHED in os.environ else nullcontext():
        options = parse(words)
    if options.print_config:
        print(json.dumps(options.as_dict(), indent=2))
        return 0
    quieten_libraries()
    if options.command == "data":
        from swiftrl.commands.data import preview

        return preview(options)
    from swiftrl.commands.train import run

    return run(options, words)
