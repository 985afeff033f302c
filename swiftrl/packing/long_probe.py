"""The parity check's second part: long rows of unequal length, in train mode, with gradients.

To keep it quick, only the first layer of each type and the last layer run. How much error is too much is measured on
the model itself, with `rounding_noise`.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from swiftrl.console import notice
from swiftrl.distributed import shards
from swiftrl.model.head import hidden_state_head
from swiftrl.model.oom import is_oom
from swiftrl.model.parts import layers_in, text_part
from swiftrl.packing.batch import pack
from swiftrl.packing.forward import forward, use_mode
from swiftrl.packing.mode import PADDED, ForwardMode
from swiftrl.packing.probes import (
    NOISE_FACTOR,
    TOLERANCE,
    VOCABULARY,
    keeping_random_state,
    probe_length,
    probe_tokens,
    rounding_dtype,
    rounding_noise,
    rounds_by_batch,
    set_for_now,
    skipping_layers,
)
from swiftrl.packing.sequence import TokenSequence

LONGEST_ROW = 240  # tokens
LEAST_LIMIT = 1e-4  # relative
LARGEST_WEIGHT = 2**20  # elements; the gradients of larger weights are not kept for comparison
RANDOM_RATES = re.compile(r"dropout|pdrop|layerdrop|jitter_noise")  # attributes of a module


@dataclass(frozen=True)
class Result:
    states: list[Tensor]  # of each row: the last hidden states that predict its completion
    gradients: list[Tensor]  # of the embeddings by token id, then of the small trainable weights; or none


class LongProbe:
    def __init__(self, model: PreTrainedModel, gradients: bool = True) -> None:
        """Run the plain model on one row at a time, and keep the results as the expected ones."""
        use_mode(model, PADDED)
        self.model = model
        self.dtype = rounding_dtype(model)
        self.gradients = gradients
        self.rows, self.other_rows = _rows(model)
        self.layers = layers_in(text_part(model))
        kinds = getattr(model.config.get_text_config(), "layer_types", None) or []
        firsts = {0, len(self.layers) - 1, *map(kinds.index, kinds)}
        self.kept = [layer for index, layer in enumerate(self.layers) if index in firsts]
        self.fits = True
        with self._giving_up_on_oom():
            try:
                self.expected = self._one_by_one()
            except (KeyError, TypeError, ValueError, AttributeError):  # a layer needs what a skipped one passes on
                self.kept = self.layers
                self.expected = self._one_by_one()
            with rounding_noise(model):
                self.noise = _errors(self._one_by_one(), self.expected)

    def errors(self, mode: ForwardMode) -> dict[str, float]:
        """The relative errors when the rows run as one batch, for comparison with `noise`."""
        return _errors(self._run(self.rows, mode), self.expected)

    def problem(self, mode: ForwardMode) -> str | None:
        """Run the rows as one batch in this mode, which the model must be using. Say what differs, if anything."""
        with self._giving_up_on_oom():
            return self._problem(mode) if self.fits else None
        return None

    @contextmanager
    def _giving_up_on_oom(self) -> Iterator[None]:
        """A run on short rows may need less memory than this check."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_oom(error):
                raise
            self.fits = False
            notice("memory is too short for the parity check on long rows, so only short rows were checked.")

    def _problem(self, mode: ForwardMode) -> str | None:
        got = self._run(self.rows, mode)
        for name, error in _errors(got, self.expected).items():
            least = self._least_weight_limit(got) if name == "weight gradients" else LEAST_LIMIT
            if not error <= max(least, NOISE_FACTOR * self.noise[name]):
                return f"on long rows its {name} are off by {error:.1%}"
        with torch.no_grad():
            changed = self._run(self.other_rows, mode)
        leak = max(map(_median_error, changed.states[1:], got.states[1:]))
        allowed = self.noise["hidden states"] * (NOISE_FACTOR if rounds_by_batch(self.model) else 0.1)
        return None if leak <= max(LEAST_LIMIT, allowed) else f"one completion changes the others by {leak:.1%}"

    def _least_weight_limit(self, got: Result) -> float:
        """A weight's gradient sums all tokens, so no median can leave out one that rounding sent to another expert.

        The hidden states of all tokens together show how much such tokens changed.
        """
        if self.dtype == torch.float32 or not rounds_by_batch(self.model):
            return TOLERANCE[self.dtype]
        states, expected = torch.cat(got.states), torch.cat(self.expected.states)
        return max(TOLERANCE[self.dtype], NOISE_FACTOR * ((states - expected).norm() / expected.norm()).item())

    def _one_by_one(self) -> Result:
        results = [self._run([row], PADDED) for row in self.rows]
        gradients = zip(*(result.gradients for result in results), strict=True)
        return Result([result.states[0] for result in results], [torch.stack(each).sum(dim=0) for each in gradients])

    def _run(self, rows: list[TokenSequence], mode: ForwardMode) -> Result:
        model = self.model
        batch = pack(rows, mode, model)
        embeddings = model.get_input_embeddings()
        shape = VOCABULARY, shards.shape(embeddings.weight)[1]
        # The gradient of these zeros is that of the embeddings, summed by token id, which no packing should change.
        offsets = torch.zeros(shape, device=model.device, requires_grad=True)

        def add_offsets(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            return output + offsets[args[0] % VOCABULARY].to(output.dtype)

        with (
            self._few_layers(),
            _training_without_dropout(model),
            torch.set_grad_enabled(self.gradients and torch.is_grad_enabled()),
            embeddings.register_forward_hook(add_offsets),
        ):
            last = forward(model, batch, hidden_state_head).values["states"].float()
            # Each target gives its state a direction of its own. The LM head would take most of this check's time.
            directions = torch.outer(batch.targets + 1, torch.arange(1, last.size(1) + 1, device=last.device)).sin()
            states, loss = (
                list(last.detach().split(batch.output_counts)),
                (last * directions).sum() / last.size(1) ** 0.5,
            )
            if not loss.requires_grad:
                return Result(states, [])
            weights = [w for layer in self.kept for w in layer.parameters() if w.requires_grad]
            inputs = [offsets, *(weight for weight in weights if weight.numel() <= LARGEST_WEIGHT)]
            by_token, *by_weight = torch.autograd.grad(loss, inputs, materialize_grads=True)
        return Result(states, [by_token, torch.cat([by_token.new_zeros(1), *(g.flatten().float() for g in by_weight)])])

    @contextmanager
    def _few_layers(self) -> Iterator[None]:
        """Skip all but the kept layers. The last is checkpointed, so training is tried with and without that."""
        with skipping_layers(self.layers, self.kept), ExitStack() as undo:
            for layer in self.layers:
                set_for_now(undo, layer, gradient_checkpointing=layer is self.layers[-1])
                set_for_now(undo, layer, _gradient_checkpointing_func=partial(checkpoint, use_reentrant=False))
            yield


def _rows(model: PreTrainedModel) -> tuple[list[TokenSequence], list[TokenSequence]]:
    """Two completions of a long prompt and one of a short prompt that starts alike; and the same with another first."""
    unit = probe_length(model, LONGEST_ROW) // 12
    parts = probe_tokens(model, 16 * unit + 12).split([10 * unit, 3, 2 * unit, 2 * unit, 9, 2 * unit])
    long, short_end, first, other, second, third = (part.tolist() for part in parts)
    sequence = TokenSequence.from_completion
    rest = [sequence(long, second), sequence(long[:unit] + short_end, third)]
    return [sequence(long, first), *rest], [sequence(long, other), *rest]


def _errors(got: Result, expected: Result) -> dict[str, float]:
    """The relative error of each thing that is compared."""
    errors = {"hidden states": max(map(_median_error, got.states, expected.states))}
    # In float16 the plain model's own gradients may overflow.
    if expected.gradients and all(gradient.isfinite().all() for gradient in expected.gradients):
        errors["input gradients"] = _median_error(got.gradients[0], expected.gradients[0])
        errors["weight gradients"] = _median_error(got.gradients[1][None], expected.gradients[1][None])
    return errors


def _median_error(got: Tensor, expected: Tensor) -> float:
    """The median over the non-zero vectors. Unlike a mean, it ignores a token that rounding sent to another expert."""
    sizes = expected.norm(dim=1)
    errors = ((got - expected).norm(dim=1) / sizes)[sizes != 0]
    return errors.nan_to_num(torch.inf).median().item() if len(errors) else 0.0


@contextmanager
def _training_without_dropout(model: PreTrainedModel) -> Iterator[None]:
    with ExitStack() as undo, keeping_random_state(model.device):
        undo.callback(model.train, model.training)
        for module in model.train().modules():
            if isinstance(module, nn.Dropout):
                set_for_now(undo, module, p=0.0)
            rates = [name for name, value in vars(module).items() if type(value) is float and RANDOM_RATES.search(name)]
            set_for_now(undo, module, **dict.fromkeys(rates, 0.0))
        yield
