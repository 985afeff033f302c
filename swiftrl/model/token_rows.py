"""Under LoRA, the embedding and head rows of new and untrained tokens train beside the adapters.

A base model has never seen its chat template's tokens. With their rows frozen it cannot learn to end a turn.
"""

from collections.abc import Collection

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils import get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor
from transformers import PreTrainedModel

from swiftrl.distributed import shards
from swiftrl.model.parts import placeholder_ids
from swiftrl.model.source import ModelSource

NEAR = 0.1  # of a typical row's distance from the mean row
SAMPLED_ROWS = 2048


def untrained_tokens(model: PreTrainedModel, source: ModelSource, used: Collection[int]) -> list[int]:
    """The new tokens, and those of the tokenizer's added tokens that the data uses and the model has not learnt."""
    added = set(source.tokenizer.get_added_vocab().values()) - set(placeholder_ids(source.config))
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    with shards.gathered([embedding.weight, head.weight]), torch.no_grad():
        added = {token for token in added if token < len(head.weight)}
        candidates = sorted(added.intersection(used))
        if candidates and not (source.template and not source.template.is_end_declared):
            # Rows that never trained are where they started, or have all been pushed the same way.
            others = sorted({*added, *range(len(source.tokenizer), len(head.weight))})
            in_head, in_embedding = (_is_untrained(layer.weight, candidates, others) for layer in (head, embedding))
            is_padding = torch.tensor([token == getattr(embedding, "padding_idx", None) for token in candidates])
            in_head &= ~is_padding if head.weight is embedding.weight else True
            flags = (in_head | (in_embedding & ~is_padding)).tolist()
            candidates = [token for token, flag in zip(candidates, flags, strict=True) if flag]
    return sorted({*candidates, *source.new_token_ids})


def _is_untrained(weight: Tensor, tokens: list[int], others: list[int]) -> Tensor:
    """Whether each token's row is close to zero, to the mean row, or to the row of another token in `others`."""
    sample = weight[:: max(1, len(weight) // SAMPLED_ROWS)].float().cpu()
    mean = sample.mean(dim=0, keepdim=True)
    landmarks = torch.cat([weight[others].float().cpu(), mean, torch.zeros_like(mean)])
    distances = torch.cdist(weight[tokens].float().cpu(), landmarks)
    distances[range(len(tokens)), list(map(others.index, tokens))] = torch.inf
    return distances.amin(dim=1) < NEAR * (sample - mean).norm(dim=1).median()


def train_token_rows(config: LoraConfig, model: PreTrainedModel, tokens: list[int], whole_layers: bool) -> bool:
    """Make the tokens' embedding and LM head rows trainable in `config`. Return whether that changed it."""
    if not tokens:
        return False
    paths = {module: name for name, module in model.named_modules()}
    layers = embedding, head = paths[model.get_input_embeddings()], paths[model.get_output_embeddings()]
    saved = list(config.modules_to_save or ())
    is_saved = {path: any(f".{path}".endswith(f".{name}") for name in saved) for path in layers}
    frozen = [path for path in layers if not is_saved[path] and not check_target_module_exists(config, path)]
    if not frozen:
        return False
    # PEFT gives a tied head the embedding's rows, which it cannot do if the head trains whole.
    if whole_layers or (is_saved[head] and model.get_output_embeddings().weight is model.get_input_embeddings().weight):
        config.modules_to_save = saved + frozen
        return True
    before = config.trainable_token_indices or {}
    before = before if isinstance(before, dict) else {embedding: before}
    after = before | {path: list(dict.fromkeys([*before.get(path, ()), *tokens])) for path in frozen}
    config.trainable_token_indices = after
    return after != before


def load_with_new_rows(model: PreTrainedModel, folder: str, config: LoraConfig) -> PeftModel:
    """Load an adapter under a config that trains more token rows than it saved. Those start from the model's."""
    config.inference_mode = False
    config.init_lora_weights = config.init_lora_weights or True
    adapted, stored = get_peft_model(model, config), load_peft_weights(folder, device="cpu")
    with shards.gathered(adapted.parameters(), to_change=True):
        for name, fresh in get_peft_model_state_dict(adapted, save_embedding_layers=True).items():
            if name not in stored and "lora_" in name:
                raise RuntimeError(f"it has no {name}")
            own = stored.get(name, fresh[:0] if fresh.ndim else fresh).to(fresh)
            is_shorter = own.ndim and "lora_" not in name and own.shape[1:] == fresh.shape[1:]
            stored[name] = torch.cat([own, fresh[len(own) :]]) if is_shorter else own
        set_peft_model_state_dict(adapted, stored)
    return adapted


def expose_head_bias(model: PreTrainedModel) -> None:
    """The chunked loss reads the head's bias, and PEFT's wrapper passes on only its weight."""
    if isinstance(head := model.get_output_embeddings(), TrainableTokensWrapper):
        vars(head)["bias"] = head.original_module.bias
