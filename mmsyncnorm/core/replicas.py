"""The core for DataParallel: one autograd node over the shards of all replicas."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat import never_compiled
from ..exchange.ranks import LayerExchange, SyncGroup
from ..exchange.replicas import ReplicaSlot, add_on_each_device
from ..ops import Options, Passes, State
from . import second_order, steps
from .checks import check_input, check_state, single_value_error
from .function import Job
from .inversion import Inversion


class Offer(NamedTuple):
    x: Tensor
    passes: Passes
    options: Options
    state: State
    inversion: Inversion | None


def _pool(messages: list[Tensor], exchange: LayerExchange | None, phase: str) -> list[Tensor]:
    totals = add_on_each_device(messages)
    if exchange is None:
        return totals
    total = exchange.sum(totals[0], phase)
    return [total.to(message.device) for message in messages]


class JointNormalization(torch.autograd.Function):
    """Takes the input, weight and bias of each replica in turn."""

    @staticmethod
    def forward(ctx: Any, jobs: list[Job], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.jobs, shards = jobs, list(zip(jobs, tensors[::3]))
        moments = [job.passes.moments(job.options, x) for job, x in shards]
        outputs: list[Tensor] = []
        saved: list[Tensor | None] = []
        for (job, x), total in zip(shards, _pool(moments, jobs[0].exchange, 'forward')):
            invertible = job.inversion is not None
            y, table = job.passes.normalize(job.options, x, total, job.state, None, invertible)
            outputs.append(y)
            saved += job.pack(x, y, table, None)
        ctx.save_for_backward(*saved)
        return tuple(outputs)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *all_dy: Tensor) -> tuple[Tensor | None, ...]:
        jobs: list[Job] = ctx.jobs
        tensors, needs, (_, options, _, exchange, *_) = (
            ctx.saved_tensors,
            ctx.needs_input_grad,
            jobs[0],
        )
        saved = [job.unpack(tensors[4 * i : 4 * i + 4]) for i, job in enumerate(jobs)]
        types = [job.gradient_types(*needs[3 * i + 2 : 3 * i + 4]) for i, job in enumerate(jobs)]
        if second_order.is_needed(all_dy[0]):
            shards = list(map(Job.differentiable, jobs, saved, all_dy, types))
            gradients = second_order.gradients(shards, options, exchange)
            return None, *(gradient for own in gradients for gradient in own[:3])
        work = [(j.passes, s, j.passes.conform(dy)) for j, s, dy in zip(jobs, saved, all_dy)]
        sums = [passes.grad_sums(options, s, dy, t) for (passes, s, dy), t in zip(work, types)]
        totals = _pool([message for message, _ in sums], exchange, 'backward')
        result: list[Tensor | None] = [None]
        for (passes, s, dy), (_, own), total, needed in zip(work, sums, totals, needs[1::3]):
            result += passes.grad_input(options, s, dy, total) if needed else None, own[1], own[2]
        return tuple(result)


def _run_together(
    offers: list[Offer], moves_buffers: bool, exchange: LayerExchange | None
) -> tuple[Tensor, ...]:
    if len({(offer.passes.channels, offer.options) for offer in offers}) > 1:
        raise ValueError('Replicas of one layer differ in their channels or options. Match them.')
    if exchange is None and sum(offer.passes.count for offer in offers) == 1:
        raise single_value_error(max(offer.x.shape for offer in offers), per_sample=False)
    jobs, moved = [], set()
    tensors: list[Tensor | None] = []
    for x, passes, options, state, inversion in offers:
        buffer = None if state.running_mean is None else state.running_mean.data_ptr()
        if not moves_buffers or buffer in moved:  # Replicas on one device may share their buffers.
            state = state.without_buffers()
        moved.add(buffer)
        job = Job(passes, options, state, exchange)
        jobs.append(job.with_inversion(inversion, x) if torch.is_grad_enabled() else job)
        tensors += x, state.weight, state.bias
    return JointNormalization.apply(jobs, *tensors)


def normalize_replica(
    seat: ReplicaSlot,
    x: Tensor,
    arguments: Callable[[], tuple[State, Options]],
    sync_group: SyncGroup | None,
    inversion: Inversion | None,
) -> Tensor:
    """As ``normalize``. ``arguments`` is called inside, so that its errors free the others."""

    def prepare() -> Offer:
        state, options = arguments()
        check_input(x)
        check_state(x, state, options)
        return Offer(*steps.prepare(x, options), options, state, inversion)

    def combine(offers: list[Offer], is_whole: bool) -> tuple[Tensor, ...]:
        return _run_together(
            offers, is_whole, None if sync_group is None else sync_group.exchange()
        )

    return seat.meet(prepare, combine, x)
