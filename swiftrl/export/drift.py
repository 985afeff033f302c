"""How far an export's predictions are from those of the model that it was made from."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

# What is compared if no data set is given. It has prose, arithmetic and code.
TEXT = """\
The harbour town wakes early. Before sunrise the fishing boats leave in a line, and by the time the bakery opens, \
the first of them is already back. Visitors often ask why the houses are painted in such bright colours. The usual \
answer is that sailors wanted to recognise their homes through the fog.

Question: A shop sells pencils in boxes of 12. A teacher buys 7 boxes and gives 3 pencils to each of her 25 students. \
How many pencils are left?
Answer: She buys 7 * 12 = 84 pencils and gives away 3 * 25 = 75, so 84 - 75 = 9 pencils are left.

def count_words(text):
    counts = {}
    for word in text.lower().split():
        counts[word] = counts.get(word, 0) + 1
    return counts

Water boils at a lower temperature on a mountain than at sea level, because the air pressure there is lower.
"""


@dataclass(frozen=True)
class Drift:
    kl: float  # from the original's distribution, in nats a token
    agreement: float  # the share of positions at which both have the same likeliest token
    tokens: int

    @classmethod
    def between(cls, original: Tensor, exported: Tensor) -> "Drift":
        """Both are log-probs, with the vocabulary last."""
        kl = (original.exp() * (original - exported)).nan_to_num(0.0).sum(dim=-1).mean()
        kl = kl if exported.logsumexp(dim=-1).isfinite().all() else kl + torch.inf
        same = original.argmax(dim=-1) == exported.argmax(dim=-1)
        return cls(max(0.0, kl.item()), same.float().mean().item(), same.numel())

    def __str__(self) -> str:
        return (
            f"KL {self.kl:.2g} a token, and the same likeliest token at {self.agreement:.0%} of {self.tokens} positions"
        )


@torch.no_grad()
def log_probs(model: PreTrainedModel, rows: list[list[int]]) -> Tensor:
    """[the tokens of all rows, vocabulary], on the host."""
    outputs = (model(input_ids=torch.tensor([ids], device=model.device), use_cache=False) for ids in rows)
    return torch.cat([output.logits[0].float().log_softmax(dim=-1).cpu() for output in outputs])
