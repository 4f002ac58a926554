"""A pooler without weights."""

from torch import Tensor, nn

from torch_gguf.pickling import PickledByKey


class FirstToken(PickledByKey, nn.Module):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return hidden_states[:, 0]
