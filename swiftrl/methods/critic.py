"""PPO's two trained models as one module, so that one optimizer, one DDP wrapper or one DeepSpeed engine has both."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from swiftrl.model.head import score_head
from swiftrl.packing.forward import KEYWORD


class ActorCritic(nn.Module):
    def __init__(self, actor: PreTrainedModel, critic: PreTrainedModel) -> None:
        super().__init__()
        self.actor = actor
        self.critic = critic
        self.config = actor.config

    def forward(self, role: str = "actor", **inputs: Any) -> Mapping[str, Tensor]:
        """The role `both` adds the critic's `scores` to the actor's outputs, so that one backward pass trains both."""
        if role != "both":
            return getattr(self, role)(**inputs)
        outputs = self.actor(**inputs)
        return outputs | self.critic(**inputs | {KEYWORD: replace(inputs[KEYWORD], head=score_head, repeats=None)})

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Leave out the second names of the frozen weights that both share. DeepSpeed would only drop the first."""
        state, first_names = super().state_dict(*args, **kwargs), dict(self.named_parameters())
        for name, parameter in self.named_parameters(remove_duplicate=False):
            if name not in first_names and not parameter.requires_grad:
                state.pop(name, None)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False) -> object:
        """Never strict, since a checkpoint lacks those frozen weights."""
        return super().load_state_dict(state_dict, False, assign)
