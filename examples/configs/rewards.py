"""Functions for `--reward_funcs examples/configs/rewards.py:NAME`. They import nothing from swiftrl."""


def names_the_city(data_source, solution_str, ground_truth, extra_info=None):
    """verl's style: one call a completion."""
    return float(ground_truth.lower() in solution_str.lower())


def is_brief(completions, **kwargs):
    """TRL's style: one call a batch, each completion a list of messages."""
    return [1 / max(1, len(messages[-1]["content"].split())) for messages in completions]


def has_the_answer(data_sources, solution_strs, ground_truths, extra_infos):
    """verl's batched style. Each key beside `score` is logged too."""
    pairs = zip(solution_strs, ground_truths, strict=True)
    return [{"score": float(truth in text), "words": len(text.split())} for text, truth in pairs]
