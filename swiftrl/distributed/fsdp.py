"""The FSDP2 backend. Each decoder layer is gathered as it runs, and the rest of a model for the length of its call."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from peft import PeftModel
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from swiftrl.checkpoints import FSDP_SHARDS
from swiftrl.distributed import shards
from swiftrl.distributed.backend import Backend
from swiftrl.distributed.mesh import Mesh
from swiftrl.options.options import Options
from swiftrl.options.zero import offloads


def shard(model: nn.Module, options: Options, device: torch.device) -> nn.Module:
    """Move the model from the host, a layer at a time. Weights that train get float32 shards, as under DeepSpeed."""
    root: PreTrainedModel = model.get_base_model() if isinstance(model, PeftModel) else model
    stored, own_class = root.dtype, type(root)
    compute = torch.bfloat16 if options.bf16 else stored
    settings: dict[str, Any] = {
        "mesh": init_device_mesh(device.type, (options.world_size,)),
        "reshard_after_forward": True,
        "mp_policy": MixedPrecisionPolicy(compute, torch.float32, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(device.type != "cpu") if offloads(options, "param") else OffloadPolicy(),
    }
    # The vision tower is no unit of its own, since ranks run it unequally often.
    layers = [module for module in root.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]
    for unit in (*layers, root):
        for weight in unit.parameters():
            if weight.requires_grad and not isinstance(weight, DTensor):
                weight.data = weight.data.float()
        fully_shard(unit, **settings)
    shards.note_owners(root)
    # transformers reads the device and dtype from the first weight, whose shard may be on the host and in float32.
    # FSDP2 has also renamed the class, by whose name vLLM finds the architecture.
    own = {"device": device, "dtype": stored, "__module__": own_class.__module__}
    root.__class__ = type(own_class.__name__, (type(root),), own)
    return model


class FsdpBackend(Backend):
    shards_weights = True

    def __init__(self, accelerator: Accelerator, policy: nn.Module, options: Options) -> None:
        super().__init__(accelerator, policy)
        self.options = options

    def prepare_trained(self, model: nn.Module) -> None:
        shard(model, self.options, self.accelerator.device)

    def prepare_frozen(self, model: nn.Module) -> nn.Module:
        return super().prepare_frozen(shard(model, self.options, self.accelerator.device))

    def micro_batch(self, wrapped: nn.Module, is_last: bool) -> AbstractContextManager[None]:
        """Gradients are reduced in every micro-batch, or each rank would hold them whole."""
        return nullcontext()

    def needs_all_ranks(self, trained: bool) -> bool:
        return trained and torch.is_grad_enabled()

    @contextmanager
    def gather_full_params(self) -> Iterator[None]:
        units = [module for module in self.policy.modules() if isinstance(module, FSDPModule)]
        for unit in units:
            unit.set_reshard_after_forward(False, recurse=False)
            unit.unshard()
        try:
            yield
        finally:
            for unit in units:
                unit.reshard()
                unit.set_reshard_after_forward(True, recurse=False)

    def clip_gradients(self, model: nn.Module, max_norm: float) -> Tensor:
        """Returns the norm before clipping. torch's own function cannot reduce shards on the host over NCCL."""
        gradients = [weight.grad.to_local() for weight in model.parameters() if isinstance(weight.grad, DTensor)]
        own = torch.nn.utils.get_total_norm(gradients).to(self.accelerator.device)
        norm = Mesh.of_all_ranks().sum(own.square()).sqrt()
        if gradients and max_norm:
            torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1).to(gradients[0].device))
        return norm

    def save_shards(self, checkpoint: Path, optimizer: torch.optim.Optimizer) -> None:
        """Each rank stores its own part of the float32 weights and of the optimizer's state."""
        state = optimizer.state_dict()
        state["state"] = {
            index: {name: value.to_local() if isinstance(value, DTensor) else value for name, value in own.items()}
            for index, own in state["state"].items()
        }
        file = self._file(checkpoint)
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save({"weights": list(map(shards.local, _weights(optimizer))), "optimizer": state}, file)

    @torch.no_grad()
    def load_shards(self, checkpoint: Path, optimizer: torch.optim.Optimizer) -> None:
        stored, weights = torch.load(self._file(checkpoint), "cpu", weights_only=True), _weights(optimizer)
        for weight, values in zip(weights, stored["weights"], strict=True):
            shards.local(weight).copy_(values)
        for index, own in stored["optimizer"]["state"].items():
            for name in own.keys() - {"step"}:
                values, own[name] = own[name], torch.empty_like(weights[index])
                shards.local(own[name]).copy_(values)
        optimizer.load_state_dict(stored["optimizer"])

    def _file(self, checkpoint: Path) -> Path:
        return checkpoint / FSDP_SHARDS / f"rank{self.accelerator.process_index}.pt"


def _weights(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
