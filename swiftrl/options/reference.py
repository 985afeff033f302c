"""The flag reference: `python -m swiftrl.options.reference > docs/flags.md`."""

from swiftrl.options import unsupported
from swiftrl.options.flag import flags_of
from swiftrl.options.groups.planning import PlanFlags
from swiftrl.options.options import FLAG_GROUPS
from swiftrl.options.parser import describe

COMMANDS = ("sft", "rlhf", "rollout", "infer", "compare", "eval", "sample", "export", "deploy")
INTRODUCTION = """# Flags

Generated from the options by `make docs`. [Commands and config files](commands.md) has the syntax.
`swiftrl data` and `swiftrl plan` take every flag of `sft` and `rlhf`; `pt` takes those of `sft`.
"""


def markdown() -> str:
    parts = [INTRODUCTION]
    groups = (*FLAG_GROUPS["data"], PlanFlags, *(group for name in COMMANDS for group in FLAG_GROUPS[name]))
    for group in dict.fromkeys(groups):
        commands = [name for name in COMMANDS if group in FLAG_GROUPS[name]] or [
            "plan" if group is PlanFlags else "data"
        ]
        note = f"For `{'`, `'.join(commands)}`."
        flags = flags_of(group)
        if hasattr(group, "is_subset"):
            parts.append(f"## {group.__doc__}\n\n{note} As above: {', '.join(f'`--{f.name}`' for f in flags)}.\n")
            continue
        rows = [(", ".join(f"`--{name}`" for name in (f.name, *f.spec.aliases)), describe(f)) for f in flags]
        parts.append(_section(f"{group.__doc__}", note, "Meaning", rows))
    after = "For the commands from `infer` to `deploy`, where the command does not have the flag."
    stops = "These stop the run, unless they ask for what happens anyway."
    for title, note, heading, table in (
        ("Accepted with a notice", "These cannot change the result.", "Why", unsupported.NO_EFFECT),
        ("Not supported", stops, "Instead", unsupported.UNSUPPORTED),
        ("Accepted with a notice after training", after, "Why", unsupported.NO_EFFECT_AFTER),
        ("Not supported after training", after, "Instead", unsupported.UNSUPPORTED_AFTER),
    ):
        rows = [(", ".join(f"`--{name}`" for name in names.split()), text) for text, names in table.items()]
        parts.append(_section(title, note, heading, rows))
    return "\n".join(parts)


def _section(title: str, note: str, heading: str, rows: list[tuple[str, str]]) -> str:
    lines = [f"| {names} | {text.replace('<', '&lt;')} |\n" for names, text in rows]
    return f"## {title}\n\n{note}\n\n| Flag | {heading} |\n|---|---|\n{''.join(lines)}"


if __name__ == "__main__":
    print(markdown(), end="")
