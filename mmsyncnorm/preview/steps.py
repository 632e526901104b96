"""A training step with no labels and no optimiser."""

import torch
from torch import Tensor, nn


class Step:
    """Forward, then backward from random gradients that are the same for every model.

    Args:
        dtype: That of autocast, or float32 for none.
    """

    def __init__(self, model: nn.Module, images: Tensor, dtype: torch.dtype) -> None:
        self.model, self.images, self.dtype = model, images, dtype
        self._output_gradients: list[Tensor] = []
        # Gradients accumulate into memory that they already have, so a peak is of activations.
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None

    def forward(self) -> list[Tensor]:
        device, is_mixed = self.images.device.type, self.dtype != torch.float32
        with torch.autocast(device, self.dtype if is_mixed else None, enabled=is_mixed):
            return self.model(self.images)

    def __call__(self) -> list[Tensor]:
        outputs = self.forward()
        if [y.shape for y in outputs] != [dy.shape for dy in self._output_gradients]:
            generator = torch.Generator().manual_seed(0)
            self._output_gradients = [
                torch.empty_like(y).copy_(
                    torch.randn(y.shape, generator=generator) / y.numel() ** 0.5
                )
                for y in outputs
            ]
        torch.autograd.backward(outputs, self._output_gradients)
        return [y.detach() for y in outputs]
