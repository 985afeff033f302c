"""What the sampler keeps of a hybrid's recurrent layers: each row's last convolution inputs, and its state."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, pad

from swiftrl.packing.recurrence import Scan, SegmentRecurrence
from swiftrl.packing.tree import Segment


class RecordingRecurrence:
    """The `Recurrence` of a prefill, in which each prompt is one segment. It records how each prompt ends."""

    def __init__(self, lengths: list[int], earlier: list[Tensor]) -> None:
        """`earlier` has the `states` that the prompts continue from, and is empty if they start afresh."""
        self.lengths = lengths
        self.states: list[Tensor] = []  # [prompts, ...] for each convolution and each scan, in the order of the calls
        self._earlier = iter(earlier)
        self._scans = SegmentRecurrence([Segment(length) for length in lengths])

    def convolve(self, convolution: nn.Conv1d, inputs: Tensor) -> Tensor:
        """Put each prompt's earlier inputs in front of it, convolve that row, and drop their outputs."""
        reach = convolution.kernel_size[0] - 1
        if (earlier := next(self._earlier, None)) is None:
            earlier = inputs.new_zeros(len(self.lengths), reach, inputs.size(2))
        parts = [torch.cat(pair) for pair in zip(earlier, inputs[0].split(self.lengths), strict=True)]
        self.states.append(torch.stack([part[len(part) - reach :] for part in parts]))
        row = pad(torch.cat(parts), (0, 0, 0, reach)).to(convolution.weight.dtype)
        outputs = conv1d(row.T[None], convolution.weight, convolution.bias, groups=convolution.groups)[0].T
        own = [part[: len(part) - reach] for part in outputs.split([len(part) for part in parts])]
        return torch.cat(own)[None].to(inputs.dtype)

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        outputs, states = self._scans.scan_with_states(scan, inputs, list(next(self._earlier, ())))
        self.states.append(torch.stack([states[index] for index in range(len(states))]).float())
        return outputs


class DecodingRecurrence:
    """The `Recurrence` of one decoding step. It updates the rows' states in place."""

    def __init__(self, states: list[Tensor]) -> None:
        self._unvisited: Iterator[Tensor] = iter(states)

    def convolve(self, convolution: nn.Conv1d, inputs: Tensor) -> Tensor:
        earlier = next(self._unvisited)
        window = torch.cat([earlier, inputs], dim=1)
        earlier.copy_(window[:, 1:])
        outputs = (window.float() * convolution.weight[:, 0].T).sum(dim=1, keepdim=True)
        return (outputs if convolution.bias is None else outputs + convolution.bias).to(inputs.dtype)

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        with torch.autocast(inputs[0].device.type, enabled=False):
            return scan.step(next(self._unvisited), *(each[:, 0] for each in inputs))[:, None]
