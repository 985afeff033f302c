"""The parity check's second part: long rows of unequal length, in train mode, with gradients.

To keep it quick, only the first layer of each type and the last layer run. How much error is too much is measured on
the model itself, with `rounding_noise`.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from swiftrl.console import notice
from swiftrl.data.encode import IGNORED
from swiftrl.model import shards
from swiftrl.model.oom import is_oom
from swiftrl.model.parts import layers_in, text_part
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
)

LONGEST_ROW = 240  # tokens
LEAST_LIMIT = 1e-4  # relative
LARGEST_WEIGHT = 2**20  # elements; the gradients of larger weights are not kept for comparison
RANDOM_RATES = re.compile(r"dropout|pdrop|layerdrop|jitter_noise")  # attributes of a module

Row = tuple[Tensor, Tensor]  # a prompt and a completion


@dataclass(frozen=True)
class Result:
    states: list[Tensor]  # of each row: the last hidden states that predict its completion
    gradients: list[Tensor]  # of the embeddings by token id, then of the small trainable weights; or none


class LongProbe:
    def __init__(self, model: Any, gradients: bool = True) -> None:
        """It runs the model as it is now, a row at a time, and takes that as right."""
        self.model, self.dtype = model, rounding_dtype(model)
        # Under ZeRO-3 a backward pass belongs to the engine.
        self.gradients = gradients and not shards.is_sharded(model.get_input_embeddings().weight)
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

    def errors(self) -> dict[str, float]:
        """The relative errors of one batch of the rows, to set beside `noise`."""
        return _errors(self._run(self.rows), self.expected)

    def problem(self) -> str | None:
        """Run the rows as one batch, in the way that the model now does that."""
        with self._giving_up_on_oom():
            return self._problem() if self.fits else None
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

    def _problem(self) -> str | None:
        got = self._run(self.rows)
        for name, error in _errors(got, self.expected).items():
            least = TOLERANCE[self.dtype] if name == "weight gradients" else LEAST_LIMIT
            if not error <= max(least, NOISE_FACTOR * self.noise[name]):
                return f"on long rows its {name} are off by {error:.1%}"
        with torch.no_grad():
            changed = self._run(self.other_rows)
        leak = max(map(_median_error, changed.states[1:], got.states[1:]))
        allowed = self.noise["hidden states"] * (NOISE_FACTOR if rounds_by_batch(self.model) else 0.1)
        return None if leak <= max(LEAST_LIMIT, allowed) else f"one completion changes the others by {leak:.1%}"

    def _one_by_one(self) -> Result:
        results = [self._run([row]) for row in self.rows]
        gradients = zip(*(result.gradients for result in results), strict=True)
        return Result([result.states[0] for result in results], [torch.stack(each).sum(dim=0) for each in gradients])

    def _run(self, rows: list[Row]) -> Result:
        model, batch, states = self.model, _batch(rows), []
        scored, embeddings = batch["labels"][:, 1:] != IGNORED, model.get_input_embeddings()
        shape = VOCABULARY, shards.shape(embeddings.weight)[1]
        # Its gradient is that of the embeddings, summed by token id, so it is the same however rows are packed.
        offsets = torch.zeros(shape, device=model.device, requires_grad=True)

        def add_offsets(module: Any, args: tuple[Any, ...], output: Tensor) -> Tensor:
            return output + offsets[args[0] % VOCABULARY].to(output.dtype)

        def keep_states(module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
            last = output.last_hidden_state.detach().float()
            is_packed = kwargs["input_ids"] is not batch["input_ids"]  # then only the scored states are left
            states.extend((last[0] if is_packed else last[:, :-1][scored]).split([len(row[1]) for row in rows]))

        with (
            self._few_layers(),
            _training_without_dropout(model),
            torch.set_grad_enabled(self.gradients and torch.is_grad_enabled()),
            embeddings.register_forward_hook(add_offsets),
            model.base_model.register_forward_hook(keep_states, with_kwargs=True),
        ):
            loss = model(**batch, fused_lm_head=True).log_probs.sum()
            if not loss.requires_grad:
                return Result(states, [])
            weights = [w for layer in self.kept for w in layer.parameters() if w.requires_grad]
            inputs = [offsets, *(weight for weight in weights if weight.numel() <= LARGEST_WEIGHT)]
            by_token, *by_weight = torch.autograd.grad(loss, inputs, materialize_grads=True)
        return Result(states, [by_token, torch.cat([by_token.new_zeros(1), *(g.flatten().float() for g in by_weight)])])

    @contextmanager
    def _few_layers(self) -> Iterator[None]:
        """The other layers pass their input on. The last one is checkpointed, so both ways of training are tried."""
        first_outputs: list[Any] = []

        def skip(states: Tensor, *args: Any, **kwargs: Any) -> Any:
            return (states, *first_outputs[0][1:]) if isinstance(first_outputs[0], tuple) else states

        with ExitStack() as undo:
            for layer in self.layers:
                _set_for_now(undo, layer, gradient_checkpointing=layer is self.layers[-1])
                _set_for_now(undo, layer, _gradient_checkpointing_func=partial(checkpoint, use_reentrant=False))
                if layer not in self.kept:
                    _set_for_now(undo, layer, forward=skip)
                elif layer is self.layers[0]:
                    undo.enter_context(layer.register_forward_hook(lambda *call: first_outputs.append(call[-1])))
            yield


def _rows(model: Any) -> tuple[list[Row], list[Row]]:
    """Two completions of a long prompt, and one of a short prompt that starts alike. Then with the first replaced."""
    unit = probe_length(model, LONGEST_ROW) // 12
    long, short_end, first, other, second, third = probe_tokens(model, 16 * unit + 12).split(
        [10 * unit, 3, 2 * unit, 2 * unit, 9, 2 * unit]
    )
    rest = [(long, second), (torch.cat([long[:unit], short_end]), third)]
    return [(long, first), *rest], [(long, other), *rest]


def _batch(rows: list[Row]) -> dict[str, Tensor]:
    ids = [torch.cat(row) for row in rows]
    labels = [torch.cat([torch.full_like(prompt, IGNORED), completion]) for prompt, completion in rows]
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
    }


def _errors(got: Result, expected: Result) -> dict[str, float]:
    """Relative errors, by what they are of."""
    errors = {"hidden states": max(map(_median_error, got.states, expected.states))}
    # In float16 the plain model's own gradients may overflow.
    if expected.gradients and all(gradient.isfinite().all() for gradient in expected.gradients):
        errors["input gradients"] = _median_error(got.gradients[0], expected.gradients[0])
        errors["weight gradients"] = _median_error(got.gradients[1][None], expected.gradients[1][None])
    return errors


def _median_error(got: Tensor, expected: Tensor) -> float:
    """Over the vectors that are not zero. Unlike a mean, it ignores a token that rounding sent to another expert."""
    sizes = expected.norm(dim=1)
    errors = ((got - expected).norm(dim=1) / sizes)[sizes != 0]
    return errors.nan_to_num(torch.inf).median().item() if len(errors) else 0.0


@contextmanager
def _training_without_dropout(model: Any) -> Iterator[None]:
    with ExitStack() as undo, keeping_random_state(model.device):
        undo.callback(model.train, model.training)
        for module in model.train().modules():
            if isinstance(module, nn.Dropout):
                _set_for_now(undo, module, p=0.0)
            rates = [name for name, value in vars(module).items() if type(value) is float and RANDOM_RATES.search(name)]
            _set_for_now(undo, module, **dict.fromkeys(rates, 0.0))
        yield


def _set_for_now(undo: ExitStack, module: Any, **values: Any) -> None:
    for name, value in values.items():
        if name in vars(module):
            undo.callback(setattr, module, name, getattr(module, name))
        else:
            undo.callback(delattr, module, name)
        setattr(module, name, value)
