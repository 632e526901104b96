"""Operators that lack a CPU kernel: SyncBatchNorm's, RMSNorm's and an older loss scaler's."""

import torch

LIBRARY = torch.library.Library('aten', 'IMPL')


def per_channel(values, x):
    return values.view(-1, *[1] * (x.dim() - 2))


def all_but_channels(x):
    return [0, *range(2, x.dim())]


def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(x.float(), all_but_channels(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x, means, invstds, running_mean, running_var, momentum, eps, counts
):
    total = counts.sum()
    shares = (counts / total)[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    y = (x - per_channel(mean, x)) * per_channel(invstd, x)
    if weight is not None:
        y = y * per_channel(weight, x) + per_channel(bias, x)
    return y.to(x.dtype)


def batch_norm_backward_reduce(dy, x, mean, invstd, weight, *wanted):
    sums = dy.float().sum(all_but_channels(x))
    products = (dy * (x - per_channel(mean, x))).sum(all_but_channels(x))
    return sums, products, products * invstd, sums.clone()


def batch_norm_backward_elemt(dy, x, mean, invstd, weight, sums, products, counts):
    slope = per_channel(products * invstd**2 / counts.sum(), x)
    dx = dy - per_channel(sums / counts.sum(), x) - (x - per_channel(mean, x)) * slope
    return (dx * per_channel(invstd if weight is None else invstd * weight, x)).to(x.dtype)


def _fused_rms_norm_backward(dy, x, shape, rstd, weight, wanted):
    normalized, last = x * rstd, [*range(-len(shape), 0)]
    scaled = dy if weight is None else dy * weight
    dx = (scaled - normalized * (scaled * normalized).mean(last, keepdim=True)) * rstd
    return dx.to(x.dtype), (dy * normalized).reshape(-1, *shape).sum(0).to(x.dtype)


def _amp_foreach_non_finite_check_and_unscale_(gradients, found_inf, inverse_scale):
    for gradient in gradients:
        found_inf.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.mul_(inverse_scale.item())


def _amp_update_scale_(scale, good_steps, found_inf, growth, backoff, interval):
    if found_inf.item():
        good_steps.zero_()
        return scale.mul_(backoff)
    if good_steps.add_(1).item() == interval:
        good_steps.zero_()
        return scale.mul_(growth)
    return scale


def register():
    for operator in (
        batch_norm_stats,
        batch_norm_gather_stats_with_counts,
        batch_norm_elemt,
        batch_norm_backward_reduce,
        batch_norm_backward_elemt,
        _fused_rms_norm_backward,
        _amp_foreach_non_finite_check_and_unscale_,
        _amp_update_scale_,
    ):
        name = operator.__name__
        exists = hasattr(torch.ops.aten, name)
        if exists and not torch._C._dispatch_has_kernel_for_dispatch_key(f'aten::{name}', 'CPU'):
            LIBRARY.impl(name, operator, 'CPU')
