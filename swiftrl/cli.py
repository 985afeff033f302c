"""The `swiftrl` command: pick a subcommand, and turn users' mistakes into exit code 2."""

import os
import sys

from swiftrl.errors import UserError
from swiftrl.options.parser import parse


def main(argv: list[str] | None = None) -> int:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    try:
        options = parse(sys.argv[1:] if argv is None else argv)
        from swiftrl.commands.train import run  # after parsing, which keeps --help quick

        run(options)
    except UserError as error:
        print(f"swiftrl: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("swiftrl: interrupted", file=sys.stderr)
        return 130
    return 0
