"""The passes in plain float64 torch. They state the maths, and run where no kernel does."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activations import ACTIVATIONS, LEAKY_RELU, NONE
from .options import (
    BIAS,
    CUMULATIVE,
    INVERSE_WEIGHT,
    INVSTD,
    MEAN,
    OFFSET,
    SCALE,
    SHIFT,
    Envelope,
    Gradients,
    GradientTypes,
    Options,
    Saved,
    State,
)
from .passes import Passes


def activate(options: Options, z: Tensor) -> Tensor:
    return ACTIVATIONS[options.activation].function(z, options.activation_param)


def follows_add(saved: Saved) -> bool:
    return saved.output is not None or saved.residual is not None


def pooled(options: Options, values: Tensor) -> Tensor:
    """Replace each column by the mean over its group of channels, for group norm."""
    if options.pooled_channels == 1:
        return values
    size = options.pooled_channels
    groups = values.reshape(len(values), values.size(1) // size, size)
    return groups.mean(-1, keepdim=True).expand_as(groups).reshape(values.shape)


def slope_of(options: Options) -> float:
    return options.activation_param if options.activation == LEAKY_RELU else 1.0


def normalising_terms(saved: Saved) -> tuple[Tensor, Tensor | float]:
    """xhat = centred * factor - offset."""
    if saved.from_output:
        return saved.coefficients[INVERSE_WEIGHT], 0.0
    return saved.coefficients[INVSTD], saved.coefficients[OFFSET]


def sums_of(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first.sum((1, 3)), second.sum((1, 3))]).reshape(2, -1)


class ReferencePasses(Passes):
    """Tensors are viewed as ``[groups, samples, channels, positions]``.

    Every step but the buffers' update is differentiable, which gives second derivatives. Each
    operation on the elements is a trip through memory, so all that can be is done per statistic.
    """

    def grouped(self, tensor: Tensor) -> Tensor:
        samples = tensor.size(0) // max(self.groups, 1)
        return tensor.reshape(self.groups, samples, self.channels, tensor.shape[2:].numel())

    def wide(self, tensor: Tensor) -> Tensor:
        return self.grouped(tensor.double())

    def narrow(self, values: Tensor, shape: torch.Size) -> Tensor:
        return values.reshape(shape).to(self.dtype, copy=True, memory_format=self.memory_format)

    def per_stat(self, values: Tensor) -> Tensor:
        """It is float64, and so is any sum or product that it is part of."""
        return values.double().reshape(self.groups, 1, self.channels, 1)

    def per_channel(self, vector: Tensor | None, absent: float) -> Tensor:
        if vector is None:
            return torch.full((self.stats,), absent, dtype=torch.float64, device=self.device)
        return vector.double().repeat(self.groups)

    def message(
        self, options: Options, first: Tensor, second: Tensor, into: Envelope | None
    ) -> Tensor:
        weight = min(self.count, 1) if options.rank_weighted else self.count
        header = [
            torch.full((1,), n, dtype=torch.float64, device=self.device)
            for n in (weight, self.count)
        ]
        if into is None:
            return torch.cat([first, second, *header])
        torch.cat([first, second, *header], out=into.buffer[: 2 * self.stats + 2])
        if into.tag_at:
            into.buffer[into.tag_at].fill_(into.tag)
            into.buffer[into.tag_at + 1].fill_(into.tag**2)
        return into.buffer

    def averages(self, message: Tensor) -> Tensor:
        return message[: 2 * self.stats].view(2, self.stats) / message[2 * self.stats].clamp(min=1)

    def share(self, options: Options, sums: Tensor) -> Tensor:
        """Where each rank counts once, each of its elements has an equal share of that."""
        return sums / max(self.count, 1) if options.rank_weighted else sums

    def input_sums(self, x: Tensor) -> Tensor:
        values = self.wide(x)
        return sums_of(values, values.square())

    def moments(self, options: Options, x: Tensor, into: Envelope | None = None) -> Tensor:
        first, second = self.share(options, self.input_sums(x))
        return self.message(options, first, second, into)

    def statistics(self, options: Options, message: Tensor) -> tuple[Tensor, Tensor]:
        mean, square = pooled(options, self.averages(message))
        variance = square - mean.square()
        # An infinite variance would scale every value to zero and hide the overflow.
        return mean, torch.where(variance.isfinite(), variance.clamp(min=0), torch.nan)

    def table(self, mean: Tensor, invstd: Tensor, state: State) -> list[Tensor]:
        """xhat = (x - MEAN) * INVSTD - OFFSET, and the output is act((x - MEAN) * SCALE + SHIFT).

        OFFSET holds what rounding MEAN lost, which in float64 is nothing.
        """
        weight, bias = self.per_channel(state.weight, 1), self.per_channel(state.bias, 0)
        return [mean, weight * invstd, bias, invstd, torch.zeros_like(mean)]

    def inverse_table(self, options: Options, spread: Tensor, state: State) -> list[Tensor]:
        """xhat = (unactivated output - BIAS) * INVERSE_WEIGHT.

        The output's rounding error reaches xhat multiplied by AMPLIFICATION. The divisor is
        clamped, so that xhat stays of order one even at a weight of zero.
        """
        weight, bias = self.per_channel(state.weight, 1), self.per_channel(state.bias, 0)
        smallest = 2**-14 if self.dtype == torch.float16 else 2**-40
        rounding = 2**-20 if self.dtype in (torch.float32, torch.float64) else 2**-8
        divisor = torch.maximum(weight.abs(), bias.abs() * rounding + smallest)
        shifted = torch.where(bias == 0, 0, bias.abs() / spread)
        amplification = (shifted + smallest / slope_of(options)) / weight.abs()
        return [bias, torch.where(weight < 0, -1, 1) / divisor, amplification]

    def update_running(
        self, options: Options, mean: Tensor, variance: Tensor, count: Tensor, state: State
    ) -> None:
        if state.running_mean is not None and state.running_var is not None:
            if not options.rank_weighted:
                variance = variance * count / (count - 1)
            momentum: float | Tensor = options.momentum
            if options.momentum == CUMULATIVE:
                momentum = 0.0 if state.batches is None else 1 / (state.batches.double() + 1)
            buffers = state.running_mean, state.running_var
            moved = [
                (1 - momentum) * buffer.double()
                + momentum * value.view(self.groups, self.channels).mean(0)
                for buffer, value in zip(buffers, (mean, variance))
            ]
            moved = [value.to(buffer.dtype) for buffer, value in zip(buffers, moved)]
            usable = (count > 1) & moved[0].isfinite() & moved[1].isfinite()
            for buffer, value in zip(buffers, moved):
                buffer.copy_(torch.where(usable, value, buffer))
        if state.batches is not None:
            state.batches.add_(1)

    @torch.no_grad()
    def normalize(
        self,
        options: Options,
        x: Tensor,
        message: Tensor | None,
        state: State,
        residual: Tensor | None = None,
        invertible: bool = False,
    ) -> tuple[Tensor, Tensor]:
        if options.batch_statistics:
            message = self.moments(options, x) if message is None else message
            mean, variance = self.statistics(options, message)
            self.update_running(options, mean, variance, message[2 * self.stats + 1], state)
        else:
            mean = self.per_channel(state.running_mean, 0)
            variance = self.per_channel(state.running_var, 1)
        invstd = (variance + options.eps).rsqrt()
        rows = self.table(mean, invstd, state)
        if invertible:
            rows += self.inverse_table(options, variance.sqrt() * invstd, state)
        table = torch.stack(rows)
        return self.repeat(options, x, table, residual), table

    def before_activation(self, centred: Tensor, table: Tensor, residual: Tensor | None) -> Tensor:
        z = torch.addcmul(self.per_stat(table[SHIFT]), centred, self.per_stat(table[SCALE]))
        return z if residual is None else z + self.grouped(residual)

    def repeat(self, options: Options, x: Tensor, table: Tensor, residual: Tensor | None) -> Tensor:
        z = self.before_activation(self.centred(options, Saved(x, table)), table, residual)
        return self.narrow(activate(options, z), x.shape)

    def centred(self, options: Options, saved: Saved) -> Tensor:
        """Return the input less its mean, or the unactivated output less the bias."""
        if not saved.from_output:
            return self.grouped(saved.values) - self.per_stat(saved.coefficients[MEAN])
        z = F.leaky_relu(self.wide(saved.values), 1 / slope_of(options))
        return z - self.per_stat(saved.coefficients[BIAS])

    def gated(self, options: Options, saved: Saved, centred: Tensor, dy: Tensor) -> Tensor:
        """Multiply ``dy`` by the activation's derivative."""
        if options.activation == NONE:
            return self.wide(dy)
        activation, param = ACTIVATIONS[options.activation], options.activation_param
        output = saved.values if saved.from_output else saved.output
        if output is None:
            z = self.before_activation(centred, saved.coefficients, saved.residual)
            return activation.gate_by_input(z, self.wide(dy), param)
        if activation.gate_by_output is None or not activation.output_is_enough(param):
            raise ValueError(
                f'The derivative of {activation.name} does not follow from its output. Save the '
                'input, and the residual if there is one.'
            )
        # Such a derivative is constant in pieces, so second derivatives need no path through it.
        return activation.gate_by_output(self.wide(output.detach()), self.wide(dy), param)

    def gated_sums(
        self, options: Options, saved: Saved, dy: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Return the sums of g and of g * centred, and the residual's gradient."""
        centred = self.centred(options, saved)
        gated = self.gated(options, saved, centred, dy)
        residual = self.narrow(gated, dy.shape) if follows_add(saved) else None
        return sums_of(gated, gated * centred), residual

    def grad_sums(
        self,
        options: Options,
        saved: Saved,
        dy: Tensor,
        types: GradientTypes,
        into: Envelope | None = None,
    ) -> tuple[Tensor, Gradients]:
        (first, second), residual = self.gated_sums(options, saved, dy)
        if self.count:  # An empty rank adds zero, even if the others made the table NaN.
            factor, offset = normalising_terms(saved)
            second = second * factor - first * offset
        message = self.message(options, first, second, into)
        return message, (None, *self.parameter_gradients(message, types), residual)

    def parameter_gradients(
        self, message: Tensor, types: GradientTypes
    ) -> tuple[Tensor | None, Tensor | None]:
        """Of the weight and the bias, from this rank's own message."""
        sums = message[: 2 * self.stats].view(2, self.groups, self.channels)
        weight, bias = (
            None if dtype is None else values.sum(0).to(dtype)
            for dtype, values in zip(types, (sums[1], sums[0]))
        )
        return weight, bias

    def grad_input(
        self, options: Options, saved: Saved, dy: Tensor, message: Tensor | None
    ) -> Tensor:
        if message is None or not options.batch_statistics:
            return self.combine(options, saved, dy, None)
        # Each channel's weight goes in before the pooling, so a weight of zero needs no care.
        scaled = self.share(options, self.averages(message)) * saved.coefficients[SCALE]
        mean, projection = pooled(options, scaled)
        factor, offset = normalising_terms(saved)
        terms = torch.stack([offset * projection - mean, -factor * projection])
        return self.combine(options, saved, dy, terms)

    def combine(self, options: Options, saved: Saved, dy: Tensor, terms: Tensor | None) -> Tensor:
        """Return g * SCALE, plus ``terms[0] + terms[1] * centred`` from batch statistics."""
        centred, scale = self.centred(options, saved), self.per_stat(saved.coefficients[SCALE])
        gated = self.wide(dy) if follows_add(saved) else self.gated(options, saved, centred, dy)
        if terms is None:
            return self.narrow(gated * scale, dy.shape)
        rest = torch.addcmul(self.per_stat(terms[0]), centred, self.per_stat(terms[1]))
        return self.narrow(torch.addcmul(rest, gated, scale), dy.shape)


class WidePasses(ReferencePasses):
    """Leaves results in float64 and in the layout they have, for a caller that converts them."""

    def narrow(self, values: Tensor, shape: torch.Size) -> Tensor:
        return values.reshape(shape)


def input_from_output(options: Options, saved: Saved) -> Tensor:
    """Return in float64 the input of a layer that saved its output."""
    passes = WidePasses(saved.values, options.per_sample)
    inverse_weight, offset, invstd, mean = (
        passes.per_stat(saved.coefficients[row]) for row in (INVERSE_WEIGHT, OFFSET, INVSTD, MEAN)
    )
    x = (passes.centred(options, saved) * inverse_weight + offset) / invstd + mean
    return x.reshape(passes.shape)
