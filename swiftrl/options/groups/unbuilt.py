"""Flags that parse and resolve, so that a command can be checked, but whose features are not built.

A real run stops by name if one of them is moved off its default.
"""

from swiftrl.options.flag import flag, flag_group


@flag_group
class FurtherMethodFlags:
    """Further teachers (not built: a run stops on these)"""

    teacher_deepspeed: str | None = flag(None, "GKD: a ZeRO setting for the teacher that differs from --deepspeed.")
    teacher_model_server: str | None = flag(None, "GKD: the URL of a teacher that is served elsewhere.")
    teacher_kl_coef: float = flag(1, "GRPO with a teacher: weight of the KL to it.", least=0)
    gkd_logits_topk: int | None = flag(None, "GKD: compare only the teacher's likeliest tokens.", least=1)
    seq_kd: bool = flag(False, "GKD: learn from completions that the teacher samples.")
