"""Helpers for weights that ZeRO-3 may have sharded. They work on unsharded weights too."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from swiftrl.errors import UserError


def is_sharded(parameter: object) -> bool:
    return hasattr(parameter, "ds_id")


def size(parameter: Any) -> int:
    return int(parameter.ds_numel if is_sharded(parameter) else parameter.numel())


def shape(parameter: Any) -> tuple[int, ...]:
    return tuple(parameter.ds_shape if is_sharded(parameter) else parameter.shape)


def local(parameter: Any) -> Tensor:
    """Return this rank's shard of the parameter."""
    return parameter.ds_tensor if is_sharded(parameter) else parameter.data


def gathered(parameters: Iterable[Tensor | None], to_change: bool = False) -> AbstractContextManager[object]:
    """A context in which the parameters are gathered. All ranks must enter it together."""
    if not (sharded := list(filter(is_sharded, parameters))):
        return nullcontext()
    from deepspeed.runtime.zero import GatheredParameters

    return GatheredParameters(sharded, modifier_rank=0 if to_change else None)


def needed_by(module: torch.nn.Module, parameters: Iterable[Tensor | None]) -> None:
    """Make ZeRO-3 gather `parameters` whenever `module` runs."""
    for parameter in filter(is_sharded, parameters):
        from deepspeed.runtime.zero import register_external_parameter

        register_external_parameter(module, parameter)


def require_finite(model: torch.nn.Module, step: int) -> None:
    trained = {name: local(p) for name, p in model.named_parameters() if p.requires_grad and size(p)}
    if not _all_finite(trained.values()):
        name = next(name for name, weight in trained.items() if not _all_finite([weight]))
        raise UserError(
            f"after step {step}, {name} holds NaN or inf values, so nothing is sampled or saved. "
            "Resume from an earlier checkpoint with a lower --learning_rate, and check the rewards' range."
        )


def _all_finite(tensors: Iterable[Tensor]) -> bool:
    """Check all tensors with one device sync. Shards on NVMe are empty here, and are skipped."""
    return bool(torch.nn.utils.get_total_norm([t for t in tensors if t.numel()], torch.inf).isfinite())
