"""What the parity checks share: random tokens, and the precision that a model computes in."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from swiftrl.distributed import shards
from swiftrl.model.parts import Parts, layers_in, placeholder_ids

# The mean gap between log-probabilities that rounding alone stays under.
TOLERANCE = {torch.float32: 2e-4, torch.float16: 0.03, torch.bfloat16: 0.2}
NOISE_FACTOR = 2.5  # an error of up to this many times the effect of `rounding_noise` passes
VOCABULARY = 1000  # probe tokens have ids below this


def compute_dtype(model: PreTrainedModel) -> torch.dtype:
    device = model.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else model.dtype


def rounding_dtype(model: PreTrainedModel) -> torch.dtype:
    """The coarsest precision in a forward pass."""
    dtypes = [compute_dtype(model)]
    quantisation = getattr(model.config, "quantization_config", None)
    if getattr(quantisation, "load_in_8bit", False):
        dtypes.append(torch.bfloat16)  # it rounds activations too, in a way that depends on the batch
    elif getattr(quantisation, "load_in_4bit", False):
        dtypes.append(model.config.quantization_config.bnb_4bit_compute_dtype)
    if model.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.append(torch.float16)  # TF32 has as many significant bits
    return max(dtypes, key=TOLERANCE.__getitem__)


def rounds_by_batch(model: PreTrainedModel) -> bool:
    """Whether a token's rounding depends on the other tokens, as with experts and quantised activations."""
    has_experts = any("expert" in name for name, _ in model.named_parameters())
    return has_experts or getattr(model.config, "quantization_config", None) is not None


@contextmanager
def rounding_noise(model: PreTrainedModel) -> Iterator[None]:
    """Move the input embeddings by about one rounding step. How far the results move shows what rounding can do."""
    step = torch.finfo(rounding_dtype(model)).eps

    def perturb(module: nn.Module, args: object, output: Tensor) -> Tensor:
        noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output.device)
        return (output * (1 + step * noise)).to(output.dtype)

    with model.get_input_embeddings().register_forward_hook(perturb):
        yield


def disagreement(model: PreTrainedModel, got: Tensor, expected: Tensor, slack: float = 1.0) -> str | None:
    gap = (got - expected).abs().mean().item()
    return None if gap <= slack * TOLERANCE[rounding_dtype(model)] else f"its log-probabilities are off by {gap:.2g}"


def probe_tokens(model: PreTrainedModel, count: int) -> Tensor:
    """Random token ids, drawn without touching the run's random state."""
    vocabulary = min(model.config.get_text_config().vocab_size, VOCABULARY)
    words = torch.tensor(sorted({*range(vocabulary)} - {*placeholder_ids(model.config)}))
    return words[torch.randint(len(words), (count,), generator=torch.Generator().manual_seed(0))].to(model.device)


def probe_length(model: PreTrainedModel, wanted: int) -> int:
    """`wanted`, or the model's context if that is shorter, since learnt positions end there."""
    return min(wanted, getattr(model.config.get_text_config(), "max_position_embeddings", None) or wanted)


def keeping_random_state(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


@contextmanager
def evaluating(model: PreTrainedModel) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


@contextmanager
def skipping_layers(layers: Sequence[nn.Module], kept: Sequence[nn.Module]) -> Iterator[None]:
    """Each layer that is not kept returns its input. The first must be kept, and shows the form of an output."""
    first_outputs: list[object] = []

    def skip(*args: object, **kwargs: object) -> object:
        states = [*args, *kwargs.values()][0]
        return (states, *first_outputs[0][1:]) if isinstance(first_outputs[0], tuple) else states

    with ExitStack() as undo:
        for layer in layers:
            if layer not in kept:
                set_for_now(undo, layer, forward=skip)
            elif layer is layers[0]:
                undo.enter_context(layer.register_forward_hook(lambda *call: first_outputs.append(call[-1])))
        yield


def shallow_tower(model: PreTrainedModel) -> AbstractContextManager[None]:
    """Skip the vision tower's layers that are like its first. What is checked is how its output reaches the decoder."""

    def kind(layer: nn.Module) -> object:
        return type(layer), list(map(shards.shape, layer.parameters()))

    tower = Parts(model).tower if placeholder_ids(model.config) else None
    layers = layers_in(tower) if tower else []
    return skipping_layers(layers, layers[:1] + [layer for layer in layers if kind(layer) != kind(layers[0])])


def set_for_now(undo: ExitStack, module: nn.Module, **values: object) -> None:
    for name, value in values.items():
        if name in vars(module):
            undo.callback(setattr, module, name, getattr(module, name))
        else:
            undo.callback(delattr, module, name)
        setattr(module, name, value)
