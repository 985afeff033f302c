"""What the console and the report's first lines say."""

import re
from pathlib import Path

from swiftrl.cli import main
from tests.running import argv, logged


def test_a_step_line_has_each_reward_the_truncated_share_and_the_time_left(model_folder, rows, capsys):
    flags = "--reward_funcs checksum constant --max_steps 2 --add_version false"
    assert main(argv("grpo", model_folder(), rows, flags)) == 0
    first, last = re.findall("^step .*", capsys.readouterr().out, re.MULTILINE)
    own, truncated = (logged(Path("out"), name)[0] for name in ("rewards/checksum/mean", "completions/clipped_ratio"))
    assert f"(checksum {own:#.3g}, constant 0.100)" in first and f"truncated {truncated:.0%}" in first
    assert first.endswith("s left") and "left" not in last


def test_dpo_is_headed_by_held_out_accuracy_and_margin_even_after_one_evaluation(trained, rows, capsys):
    folder = trained(f"--val_dataset {rows}#4 {rows}#2 --write_report true", method="dpo").parent
    (accuracy,), (margin,) = (logged(folder, f"eval_rewards/{name}") for name in ("accuracies", "margins"))
    assert f"Held-out accuracy: {accuracy:.3f} at step 2\nHeld-out margin: {margin:.3f}" in capsys.readouterr().out
    page = (folder / "report.html").read_text()
    assert f"Held out, pairs in the right order: {accuracy:.3f} at step 2; margin: {margin:.3f} at step 2" in page
    assert page.count("<figcaption>Held out: ") == 2
