"""PPO's two trained models as one module, so that one optimizer, one DDP wrapper or one DeepSpeed engine has both."""

from typing import Any

from torch import nn

from swiftrl.model.load import causal_lm
from swiftrl.packing.reader import reading_scores


class ActorCritic(nn.Module):
    def __init__(self, actor: Any, critic: Any) -> None:
        super().__init__()
        self.actor, self.critic, self.config = actor, critic, actor.config

    def forward(self, role: str = "actor", **inputs: Any) -> Any:
        """`both` gives the actor's scores and the critic's values, for one backward pass."""
        if role != "both":
            return getattr(self, role)(**inputs)
        output = self.actor(**inputs)
        inputs.pop("output_router_logits", None)
        return output, self.critic(**inputs | reading_scores(causal_lm(self.critic)))

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """DeepSpeed leaves frozen weights out of a checkpoint, but under their first names only."""
        state, first_names = super().state_dict(*args, **kwargs), dict(self.named_parameters())
        for name, parameter in self.named_parameters(remove_duplicate=False):
            if name not in first_names and not parameter.requires_grad:
                state.pop(name, None)
        return state

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """So those are missing when it resumes."""
        return super().load_state_dict(state_dict, False, assign)
