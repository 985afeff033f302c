"""The backend for tensor and expert parallelism: DeepSpeed's AutoTP and AutoEP, under ZeRO-1 or ZeRO-2.

Both replace layers of the model with layers that hold a part of the weights. Saving, the built-in sampler and vLLM need
the model as transformers built it, so the replaced layers are kept, and their weights can be gathered.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn

from swiftrl.distributed import shards
from swiftrl.distributed.zero import ZeroBackend

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


class SplitLayersBackend(ZeroBackend):
    def __init__(self, accelerator: Accelerator, policy: nn.Module) -> None:
        super().__init__(accelerator, policy)
        self.shards_weights = True
        self._plain = {(parent, name): child for parent in policy.modules() for name, child in parent.named_children()}
        self._shapes = {weight: tuple(weight.shape) for weight in policy.parameters()}

    def prepare_frozen(self, model: nn.Module) -> nn.Module:
        """With `bf16` on, DeepSpeed would build an optimizer, and ask it for the experts. So the model is cast here."""
        import deepspeed

        own = self.accelerator.state.deepspeed_plugin.deepspeed_config
        dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16}
        for weight in model.parameters():
            weight.data = weight.data.to(dtypes.get(self.accelerator.mixed_precision, weight.dtype))
        config = {"expert_parallel": own["expert_parallel"], "train_micro_batch_size_per_gpu": 1}
        engine: nn.Module = deepspeed.initialize(model=model, config=config)[0]
        engine.eval()
        return engine

    def group_experts(self, optimizer: torch.optim.Optimizer, ranks: int) -> None:
        """ZeRO wants the experts in parameter groups of their own, since fewer ranks hold each."""
        experts = {weight for name, weight in self.policy.named_parameters() if ".experts." in name}
        for group in list(optimizer.param_groups):
            if own := [weight for weight in group["params"] if weight in experts]:
                group["params"] = [weight for weight in group["params"] if weight not in experts]
                optimizer.add_param_group(group | {"params": own, "moe": True, "name": f"ep_size_{ranks}"})

    def start(self, wrapped: "DeepSpeedEngine") -> None:
        super().start(wrapped)
        self._plain = {place: child for place, child in self._plain.items() if getattr(*place) is not child}
        for place, plain in self._plain.items():
            if isinstance(plain, nn.Linear):
                for weight in (weight for weight in plain.parameters() if hasattr(weight, "gather_params")):
                    shards.mark_split(weight, self._shapes[weight], partial(_whole_linear, weight))
            else:
                self._follow_experts(plain, getattr(*place))
        self._shapes = {}

    def _follow_experts(self, plain: Any, split: Any) -> None:
        """AutoEP has copied its own experts, under the names w1 (gate), w3 (up) and w2 (down). Free the originals."""
        plain.gate.weight = split.router.gate.weight
        for weight, names in ((plain.experts.gate_up_proj, ("w1", "w3")), (plain.experts.down_proj, ("w2",))):
            parts = [getattr(split.experts, name) for name in names]
            shards.mark_split(weight, self._shapes[weight], partial(_whole_experts, parts, split.ep_group))
            weight.data = parts[0].new_empty(0)
        plain.gate.to(self.accelerator.device)

    @contextmanager
    def plain_layers(self) -> Iterator[None]:
        split = {place: getattr(*place) for place in self._plain}
        for place, plain in self._plain.items():
            setattr(*place, plain.train(split[place].training))
        try:
            yield
        finally:
            for place, layer in split.items():
                setattr(*place, layer.train(getattr(*place).training))

    @contextmanager
    def gather_full_params(self) -> Iterator[None]:
        with self.plain_layers(), shards.gathered(self.policy.parameters()):
            yield


def skip_input_check(engine: nn.Module | None) -> None:
    """AutoTP compares the ranks' first inputs, and takes two equal prefix trees for different objects."""
    if hook := getattr(engine, "first_dataloader_check", None):
        hook.remove()


def _whole_linear(weight: Any) -> Tensor:
    """AutoTP gathers in place. The shard is put back, since ZeRO updates it as a part of one flat tensor."""
    own = weight.data
    weight.gather_params([weight])
    whole, weight.data = weight.data, own
    return whole


def _whole_experts(parts: list[Tensor], group: dist.ProcessGroup) -> Tensor:
    own = torch.cat([part.detach() for part in parts], dim=1)
    whole = own.new_empty(group.size() * len(own), *own.shape[1:])
    dist.all_gather(list(whole.split(len(own))), own, group=group)
    return whole
