"""Every private name of TRL, transformers, torch and vLLM that swiftrl relies on. An upgrade fails here first."""

import importlib
import inspect

import deepspeed
import pytest
import torch
import transformers.utils.hub
import trl
import trl.models.utils
from transformers import Trainer, core_model_loading
from transformers.modeling_layers import GradientCheckpointingLayer

from swiftrl.distributed.zero import PENDING_GRADIENTS
from swiftrl.train.trainer import PolicyTrainer, ReferenceTrainer, StepMixin

DEEPSPEED_FIELDS = ("id", "numel", "shape", "tensor", "status")
METHODS = [
    (Trainer, "_save", ["output_dir", "state_dict"]),
    (Trainer, "_prepare_for_training", []),
    (Trainer, "_save_checkpoint", ["model", "trial"]),
    (Trainer, "_get_output_dir", ["trial"]),
    (Trainer, "_load_from_checkpoint", ["resume_from_checkpoint", "model"]),
    (Trainer, "_load_rng_state", ["checkpoint"]),
    (Trainer, "_load_best_model", []),
    (Trainer, "_load_optimizer_and_scheduler", ["checkpoint"]),
    (Trainer, "_get_grad_norm", ["model", "grad_norm"]),
    (Trainer, "_clip_grad_norm", ["model"]),
    (Trainer, "_move_model_to_device", ["model", "device"]),
    (Trainer, "_save_optimizer_and_scheduler", ["output_dir"]),
    (trl.SFTTrainer, "_send_telemetry", []),
    (trl.DPOTrainer, "_prepare_dataset", ["dataset"]),
]
ATTRIBUTES = [
    (GradientCheckpointingLayer, "self._gradient_checkpointing_func"),
    (transformers.TrainingArguments, "self._n_gpu"),
    (core_model_loading.revert_weight_conversion, "_weight_conversions"),
    (torch.nn.Module, "self._non_persistent_buffers_set"),
    (torch.utils._pytree, "def tree_leaves"),
    (transformers.PretrainedConfig, "def _attn_implementation"),
    (deepspeed.runtime.zero.stage3, "self.grad_partitions_flat_buffers"),
    *((deepspeed.runtime.zero.partition_parameters, f"param.ds_{name}") for name in DEEPSPEED_FIELDS),
    (deepspeed.runtime.zero.parameter_offload, f"module.{PENDING_GRADIENTS} = 0"),
    (trl.models.utils, "def remove_hooks"),
    (trl.models.utils, "def add_hooks"),
    (deepspeed.DeepSpeedEngine, "self._global_grad_norm"),
    (importlib.import_module("deepspeed.comm.torch"), "shm_vector_kernel_level"),
    (deepspeed.DeepSpeedEngine, "self.first_dataloader_check"),
    (deepspeed.runtime.zero.stage_1_and_2, "self.check_grad_overflow"),
    (trl.trainer.utils.get_config_model_id, "_name_or_path"),
    (torch.utils._python_dispatch, "class TorchDispatchMode"),
    (transformers.utils.hub, "_raise_exceptions_for_missing_entries"),
]


@pytest.mark.parametrize(("owner", "name", "leading"), METHODS)
def test_methods(owner, name, leading):
    assert list(inspect.signature(getattr(owner, name)).parameters)[1 : 1 + len(leading)] == leading


@pytest.mark.parametrize(("owner", "use"), ATTRIBUTES)
def test_attributes(owner, use):
    assert use in inspect.getsource(owner)


@pytest.mark.parametrize("trainer", [PolicyTrainer, ReferenceTrainer])
def test_one_mixin_stands_between_a_trainer_and_trls(trainer):
    ours = [each for each in trainer.__mro__ if each.__module__.startswith("swiftrl")]
    assert ours == [trainer, StepMixin]
    private = {name for each in ours for name in vars(each) if name[0] == "_" != name[1]}
    overridden = {name for name in private if hasattr(trainer.__mro__[2], name)}
    assert overridden <= {name for _, name, _ in METHODS}


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
def test_onednn_operators():
    x, weight = torch.randn(3, 8), torch.randn(5, 8)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 3)
    torch.testing.assert_close(torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], ""), x @ weight.T)
    assert isinstance(torch.ops.mkldnn._is_mkldnn_bf16_supported(), bool)


@pytest.mark.vllm
def test_vllm():
    from vllm import _custom_ops
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
    from vllm.multimodal.processing import BaseMultiModalProcessor

    assert list(inspect.signature(BaseMultiModalProcessor._get_mm_fields_config).parameters)[1] == "hf_inputs"
    assert "self.moe_kernel is not None" in inspect.getsource(UnquantizedFusedMoEMethod._setup_kernel)
    assert "_supports_onednn" in vars(_custom_ops)
