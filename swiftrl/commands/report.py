"""`swiftrl report`, and the report with which a run ends."""

from pathlib import Path

from swiftrl.console import notice, say
from swiftrl.errors import first_line, require
from swiftrl.options.parser import build_parser
from swiftrl.report.logs import Logged, find_run


def report(words: list[str]) -> int:
    given = build_parser("report").parse_args(words)
    say(f"Report: {write_report(list(dict.fromkeys(map(find_run, given.runs))), given.output)}")
    return 0


def report_on_finished(folder: Path) -> None:
    try:
        say(f"Report: {write_report([folder], None)}")
    except Exception as error:  # the weights are saved, so a failed report must not fail the run
        notice(f"no report was written ({first_line(error)}). `swiftrl report {folder}` tries again.")


def write_report(folders: list[Path], output: str | None) -> Path:
    """Write the HTML report and return its path. A single run's default report also writes its curves to images/."""
    from swiftrl.report.curves import COLOURS, curves
    from swiftrl.report.page import page, write_page

    require(len(folders) <= len(COLOURS), f"a report tells {len(COLOURS)} runs apart. Give no more.")
    runs = list(map(Logged.read, folders))
    is_own = len(folders) == 1 and not output
    target = folders[0] / "report.html" if is_own else Path(output or "comparison.html").expanduser().absolute()
    drawn = curves(runs)
    images = {target.parent / "images" / curve.file: curve.png for curve in drawn if is_own}
    write_page(target, page(runs, drawn), "--output", images)
    return target
