"""Stochastic rounding to half precision.

An update is often far smaller than the gap between two bfloat16 values, so rounding to the nearest one erases it.
Rounding up with a probability equal to the share of the gap that was covered keeps it on average.
"""

import math

import torch
from torch import Tensor

from swiftrl.seeds import seeded

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of float32's mantissa


def round_stochastically(exact: Tensor, dtype: torch.dtype, seed: object) -> Tensor:
    """Round the float32 `exact`. A seed gives the same result on every device, and representable values stay."""
    if dtype not in DROPPED_BITS:
        return exact.to(dtype)
    low_bits = 2 ** DROPPED_BITS[dtype] - 1
    bits = _random_integers(exact.shape, low_bits, seed, exact.device)
    bits.add_(exact.view(torch.int32)).bitwise_and_(~low_bits)
    return bits.view(torch.float32).to(dtype)


def _random_integers(shape: torch.Size, mask: int, seed: object, device: torch.device) -> Tensor:
    """Return integers from 0 to `mask`, each the sum of one draw for its row and one for its column.

    Any two are independent, so a sum over weights varies no more than with a draw for each, which would be much slower.
    """
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    generator = torch.Generator().manual_seed(seeded(seed).getrandbits(63))
    draws = torch.randint(mask + 1, (rows + columns,), generator=generator, dtype=torch.int32, device="cpu")
    draws = draws.to(device, non_blocking=True)
    return (draws[:rows, None] + draws[rows:]).bitwise_and_(mask).view(shape)
