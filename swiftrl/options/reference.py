"""The flag reference: `python -m swiftrl.options.reference > docs/flags.md`."""

from swiftrl.options import foreign
from swiftrl.options.flag import flags_of
from swiftrl.options.options import TOPICS
from swiftrl.options.parser import describe
from swiftrl.options.topics.planning import PlanFlags

INTRODUCTION = """# Flags

Generated from the options by `make docs`. [Commands and config files](commands.md) has the syntax.
`swiftrl data` and `swiftrl plan` take every flag of `sft` and `rlhf`; `pt` takes those of `sft`.
"""


def markdown() -> str:
    parts = [INTRODUCTION]
    for topic in dict.fromkeys((*TOPICS["data"], PlanFlags, *TOPICS["rollout"])):
        commands = [name for name in ("sft", "rlhf", "rollout") if topic in TOPICS[name]]
        commands = commands or ["plan" if topic is PlanFlags else "data"]
        rows = [
            (", ".join(f"`--{name}`" for name in (flag.name, *flag.spec.aliases)), describe(flag))
            for flag in flags_of(topic)
        ]
        parts.append(_section(f"{topic.__doc__}", f"For `{'` and `'.join(commands)}`.", "Meaning", rows))
    for title, note, heading, table in (
        ("Accepted with a notice", "These cannot change the result.", "Why", foreign.NO_EFFECT),
        (
            "Not supported",
            "These stop the run, unless they ask for what happens anyway.",
            "Instead",
            foreign.UNSUPPORTED,
        ),
    ):
        rows = [(", ".join(f"`--{name}`" for name in names.split()), text) for text, names in table.items()]
        parts.append(_section(title, note, heading, rows))
    return "\n".join(parts)


def _section(title: str, note: str, heading: str, rows: list[tuple[str, str]]) -> str:
    lines = [f"| {names} | {text.replace('<', '&lt;')} |\n" for names, text in rows]
    return f"## {title}\n\n{note}\n\n| Flag | {heading} |\n|---|---|\n{''.join(lines)}"


if __name__ == "__main__":
    print(markdown(), end="")
