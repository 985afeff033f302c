"""The argparse parser, built from the flag declarations, with ms-swift's value syntax."""

import argparse
from typing import Any, NoReturn

from swiftrl import __version__
from swiftrl.errors import UserError, did_you_mean
from swiftrl.options import foreign
from swiftrl.options.checks import check
from swiftrl.options.flag import DERIVED, Flag, flags_of
from swiftrl.options.options import COMMON_TOPICS, METHOD_TOPICS, Options
from swiftrl.options.resolve import resolve

COMMANDS = {
    "sft": ("Supervised fine-tuning on conversations.", COMMON_TOPICS),
    "pt": ("Continued pre-training: sft on plain text, learning every token.", COMMON_TOPICS),
    "rlhf": ("Learn from preference pairs (DPO) or from rewards (GRPO).", METHOD_TOPICS["grpo"]),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parse(argv: list[str]) -> Options:
    """A command line as resolved and checked options."""
    if argv and not argv[0].startswith("-") and argv[0] not in COMMANDS:
        raise UserError(f"there is no command {argv[0]!r}.{did_you_mean(argv[0], COMMANDS)} Use {', '.join(COMMANDS)}.")
    namespace, extra = build_parser().parse_known_args([_with_underscores(word) for word in argv or ["--help"]])
    texts = vars(namespace)
    command = texts.pop("command")
    flags = {flag.name: flag for topic in COMMANDS[command][1] for flag in flags_of(topic)}
    foreign.handle(extra, command, flags)
    values: dict[str, Any] = {
        name: [flags[name].convert(item) for item in text] if flags[name].is_list else flags[name].convert(text)
        for name, text in texts.items()
    }
    options = Options(command=command, given=frozenset(values), **values)
    resolve(options)
    check(options)
    return options


def build_parser() -> Parser:
    parser = Parser(prog="swiftrl", description="Post-train language models.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"swiftrl {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands", metavar="COMMAND")
    for name, (summary, topics) in COMMANDS.items():
        usage = f"swiftrl {name} --model MODEL --dataset FILE [--flag VALUE ...]"
        command = commands.add_parser(
            name, prog=f"swiftrl {name}", help=summary, description=summary, usage=usage, allow_abbrev=False
        )
        for topic in topics:
            group = command.add_argument_group(topic.__doc__)
            for flag in flags_of(topic):
                names = [f"--{spelling}" for spelling in (flag.name, *flag.spec.aliases)]
                group.add_argument(
                    *names, default=argparse.SUPPRESS, help=describe(flag).replace("%", "%%"), **_arity(flag)
                )
    return parser


def describe(flag: Flag) -> str:
    """A flag's help, with its choices and its default."""
    text = flag.spec.help
    if flag.spec.choices:
        text += f" One of: {', '.join(flag.spec.choices)}."
    if flag.default not in (DERIVED, None, []):
        text += f" Default: {' '.join(flag.default) if flag.is_list else str(flag.default).lower()}."
    return text


def _arity(flag: Flag) -> dict[str, Any]:
    metavar = {bool: "BOOL", int: "N", float: "X", str: "TEXT"}[flag.kind]
    if flag.kind is bool:
        return {"metavar": metavar, "nargs": "?", "const": "true"}
    return {"metavar": metavar, "nargs": "+" if flag.is_list else None}


def _with_underscores(word: str) -> str:
    name, equals, value = word.partition("=")
    if not name.startswith("--") or not name[2:3].isalpha() or " " in name:
        return word
    return "--" + name[2:].replace("-", "_") + equals + value
