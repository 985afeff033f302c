"""--metric: how near a completion is to the data's response."""

import logging
import sys

ROUGE = ("rouge-1", "rouge-2", "rouge-l", "bleu-4")
NAMES = {"acc": ("acc",), "rouge": ROUGE}  # the scores of each metric


def is_score(name: str) -> bool:
    """Whether this key of a line of results is kept for a score."""
    return name in ("reward", "acc", *ROUGE) or name.startswith("rewards/")


def reference_scores(metric: str | None, completion: str, response: object) -> dict[str, float]:
    """A row without a response has no scores."""
    if not metric or response is None:
        return {}
    if metric == "acc":
        return {"acc": float(completion.strip() == str(response).strip())}
    return _rouge_and_bleu(completion, str(response))


def _rouge_and_bleu(completion: str, response: str) -> dict[str, float]:
    """From 0 to 100, with ms-swift's libraries and settings. jieba finds the words, also in Chinese."""
    import jieba
    from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu
    from rouge import Rouge

    jieba.setLogLevel(logging.ERROR)
    written, wanted = ([word for word in jieba.cut(text) if word.strip(" ")] for text in (completion, response))
    if not wanted:
        return {}
    scores = dict.fromkeys(ROUGE, 0.0)
    texts = " ".join(written), " ".join(wanted)
    if all(text.strip(".") for text in texts):  # Rouge splits at full stops, and raises if nothing is left
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + len(written) + len(wanted))  # it recurses once for each word
        try:
            scores |= {name: values["f"] for name, values in Rouge().get_scores(*texts)[0].items()}
        finally:
            sys.setrecursionlimit(limit)
    if written:
        scores["bleu-4"] = sentence_bleu([wanted], written, smoothing_function=SmoothingFunction().method3)
    return {name: 100.0 * value for name, value in scores.items()}
