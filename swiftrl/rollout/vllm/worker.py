"""The worker extension through which vLLM receives the policy's weights. Its names are prefixed, as vLLM asks."""

import json
import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.platforms import current_platform

from swiftrl.rollout.vllm.jobs import ADAPTER, NEXT_POSITION, adapter_request
from swiftrl.scratch import Scratch

if current_platform.is_cpu():
    from vllm import _custom_ops
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers import utils
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod as Experts

    # The CPU build keeps a repacked copy of each linear weight, and a tied head's copy would never be renewed.
    _custom_ops._supports_onednn = False
    utils.check_cpu_sgl_kernel = lambda *args: False

    # Under torchrun every run gives its shared memory the same name, and leaves it behind. Without it gloo is used.
    CpuCommunicator._all_group_ranks_share_shm_group_name = lambda communicator: False

    def _set_up_afresh(method: Any, *args: Any, set_up: Any = Experts._setup_kernel, **kwargs: Any) -> None:
        """Rebuild the experts' kernel: vLLM repacks expert weights only then, and would misread new ones."""
        method.moe_kernel = None
        set_up(method, *args, **kwargs)

    Experts._setup_kernel = _set_up_afresh


class Update:
    """One weight update. vLLM's layerwise reload redoes whatever a kernel does to a weight after loading."""

    def __init__(self, worker: Any) -> None:
        self.config, self.model = worker.vllm_config, worker.get_model()
        self.adapter: dict[str, Tensor] = {}
        self.loaded: set[str] = set()
        self.open = False
        self.lost: set[str] = set()
        self.sinks = {name: weight for name, weight in self.model.named_parameters() if name.endswith(".sinks")}

    def load(self, tensors: dict[str, Tensor]) -> None:
        self.adapter |= {name: tensor.cpu() for name, tensor in tensors.items() if ".lora_" in name}
        weights = [(name, tensor) for name, tensor in tensors.items() if name not in self.adapter]
        if weights and self.config.model_config.hf_config.model_type == "gpt_oss":
            weights = self._for_gpt_oss(weights)
        if weights:
            with set_current_vllm_config(self.config), torch.no_grad():
                if not self.open:
                    initialize_layerwise_reload(self.model)
                    self.open = True
                self.loaded |= {_bare(name) for name in self.model.load_weights(iter(weights)) or ()}

    def _for_gpt_oss(self, weights: list[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
        """vLLM copies its sinks and stacked experts straight into place, which during a reload is the meta device.

        So the sinks are copied here, and the experts are passed one by one, which goes through the reload.
        """
        passed = []
        for name, tensor in weights:
            if name.endswith(".sinks"):
                sinks = self.sinks[own_name := name.replace(".self_attn.", ".attn.")]
                sinks.data.copy_(tensor.split(len(sinks))[get_tensor_model_parallel_rank()])
                self.loaded.add(own_name)
            elif ".experts." in name:
                passed += [(name.replace(".experts.", f".experts.{i}."), expert) for i, expert in enumerate(tensor)]
            else:
                passed.append((name, tensor))
        return passed

    def _bypassed_the_reload(self) -> set[str]:
        """Weights that the model reports as loaded, though nothing has reached their layer."""
        bypassed = set()
        for path, layer in self.model.named_modules():
            if (info := get_layerwise_info(layer)).can_load() and not info.load_numel:
                bypassed |= {_bare(name) for name, weight in layer.named_parameters(path, False) if weight.is_meta}
        return (bypassed & self.loaded) - self.sinks.keys()

    def close(self) -> None:
        if self.open:
            self.lost = self._bypassed_the_reload()
            with set_current_vllm_config(self.config), torch.no_grad():
                finalize_layerwise_reload(self.model, self.config.model_config)
            self.open = False

    def missing(self) -> list[str]:
        """The weights not loaded. Empty if the model does not report them, or is quantised and adds its own."""
        if not self.loaded or self.config.model_config.quantization:
            return []
        return sorted(({_bare(name) for name, _ in self.model.named_parameters()} - self.loaded) | self.lost)


class WorkerExtension:
    def swiftrl_begin(self: Any) -> None:
        if unfinished := vars(self).get("swiftrl_update"):  # its trainer died
            unfinished.close()
        self.swiftrl_update = Update(self)
        if hasattr(model := self.get_model(), "get_mrope_input_positions"):
            model.get_mrope_input_positions = partial(_trainers_positions, model)

    def swiftrl_load(self: Any, tensors: dict[str, Tensor]) -> None:
        self.swiftrl_update.load(tensors)

    def swiftrl_read(self: Any, path: str) -> None:
        self.swiftrl_update.load(load_file(path))

    def swiftrl_join(self: Any, address: str, port: int, size: int) -> None:
        """Join the NCCL group whose first rank is the trainer's."""
        from vllm.distributed.weight_transfer.nccl_common import NCCLWeightTransferInitInfo, worker_init_process_group

        group = NCCLWeightTransferInitInfo(master_address=address, master_port=port, rank_offset=1, world_size=size)
        self.swiftrl_group = worker_init_process_group(group, self.vllm_config.parallel_config)

    def swiftrl_receive(self: Any, listed: list[tuple[str, str, list[int]]]) -> None:
        tensors = {n: torch.empty(shape, dtype=getattr(torch, dtype), device=self.device) for n, dtype, shape in listed}
        for tensor in tensors.values():
            self.swiftrl_group.broadcast(tensor, src=0, stream=torch.cuda.current_stream())
        self.swiftrl_update.load(tensors)

    def swiftrl_finish(self: Any, whole: bool) -> list[str]:
        """End the update. After a full one, return the engine's weights that it left out."""
        update = vars(self).pop("swiftrl_update")
        update.close()
        if whole and hasattr(self.model_runner, "reset_lora_state"):
            # Sleeping at level 2 also discards the index by which LoRA's LM head orders the ranks' logits.
            self.model_runner.reset_lora_state()
        if update.adapter:
            self.remove_lora(ADAPTER["lora_int_id"])
            # vLLM takes an adapter only as a folder, so one is made in memory where the system allows.
            with Scratch("/dev/shm" if _fits_in_memory(update.adapter) else None) as folder:
                _write_adapter(update.adapter, Path(folder))
                self.add_lora(adapter_request(folder))
        return update.missing() if whole else []

    def swiftrl_set_temperature(self: Any, temperature: float) -> None:
        """Apply the temperature to the logits, so that vLLM's raw log-probs include it but not top-k or top-p."""
        model = self.get_model()

        def compute_logits(*args: Any, **kwargs: Any) -> Tensor | None:
            logits = type(model).compute_logits(model, *args, **kwargs)
            return logits if logits is None or temperature in (0, 1) else logits.float() / temperature

        model.compute_logits = compute_logits


def _trainers_positions(model: Any, input_tokens: list[int], mm_features: list[Any]) -> tuple[Tensor, int]:
    """Use transformers' M-RoPE positions, which continue from a video's height or width, not its last frame."""
    axes, offset = type(model).get_mrope_input_positions(model, input_tokens, mm_features)
    for feature in sorted(mm_features, key=lambda feature: feature.mm_position.offset):
        if NEXT_POSITION in feature.data:
            end = feature.mm_position.offset + feature.mm_position.length
            axes[:, end:] += int(feature.data[NEXT_POSITION].data) - int(axes[0, end])
            offset = int(axes[0, -1]) + 1 - len(input_tokens)
    return axes, offset


def _bare(name: str) -> str:
    return name.replace(".base_layer.", ".")


def _fits_in_memory(tensors: dict[str, Tensor]) -> bool:
    """Whether /dev/shm has ample room for the tensors. Containers often have only 64 MB there."""
    size = sum(tensor.nbytes for tensor in tensors.values())
    return os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 16 * size


def _write_adapter(tensors: dict[str, Tensor], folder: Path) -> None:
    """Save a PEFT adapter. The scale is already in the B matrices, so alpha equals the rank."""
    rank = max(len(tensor) for name, tensor in tensors.items() if ".lora_A." in name)
    targets = sorted({name.split(".")[-3] for name in tensors})
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank, "target_modules": targets}))
    named = {f"base_model.model.{name}": tensor.contiguous() for name, tensor in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors")
