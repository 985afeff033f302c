"""The divergence between a student and a teacher, over a few tokens of the vocabulary."""

import math

import torch
from torch import Tensor


def divergence(student_logits: Tensor, teacher_logits: Tensor, beta: float, temperature: float) -> Tensor:
    """For each row of [positions, tokens], with both sides normalised over these tokens.

    It is the forward KL at `beta` 0, the reverse KL at 1, and Jensen-Shannon's in between.
    """
    student, teacher = (
        (logits.float() / temperature).log_softmax(dim=1) for logits in (student_logits, teacher_logits)
    )
    if beta in (0, 1):
        return _kl(student, teacher) if beta else _kl(teacher, student)
    mixture = torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(dim=1)
