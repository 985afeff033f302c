from itertools import count

import pytest

from swiftrl.distributed.mesh import Mesh
from swiftrl.runs.clock import PhaseClock
from swiftrl.runs.folder import RunFolder
from swiftrl.runs.meter import Meter
from swiftrl.runs.recorder import duration


def test_time_goes_to_the_innermost_phase():
    clock = PhaseClock(count().__next__)
    with clock.phase("outer"), clock.phase("inner"):
        pass
    assert clock.take() == {"outer": 2, "inner": 1}
    assert clock.take() == {}


def test_means_are_weighted_and_extremes_are_kept():
    meter = Meter()
    meter.add({"kl": 1.0, "completions/min_length": 2, "clip_ratio/high_max": 0.5}, 1)
    meter.add({"kl": 5.0, "completions/min_length": 9, "clip_ratio/high_max": float("nan")}, 3)
    meter.add({"kl": 99.0}, 0)
    assert meter.take(Mesh()) == {"kl": 4.0, "completions/min_length": 2, "clip_ratio/high_max": 0.5}


def test_logs_are_strict_json(tmp_path):
    RunFolder(tmp_path).append("log.jsonl", [{"a": [float("nan")], "b": "\u732b\n"}])
    assert (tmp_path / "log.jsonl").read_text(encoding="utf-8") == '{"a": [null], "b": "\u732b\\n"}\n'


@pytest.mark.parametrize(("seconds", "text"), [(0.2, "0s"), (59.7, "1m 0s"), (90061, "1d 1h 1m 1s")])
def test_durations(seconds, text):
    assert duration(seconds) == text
