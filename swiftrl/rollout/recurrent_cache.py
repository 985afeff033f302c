"""What the sampler keeps of a hybrid's recurrent layers: each row's last convolution inputs, and its state."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from swiftrl.packing.recurrence import Scan, SegmentRecurrence
from swiftrl.packing.tree import Segment


class RecordingRecurrence:
    """The `Recurrence` of a prefill, in which each prompt is one segment. It records how each prompt ends."""

    def __init__(self, segments: list[Segment]) -> None:
        self.recurrence = SegmentRecurrence(segments)
        self.lengths = [segment.length for segment in segments]
        self.states: list[Tensor] = []  # [prompts, ...] for each convolution and each scan, in the order of the calls

    def convolve(self, convolution: nn.Conv1d, inputs: Tensor) -> Tensor:
        reach = convolution.kernel_size[0] - 1
        ends = [part[max(0, len(part) - reach) :] for part in inputs[0].split(self.lengths)]
        self.states.append(torch.stack([pad(end, (0, 0, reach - len(end), 0)) for end in ends]))
        return self.recurrence.convolve(convolution, inputs)

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        outputs, states = self.recurrence.scan_with_states(scan, inputs)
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
