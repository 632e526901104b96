"""The passes in plain torch. They state the maths, and run where no kernel does."""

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


def slope_of(options: Options) -> float:
    return options.activation_param if options.activation == LEAKY_RELU else 1.0


def normalising_terms(saved: Saved) -> tuple[Tensor, Tensor | float]:
    """xhat = centred * factor - offset."""
    if saved.from_output:
        return saved.coefficients[INVERSE_WEIGHT], 0.0
    return saved.coefficients[INVSTD], saved.coefficients[OFFSET]


def pooled(options: Options, rows: Tensor) -> Tensor:
    """Replace each column by the mean over its group of channels, for group norm."""
    size = options.pooled_channels
    if size == 1:
        return rows
    groups = rows.reshape(len(rows), rows.size(1) // size, size)
    return groups.mean(2, keepdim=True).expand_as(groups).reshape(rows.shape)


class ReferencePasses(Passes):
    """Works on the elements in ``precision``, and on each statistic's sums in float64.

    All but the buffers' update is differentiable, which gives second derivatives. No operation
    reads a value on the host, or is a matrix product, which autocast or TF32 would round.
    """

    precision = torch.float64

    def narrow(self, values: Tensor, copy: bool = False) -> Tensor:
        return values.to(self.dtype, copy=copy, memory_format=self.memory_format)

    def spent(self, temporary: Tensor) -> Tensor | None:
        """The ``out`` of the last operation that needs a temporary, since new memory is slow."""
        return None if torch.is_grad_enabled() else temporary

    def per_stat(self, values: Tensor) -> Tensor:
        """It has the working precision, and so has any sum or product that it is part of."""
        ones = [1] * (len(self.shape) - 2)
        return values.to(self.precision).reshape(self.groups, self.channels, *ones)

    def per_channel(self, vector: Tensor | None, absent: float) -> Tensor:
        if vector is None:
            return torch.full((self.stats,), absent, dtype=torch.float64, device=self.device)
        return vector.double().expand(self.groups, -1).reshape(self.stats)

    def total(self, values: Tensor) -> Tensor:
        """Sum each statistic's elements."""
        samples, positions = values.size(0) // max(self.groups, 1), values.shape[2:].numel()
        values = values.reshape(self.groups, samples, self.channels, positions)
        if values.is_cpu:  # There torch adds pairwise along one dimension only.
            values = values.sum(1 if samples > positions else 3, True, dtype=self.precision)
        return values.sum((1, 3), dtype=self.precision).reshape(self.stats)

    def with_counts(
        self, options: Options, first: Tensor, second: Tensor, into: Envelope | None
    ) -> Tensor:
        weight = min(self.count, 1) if options.rank_weighted else self.count
        counts = [
            torch.full((1,), n, dtype=torch.float64, device=self.device)
            for n in (weight, self.count)
        ]
        if into is None:
            return torch.cat([first, second, *counts])
        torch.cat([first, second, *counts], out=into.buffer[: 2 * self.stats + 2])
        if into.tag_at:
            into.buffer[into.tag_at].fill_(into.tag)
            into.buffer[into.tag_at + 1].fill_(into.tag**2)
        return into.buffer

    def averages(self, sums: Tensor) -> Tensor:
        return sums[: 2 * self.stats].view(2, self.stats) / sums[2 * self.stats].clamp(min=1)

    def share(self, options: Options, sums: Tensor) -> Tensor:
        """Where each rank counts once, each of its elements has an equal share of that."""
        return sums / max(self.count, 1) if options.rank_weighted else sums

    def input_sums(self, x: Tensor) -> Tensor:
        """Sum about a rough mean, so that float32 keeps the variance. Float64 takes it back out."""
        count = x.numel() // max(self.stats, 1)
        pivot = self.total(x.detach()) / max(count, 1)
        centred = x - self.per_stat(pivot)
        first = self.total(centred)
        second = self.total(torch.mul(centred, centred, out=self.spent(centred)))
        first, second = torch.stack([first, second]).double()
        plain = first.add(pivot, alpha=count)
        return torch.stack([plain, second.addcmul(first + plain, pivot)])

    def moments(self, options: Options, x: Tensor, into: Envelope | None = None) -> Tensor:
        first, second = self.share(options, self.input_sums(x))
        return self.with_counts(options, first, second, into)

    def statistics(self, options: Options, sums: Tensor) -> tuple[Tensor, Tensor]:
        mean, square = pooled(options, self.averages(sums))
        variance = square.addcmul(mean, mean, value=-1)
        # An infinite variance would scale every value to zero and hide the overflow.
        return mean, variance.nan_to_num(torch.nan, torch.nan, torch.nan).clamp(min=0)

    def forward_rows(self, mean: Tensor, invstd: Tensor, state: State) -> list[Tensor]:
        """xhat = (x - MEAN) * INVSTD - OFFSET, and the output is act((x - MEAN) * SCALE + SHIFT).

        OFFSET holds what rounding MEAN lost, which in float64 is nothing.
        """
        weight, bias = self.per_channel(state.weight, 1), self.per_channel(state.bias, 0)
        rounded = mean.to(self.precision).double()
        offset = (mean - rounded) * invstd
        return [rounded, weight * invstd, bias.addcmul(offset, weight, value=-1), invstd, offset]

    def inverse_rows(self, options: Options, spread: Tensor, state: State) -> list[Tensor]:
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
            old = torch.stack(buffers)
            new = torch.stack([mean, variance]).view(2, self.groups, self.channels).mean(1)
            moved = old.double().lerp(new, momentum).to(old.dtype)
            usable = (moved.abs().amax(0) < torch.inf) & (count > 1)
            for buffer, value in zip(buffers, torch.where(usable, moved, old)):
                buffer.data.copy_(value)  # As in torch, the version stays: a graph may hold it.
        if state.batches is not None:
            state.batches.add_(1)

    @torch.no_grad()
    def normalize(
        self,
        options: Options,
        x: Tensor,
        sums: Tensor | None,
        state: State,
        invertible: bool = False,
        residual: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if options.batch_statistics:
            sums = self.moments(options, x) if sums is None else sums
            mean, variance = self.statistics(options, sums)
            self.update_running(options, mean, variance, sums[2 * self.stats + 1], state)
        else:
            mean = self.per_channel(state.running_mean, 0)
            variance = self.per_channel(state.running_var, 1)
        invstd = (variance + options.eps).rsqrt()
        rows = self.forward_rows(mean, invstd, state)
        if invertible:
            rows += self.inverse_rows(options, variance.sqrt() * invstd, state)
        coefficients = torch.stack(rows).to(self.precision)
        return self.repeat(options, x, coefficients, residual), coefficients

    def centred(self, options: Options, saved: Saved) -> Tensor:
        """Return the input less its mean, or the unactivated output less the bias."""
        if not saved.from_output:
            return saved.values - self.per_stat(saved.coefficients[MEAN])
        z = F.leaky_relu(saved.values.to(self.precision), 1 / slope_of(options))
        return z - self.per_stat(saved.coefficients[BIAS])

    def before_activation(self, saved: Saved, centred: Tensor, out: Tensor | None = None) -> Tensor:
        scale, shift = (self.per_stat(saved.coefficients[row]) for row in (SCALE, SHIFT))
        z = torch.mul(centred, scale, out=out).add_(shift)
        return z if saved.residual is None else z.add_(saved.residual)

    def repeat(
        self, options: Options, x: Tensor, coefficients: Tensor, residual: Tensor | None
    ) -> Tensor:
        saved = Saved(x, coefficients, residual=residual)
        centred = self.centred(options, saved)
        z = self.before_activation(saved, centred, self.spent(centred))
        return self.narrow(activate(options, z))

    def gated(self, options: Options, saved: Saved, centred: Tensor, dy: Tensor) -> Tensor:
        """Multiply ``dy`` by the activation's derivative."""
        dy = dy.to(self.precision)
        if options.activation == NONE:
            return dy
        activation, param = ACTIVATIONS[options.activation], options.activation_param
        output = saved.values if saved.from_output else saved.output
        if output is None:
            return activation.gate_by_input(self.before_activation(saved, centred), dy, param)
        if activation.gate_by_output is None or not activation.output_is_enough(param):
            raise ValueError(
                f'The derivative of {activation.name} does not follow from its output. Save the '
                'input, and the residual if there is one.'
            )
        # Such a derivative is constant in pieces, so second derivatives need no path through it.
        return activation.gate_by_output(output.detach().to(self.precision), dy, param)

    def gated_sums(
        self, options: Options, saved: Saved, dy: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Return the sums of g and of g * centred, and the residual's gradient."""
        centred = self.centred(options, saved)
        gated = self.gated(options, saved, centred, dy)
        product = torch.mul(centred, gated, out=self.spent(centred))
        sums = torch.stack([self.total(gated), self.total(product)]).double()
        return sums, self.narrow(gated, copy=gated is dy) if follows_add(saved) else None

    def grad_sums(
        self,
        options: Options,
        saved: Saved,
        dy: Tensor,
        types: GradientTypes,
        into: Envelope | None = None,
    ) -> tuple[Tensor, Gradients]:
        (first, second), residual = self.gated_sums(options, saved, dy)
        if self.count:  # An empty rank adds zero, even if the others made the coefficients NaN.
            factor, offset = normalising_terms(saved)
            second = second * factor - first * offset
        weight, bias = (
            None if dtype is None else values.view(self.groups, self.channels).sum(0).to(dtype)
            for dtype, values in zip(types, (second, first))
        )
        return self.with_counts(options, first, second, into), (None, weight, bias, residual)

    def grad_input(self, options: Options, saved: Saved, dy: Tensor, sums: Tensor | None) -> Tensor:
        if sums is None or not options.batch_statistics:
            return self.combine(options, saved, dy, None)
        # Each channel's weight goes in before the pooling, so a weight of zero needs no care.
        scaled = self.share(options, self.averages(sums)) * saved.coefficients[SCALE]
        mean, projection = pooled(options, scaled)
        factor, offset = normalising_terms(saved)
        terms = torch.stack([offset * projection - mean, -factor * projection])
        return self.combine(options, saved, dy, terms.to(self.precision))

    def combine(self, options: Options, saved: Saved, dy: Tensor, terms: Tensor | None) -> Tensor:
        """Return g * SCALE, plus ``terms[0] + terms[1] * centred`` from batch statistics."""
        scale = self.per_stat(saved.coefficients[SCALE])
        if terms is None and (follows_add(saved) or options.activation == NONE):
            return self.narrow(dy * scale)
        centred = self.centred(options, saved)
        gated = dy if follows_add(saved) else self.gated(options, saved, centred, dy)
        if terms is None:
            return self.narrow(gated * scale)
        out = self.spent(centred)
        rest = torch.addcmul(self.per_stat(terms[0]), centred, self.per_stat(terms[1]), out=out)
        return self.narrow(torch.addcmul(rest, gated, scale, out=out))


class WidePasses(ReferencePasses):
    """For second derivatives. Autograd narrows results, and vmap refuses layouts and ``out``."""

    def spent(self, temporary: Tensor) -> None:
        return None

    def narrow(self, values: Tensor, copy: bool = False) -> Tensor:
        return values


def input_from_output(options: Options, saved: Saved) -> Tensor:
    """Return in float64 the input of a layer that saved its output."""
    passes = ReferencePasses(saved.values, options.per_sample)
    inverse_weight, offset, invstd, mean = (
        passes.per_stat(saved.coefficients[row]) for row in (INVERSE_WEIGHT, OFFSET, INVSTD, MEAN)
    )
    return (passes.centred(options, saved) * inverse_weight + offset) / invstd + mean
