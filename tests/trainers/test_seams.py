"""Every private name of TRL, transformers and torch that swiftrl relies on. An upgrade that moves one fails here."""

import inspect

import pytest
import torch
import trl
from transformers import Trainer
from transformers.modeling_layers import GradientCheckpointingLayer

METHODS = [
    (Trainer, "_prepare_input", ["data"]),
    (trl.SFTTrainer, "_send_telemetry", []),
    (trl.DPOTrainer, "_prepare_dataset", ["dataset"]),
    (trl.GRPOTrainer, "_generate_and_score_completions", ["inputs"]),
    (trl.GRPOTrainer, "_tokenize_prompts", ["prompts"]),
    (trl.GRPOTrainer, "_generate_single_turn", ["prompt_ids"]),
    (trl.GRPOTrainer, "_calculate_rewards", ["inputs"]),
    (
        trl.GRPOTrainer,
        "_get_per_token_logps_and_entropies",
        ["model", "input_ids", "attention_mask", "logits_to_keep", "batch_size"],
    ),
]
ATTRIBUTES = [
    (GradientCheckpointingLayer, "self._gradient_checkpointing_func"),
    (trl.SFTTrainer, "self._metrics"),
    (trl.DPOTrainer, "self._metrics"),
    (trl.GRPOTrainer, "self._metrics"),
    (trl.GRPOTrainer, "self.current_gradient_accumulation_steps"),
    (trl.GRPOTrainer, "self.reward_func_names"),
    *((trainer, "fused_lm_head=True") for trainer in (trl.SFTTrainer, trl.DPOTrainer, trl.GRPOTrainer)),
]


@pytest.mark.parametrize(("owner", "name", "leading"), METHODS)
def test_methods(owner, name, leading):
    assert list(inspect.signature(getattr(owner, name)).parameters)[1 : 1 + len(leading)] == leading


@pytest.mark.parametrize(("owner", "use"), ATTRIBUTES)
def test_attributes(owner, use):
    assert use in inspect.getsource(owner)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
def test_onednn_operators():
    x, weight = torch.randn(3, 8), torch.randn(5, 8)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 3)
    torch.testing.assert_close(torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], ""), x @ weight.T)
