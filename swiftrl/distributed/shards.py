"""Helpers for weights that ZeRO-3, FSDP2, or tensor or expert parallelism has sharded. They take whole weights too."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from swiftrl.errors import UserError

SPLIT = "swiftrl_split"  # a weight's attribute under tensor or expert parallelism
OWNERS = "swiftrl_owners"  # its attribute under FSDP2: each layer that holds it, and its name there


@dataclass(frozen=True)
class _Split:
    shape: tuple[int, ...]
    gather: Callable[[], Tensor]


def mark_split(parameter: Tensor, whole_shape: tuple[int, ...], gather: Callable[[], Tensor]) -> None:
    setattr(parameter, SPLIT, _Split(whole_shape, gather))


def under_zero3(parameter: object) -> bool:
    return hasattr(parameter, "ds_id")


def under_fsdp(parameter: object) -> bool:
    return isinstance(parameter, DTensor)


def is_sharded(parameter: object) -> bool:
    return under_zero3(parameter) or under_fsdp(parameter) or hasattr(parameter, SPLIT)


def size(parameter: Any) -> int:
    return prod(shape(parameter))


def shape(parameter: Any) -> tuple[int, ...]:
    return tuple(parameter.ds_shape if under_zero3(parameter) else getattr(parameter, SPLIT, parameter).shape)


def local(parameter: Any) -> Tensor:
    """Return this rank's shard of the parameter."""
    if under_fsdp(parameter):
        return parameter.detach().to_local()
    return parameter.ds_tensor if under_zero3(parameter) else parameter.data


@contextmanager
def gathered(parameters: Iterable[Tensor | None], to_change: bool = False) -> Iterator[None]:
    """A context in which `whole` gives these parameters. All ranks must enter it, and make the same changes."""
    sharded = list(dict.fromkeys(filter(is_sharded, parameters)))
    with ExitStack() as undo:
        if any(map(under_zero3, sharded)):
            from deepspeed.runtime.zero import GatheredParameters

            undo.enter_context(GatheredParameters(sharded, modifier_rank=0 if to_change else None))
        for parameter in sharded:
            if isinstance(parameter, DTensor):
                undo.enter_context(_whole_in_its_layers(parameter, to_change))
            elif parameter is not None and (split := getattr(parameter, SPLIT, None)):
                assert not to_change
                undo.callback(setattr, parameter, "data", parameter.data)
                parameter.data = split.gather()
        yield


def whole(parameter: Tensor) -> Tensor:
    """Within `gathered`, the parameter with all its values. Under FSDP2 its layer holds another object meanwhile."""
    return getattr(*getattr(parameter, OWNERS)[0]) if under_fsdp(parameter) else parameter


def note_owners(model: nn.Module) -> None:
    """Call it once FSDP2 has sharded the model."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            vars(parameter).setdefault(OWNERS, []).append((module, name))


@contextmanager
def _whole_in_its_layers(parameter: DTensor, to_change: bool) -> Iterator[None]:
    mesh, owners = parameter.device_mesh, getattr(parameter, OWNERS)
    on_device = cast(DTensor, parameter.detach().to(mesh.device_type))
    values = nn.Parameter(on_device.full_tensor(), parameter.requires_grad)
    for module, name in owners:
        setattr(module, name, values)
    try:
        yield
    finally:
        for module, name in owners:
            setattr(module, name, parameter)
    if to_change:
        own = distribute_tensor(values.detach(), mesh, parameter.placements, src_data_rank=None)
        local(parameter).copy_(own.to_local())


def whole_on_host(
    parameters: dict[str, nn.Parameter], wanted: bool, trained_dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """Gather one weight at a time. Every rank must call it, and those that have not `wanted` them get none."""
    copies: dict[Tensor, Tensor] = {}  # tied weights stay one tensor
    for parameter in dict.fromkeys(parameters.values()):
        with gathered([parameter]):
            if wanted:
                dtype = trained_dtype if parameter.requires_grad else None
                copies[parameter] = whole(parameter).detach().to("cpu", dtype, copy=True)
    return {name: copies[parameter] for name, parameter in parameters.items() if wanted}


def free(parameter: Any) -> None:
    if under_fsdp(parameter):
        local(parameter).untyped_storage().resize_(0)
        return
    for tensor in (parameter, getattr(parameter, "ds_tensor", parameter)):
        tensor.data = tensor.new_empty(0)


def needed_by(module: nn.Module, parameters: Iterable[Tensor | None]) -> None:
    """Make ZeRO-3 gather `parameters` whenever `module` runs."""
    for parameter in filter(under_zero3, parameters):
        from deepspeed.runtime.zero import register_external_parameter

        register_external_parameter(module, parameter)


def gather_as_one(module: nn.Module) -> None:
    """Make ZeRO-3 gather a module's weights when it is called, however often it then calls its own layers."""
    from deepspeed.utils import set_z3_leaf_module

    def require_input_gradient(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        """ZeRO-3 reduces the module's gradients when its input gets one, or without that before they exist."""
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in module.parameters()):
            args[0].requires_grad_()

    set_z3_leaf_module(module, True)
    module.register_forward_pre_hook(require_input_gradient)


def require_finite(model: nn.Module, step: int) -> None:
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
