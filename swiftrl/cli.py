"""The `swiftrl` command: pick a subcommand, and turn users' mistakes into exit code 2."""

import errno
import io
import os
import sys
import threading
import traceback
from contextlib import nullcontext, redirect_stderr
from importlib import import_module

from swiftrl.commands.failures import Failure, leave, watchdog
from swiftrl.commands.print_config import print_config
from swiftrl.console import outlast_output, printable, quieten_libraries, say
from swiftrl.errors import Stopped, UserError, first_line
from swiftrl.options.environment import RELAUNCHED, is_launched
from swiftrl.options.parser import parse
from swiftrl.redact import redacted

# The module in `commands` and the function that runs each command. All other commands train.
RUNNERS = {
    "data": ("data", "preview"), "rollout": ("rollout", "serve"), "infer": ("infer", "infer"),
    "export": ("export", "export"), "deploy": ("deploy", "deploy"), "sample": ("sample", "sample"),
    "eval": ("evaluate", "evaluate"),
}  # fmt: skip
WRITE_WEIGHTS = {"sft", "pt", "rlhf", "train", "export", "merge-lora", "merge_lora"}


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a completion may hold what the terminal's encoding cannot
    if RELAUNCHED in os.environ:
        watchdog.start()
    words = sys.argv[1:] if argv is None else argv
    if WRITE_WEIGHTS.intersection(words[:1]):
        outlast_output()
        threading.excepthook = _unless_disk_full
    try:
        return _run(words)
    except UserError as error:
        failure = Failure(2, f"swiftrl: error: {printable(redacted(str(error)))}")
    except Stopped as stopped:
        if not stopped.code:
            say(str(stopped))
            return 0
        failure = Failure(stopped.code, f"swiftrl: {printable(str(stopped))}")
    except KeyboardInterrupt:
        failure = Failure(130, "swiftrl: interrupted")
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        failure = _explained(error)
        if not is_launched() and failure.text.endswith(traceback.format_exc().rstrip()):
            raise
    if is_launched():
        leave(failure)
    return failure.shown()


def _is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _unless_disk_full(failed: threading.ExceptHookArgs) -> None:
    """Hide a thread's disk-full error. TensorBoard's writer thread also raises it in the trainer, which explains it."""
    if not _is_disk_full(failed.exc_value):
        threading.__excepthook__(failed)


def _explained(error: Exception) -> Failure:
    rank = os.environ.get("RANK", 0)
    if _is_disk_full(error):
        fix = "Free disk space, or check the quota. Resume a run with --resume_from_checkpoint auto."
        return Failure(2, f"swiftrl: error: a file cannot be written ({printable(first_line(error))}). {fix}")
    if is_launched() and "Timed out waiting" in str(error):
        return Failure(1, f"swiftrl: rank {rank} waited longer than --ddp_timeout for another.")
    return Failure(1, f"swiftrl: rank {rank} failed.\n{redacted(traceback.format_exc().rstrip())}")


def _run(words: list[str]) -> int:
    """Import a command only once it is chosen, which keeps --help and --print_config quick."""
    has_work = words[1:] and not {"-h", "--help"} & set(words)
    if words[:1] == ["plan"] and has_work:
        quieten_libraries()
        from swiftrl.commands.plan import plan

        return plan(words[1:])
    if words[:1] == ["plan"]:
        words = ["plan", "--help"]
    if words[:1] == ["report"]:
        from swiftrl.commands.report import report

        return report(words)
    if words[:1] == ["compare"] and has_work:
        quieten_libraries()
        from swiftrl.commands.compare import compare

        return compare(words[1:])
    if words[:1] == ["compare"]:
        words = ["compare", "--help"]
    if has_work and words[0] in ("train", "chat", "api", "export"):
        from swiftrl.commands.llama_factory import equivalent_words, is_their_export

        if words[0] != "export" or is_their_export(words[1:]):
            words = equivalent_words(words[1:], words[0])
    # The process that started the ranks has given the notices about flags.
    with redirect_stderr(io.StringIO()) if RELAUNCHED in os.environ else nullcontext():
        options = parse(words)
    if options.print_config:
        return print_config(options)
    quieten_libraries()
    if options.command == "sample" or (options.command == "infer" and options.has_validation):
        outlast_output()
    module, function = RUNNERS.get(options.command, ("train", "run"))
    return int(getattr(import_module(f"swiftrl.commands.{module}"), function)(options))
