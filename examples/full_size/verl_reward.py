"""A reward in verl's style: 1 if the last number of the completion is the answer."""

import re


def compute_score(data_source: str, solution_str: str, ground_truth: str, extra_info: dict | None = None) -> float:
    numbers = re.findall(r"-?\d+(?:\.\d+)?", solution_str.replace(",", ""))
    return float(numbers[-1:] == [str(ground_truth).replace(",", "")])
