"""The names of the metrics whose number depends on the run: one for each reward, held-out set or benchmark."""

import re
from collections.abc import Iterable

ONE_REWARD = re.compile(r"(?:eval_)?(rewards/(.+)/mean)")
BENCHMARK = "eval_benchmark/"  # and then its name
SET_ROWS = re.compile(r"eval_([^/]+)_num_rows")


def set_labels(names: Iterable[str]) -> list[str]:
    """The held-out sets in a row of the log, if there are several. Their metrics are named `eval_LABEL_METRIC`."""
    return [found[1] for name in names if (found := SET_ROWS.fullmatch(name))]
