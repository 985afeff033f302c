"""The argparse parser, built from the flag declarations, with ms-swift's value syntax."""

import argparse
from typing import Any, NoReturn

from swiftrl import __version__
from swiftrl.errors import UserError, did_you_mean
from swiftrl.options import unsupported
from swiftrl.options.checks import check
from swiftrl.options.config_file import with_config_file
from swiftrl.options.flag import DERIVED, Flag, flags_of
from swiftrl.options.groups.data import DataFlags, PreviewFlags, TemplateFlags
from swiftrl.options.groups.planning import PlanFlags
from swiftrl.options.options import FLAG_GROUPS, Options, flags_in
from swiftrl.options.resolve import resolve
from swiftrl.options.tuners import SWIFT_TUNER_FLAGS

SUMMARIES = {
    "sft": "Supervised fine-tuning on conversations, or of a classifier, an embedding or a reranker.",
    "pt": "Continued pre-training: sft on plain text, learning every token.",
    "rlhf": "Learn from preferences, rewards or a teacher, or train a reward model.",
    "plan": "Say whether a training command fits, where its memory and time go, and which layout is fastest.",
    "infer": "Chat with a model or a checkpoint, or run it on a data set and score the completions.",
    "compare": "Say whether one checkpoint is better than another, or than its base, and on which rows.",
    "eval": "Run public benchmarks through EvalScope.",
    "sample": "Write the best of several completions as new training data.",
    "export": "Write a checkpoint as a model that transformers and vLLM load, or upload it.",
    "merge-lora": "export, with --merge_lora true.",
    "deploy": "Serve a model or a checkpoint on the OpenAI API.",
    "report": "Write the report of a run, finished or not, or compare several.",
    "rollout": "Start a vLLM server that samples for --vllm_mode server.",
    "data": "Show what training would see of a data set. It takes any training command's flags.",
    "train": "Train from a LLaMA-Factory config file, and print the equivalent swiftrl command.",
    "chat": "infer, from a LLaMA-Factory config file.",
    "api": "deploy, from a LLaMA-Factory config file.",
}
ARGUMENTS = {
    **dict.fromkeys(("train", "chat", "api"), "[CONFIG.yaml [key=value ...]]"),
    "plan": "sft|pt|rlhf|train ...", "report": "RUN [RUN ...]", "compare": "[BEFORE] AFTER",
}  # fmt: skip
SHOWN_BY_DATA = {*flags_in(PreviewFlags, DataFlags, TemplateFlags), "model", "rlhf_type", "use_hf"}
SHOWN_BY_DATA |= {"max_pixels", "processor_kwargs", "norm_bbox", "task_type"}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parse(argv: list[str], planning: bool = False) -> Options:
    """Parse a command line into resolved and checked options. No model or data set is opened."""
    command, *words = argv or ["--help"]
    if command in ("merge-lora", "merge_lora"):
        command, words = "export", [*words, "--merge_lora", "true"]
    if command not in FLAG_GROUPS:
        if command.startswith("-") or command in SUMMARIES:
            build_parser().parse_args([command, *words])  # prints help or the version, and exits
        raise UserError(f"there is no command {command!r}.{did_you_mean(command, SUMMARIES)} See `swiftrl --help`.")
    flags = flags_in(*FLAG_GROUPS[command])
    words, config_file = with_config_file(words, flags)
    namespace, extra = build_parser(command).parse_known_args([command, *map(_with_underscores, words)])

    values: dict[str, Any] = {}
    problems = []
    for name in flags.keys() & vars(namespace).keys():
        try:
            values[name] = flags[name].read(getattr(namespace, name))
        except UserError as problem:
            problems.append(str(problem))
    if "tuner_kwargs" in flags:
        extra = _fold_tuner_flags(extra, values)
    problems = sorted(problems) + unsupported.problems(extra, command, flags, values.get("ignore_args_error", False))
    if problems:
        raise UserError("\n".join(problems))
    # A command's own flag groups may have other defaults than Options, which has those of training.
    own = flags_in(*(group for group in FLAG_GROUPS[command] if not issubclass(Options, group)))
    settings = {name: flag.default for name, flag in own.items()} | values
    options = Options(command=command, given=frozenset(values), config_file=config_file, words=tuple(argv), **settings)
    options = resolve(options)
    check(options, planning)
    return options


def _fold_tuner_flags(extra: list[str], values: dict[str, Any]) -> list[str]:
    """Move ms-swift's flags for PEFT's tuners, such as --vera_rank, into `values`. Returns the other arguments."""
    parser = Parser(prog="swiftrl", allow_abbrev=False, add_help=False)
    for name, setting in SWIFT_TUNER_FLAGS.items():
        parser.add_argument(f"--{name}", dest=setting, type=number, default=argparse.SUPPRESS)
    settings, rest = parser.parse_known_args(extra)
    if vars(settings):
        values["tuner_kwargs"] = vars(settings) | values.get("tuner_kwargs", {})
    return rest


def number(text: str) -> float:
    return int(text) if text.isdecimal() else float(text)


def split_hardware(words: list[str]) -> tuple[Options, list[str]]:
    """Split the arguments of `swiftrl plan` into its hardware flags and the training command to plan."""
    flags = flags_in(PlanFlags) | {"use_cpu": flags_in(*FLAG_GROUPS["sft"])["use_cpu"]}
    parser = Parser(prog="swiftrl plan", allow_abbrev=False, add_help=False)
    for name, flag in flags.items():
        alone: dict[str, Any] = {"nargs": "?", "const": "true"} if flag.kind is bool else {}
        parser.add_argument(f"--{name}", default=argparse.SUPPRESS, **alone)
    namespace, rest = parser.parse_known_args(list(map(_with_underscores, words)))
    return Options(**{name: flags[name].read(text) for name, text in vars(namespace).items()}), rest


def build_parser(chosen: str | None = None) -> Parser:
    """Only the chosen command gets its flags, which keeps start-up quick."""
    parser = Parser(prog="swiftrl", description="Post-train language and vision-language models.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"swiftrl {__version__}")
    commands = parser.add_subparsers(required=True, title="commands", metavar="COMMAND")
    for name, summary in SUMMARIES.items():
        arguments = ARGUMENTS.get(name, "[CONFIG.yaml]")
        command = commands.add_parser(
            name, prog=f"swiftrl {name}", help=summary, description=summary, allow_abbrev=False,
            usage=f"swiftrl {name} {arguments} [--flag VALUE ...]",
        )  # fmt: skip
        if name in ("train", "chat", "api"):
            command.add_argument(
                "config",
                help="The YAML or JSON file. Each key=value, then each flag, overrides it. "
                "With no file, give its keys as --key value.",
            )
        elif name == "plan":
            _add_flags(command.add_argument_group(PlanFlags.__doc__), PlanFlags, name)
        elif name == "report":
            command.add_argument("runs", nargs="+", metavar="RUN", help="A run folder, or its parent for the newest.")
            command.add_argument(
                "--output", metavar="FILE", help="Default: report.html in the run folder; for several, comparison.html."
            )
        elif name == chosen:
            command.add_argument("--config", metavar="FILE", help="A YAML or JSON file of flags. Flags override it.")
            for group in FLAG_GROUPS[name]:
                _add_flags(command.add_argument_group(group.__doc__), group, name)
    return parser


def _add_flags(section: argparse._ArgumentGroup, group: type, command: str) -> None:
    own = flags_in(*FLAG_GROUPS.get(command, ()))  # in training, --eval_metric is a flag, and elsewhere an alias
    for flag in flags_of(group):
        shown = command != "data" or flag.name in SHOWN_BY_DATA
        section.add_argument(
            *(f"--{spelling}" for spelling in (flag.name, *(a for a in flag.spec.aliases if a not in own))),
            default=argparse.SUPPRESS,
            help=describe(flag).replace("%", "%%") if shown else argparse.SUPPRESS,
            metavar={bool: "BOOL", int: "N", float: "X", str: "TEXT", dict: "JSON"}[flag.kind],
            **({"nargs": "?", "const": "true"} if flag.kind is bool else {"nargs": "+" if flag.is_list else None}),
        )


def describe(flag: Flag) -> str:
    """A flag's help, with its choices and its default."""
    text = flag.spec.help
    if flag.spec.choices:
        text += f" One of: {', '.join(flag.spec.choices)}."
    if flag.default not in (DERIVED, None, [], {}):
        text += f" Default: {' '.join(map(str, flag.default)) if flag.is_list else str(flag.default).lower()}."
    return text


def _with_underscores(word: str) -> str:
    name, equals, value = word.partition("=")
    if not name.startswith("--") or not name[2:3].isalpha() or " " in name:
        return word
    return "--" + name[2:].replace("-", "_") + equals + value
