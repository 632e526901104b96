"""The all-reduce as GPUs use it, run here on CPU ranks, and what it asks of torch's groups."""

import atexit
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import backends
from support.families import SYNCHRONISED, one_of_each
from support.ranks import Ranks, spy_on_all_reduce
from support.synchronised import (
    TwoLayers,
    batch,
)
from support.truth import (
    assert_matches,
    assert_unchanged,
    expected_step,
    joined,
    randomised,
    snapshot,
    step,
)
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from mmsyncnorm import NaiveSyncBatchNorm1d, NaiveSyncBatchNorm2d, SyncND
from mmsyncnorm.compat.distributed import timeout_of
from mmsyncnorm.exchange import deferred_check, peer_memory, streams
from mmsyncnorm.exchange import ranks as exchange
from mmsyncnorm.exchange.deferred_check import BATCH, DeferredAllReduce
from mmsyncnorm.exchange.transport import CAPACITY
from mmsyncnorm.host_copy import HostCopy

CPU = torch.device('cpu')
SHORT, LONG = partial(NaiveSyncBatchNorm1d, 4), partial(SyncND, 64)
each_backend = pytest.mark.parametrize('backend', ['reference', backends.BEST_CPU])


@contextmanager
def as_on_gpus(*models):
    """Gives the layers a new group, which opens the GPUs' transport at its first use."""
    group = dist.new_group()
    for layer in (layer for model in models for layer in model.modules()):
        if hasattr(layer, 'sync_group'):
            layer.process_group = group
    with (
        mock.patch.object(exchange.shared_memory, 'agree_on_transport', return_value=(None, True)),
        mock.patch.object(exchange, 'CheckedAllReduce', DeferredAllReduce),
        mock.patch.object(deferred_check, 'SECONDS', 1e9),  # All ranks then read at the same step.
        mock.patch.object(atexit, 'register') as at_exit,
    ):
        yield group, at_exit
    # Taken out, or a later test on these ranks could be told of this one's swap.
    assert type(exchange.group_exchange(group).transports.pop(CPU)) is DeferredAllReduce
    dist.destroy_process_group(group)


@contextmanager
def capturing():
    with (
        mock.patch.object(deferred_check, 'is_capturing', return_value=True),
        mock.patch.object(deferred_check, 'HostCopy', side_effect=AssertionError),
    ):
        yield


def step_after_many(rank, backend, layer, xs, dys):
    wide = NaiveSyncBatchNorm1d(300)
    with as_on_gpus(layer, wide):
        with torch.inference_mode():
            wide(torch.randn(2, 300))
        for _ in range(2 * BATCH):
            wide(torch.full((2, 300), torch.nan))
        with spy_on_all_reduce() as spy, backends.use(backend):
            found = step(layer, xs[rank], dys[rank])
        for (_, (buffer,), _), _ in spy.call_args_list:
            assert len(buffer) == CAPACITY + 2 and not buffer[2 * 8 + 2 : CAPACITY].any()
        assert spy.call_count == 2
        return found


@each_backend
def test_reused_envelopes_are_clean_and_give_one_big_batch(ranks, backend):
    layer, (x, dy) = randomised(NaiveSyncBatchNorm2d(8)), batch(4, 8, 3, 3)
    found = ranks(3).run(step_after_many, backend, layer, x.split((3, 0, 1)), dy.split((3, 0, 1)))
    assert_matches(joined(found), expected_step(layer, x, dy), 1e-5)


def swap_late(rank, model):
    with as_on_gpus(model):
        for _ in range(10):
            model(False)
        with pytest.raises(RuntimeError, match='different order') as caught:
            for number in range(BATCH // 2 + 1):
                model(rank == 1 and number == 0)
    return str(caught.value)


@pytest.mark.parametrize('build', [SHORT, LONG], ids=['short', 'long'])
def test_a_late_swap_is_noticed_within_a_batch(ranks, build):
    for message in ranks(2).run(swap_late, TwoLayers(build(), build())):
        assert "'head' (forward" in message and "'neck' (forward" in message


def swap_at_once(rank, model):
    before = snapshot(model)
    with as_on_gpus(model), pytest.raises(RuntimeError, match='different order'):
        model(rank == 1)
    assert_unchanged(model, before)


@pytest.mark.parametrize('second', [SHORT, LONG], ids=['short', 'long'])
def test_a_swap_in_the_first_step_moves_nothing(ranks, second):
    ranks(2).run(swap_at_once, TwoLayers(SHORT(), second()))


def swap_last(rank, swaps):
    model = TwoLayers(SHORT(), SHORT())
    with as_on_gpus(model) as (_, at_exit):
        model(False)
        model(swaps and rank == 1)
    with mock.patch.object(logging.getLogger('mmsyncnorm'), 'error') as log:
        at_exit.call_args.args[0]()
    return 'different order' in str(log.call_args)


@pytest.mark.parametrize('swaps', [True, False])
def test_a_swap_in_the_last_step_is_logged_at_exit(ranks, swaps):
    assert ranks(2).run(swap_last, swaps) == [swaps] * 2


def confirm_alone(rank, build, swaps, is_in_flight):
    model = TwoLayers(build(), build())
    with as_on_gpus(model), mock.patch.object(HostCopy, 'has_arrived', return_value=False):
        model(False)
        model(swaps and rank == 1)
        for _ in range(BATCH * is_in_flight):
            model(False)
        with spy_on_all_reduce() as spy:
            try:
                if rank == 0:  # Only this rank saves.
                    exchange.confirm_order()
            except RuntimeError as error:
                return str(error)
            finally:
                assert not spy.called


@pytest.mark.parametrize('is_in_flight', [False, True], ids=['unread', 'in_flight'])
@pytest.mark.parametrize('build', [SHORT, LONG], ids=['short', 'long'])
def test_one_rank_can_confirm_the_order_before_it_saves(build, is_in_flight, ranks):
    assert ranks(2).run(confirm_alone, build, False, is_in_flight) == [None, None]
    message, _ = ranks(2).run(confirm_alone, build, True, is_in_flight)
    assert 'different order' in message and "'head' (forward" in message


def test_confirming_needs_no_process_group():
    with mock.patch('torch.cuda.synchronize') as wait:
        exchange.confirm_order()
    assert not wait.called and not dist.is_initialized()


def run_ahead_of_the_device(rank):
    model = TwoLayers(SHORT(), LONG())
    with as_on_gpus(model):
        sum(model(False)).backward()
        with mock.patch.multiple(HostCopy, has_arrived=lambda _: False, wait=None):
            for _ in range(BATCH):
                sum(model(False)).backward()


def test_the_host_waits_in_the_first_step_only(ranks):
    ranks(2).run(run_ahead_of_the_device)


def step_as_in_a_capture(rank, backend, layer, xs, dys):
    with as_on_gpus(layer), backends.use(backend):
        state = snapshot(layer)
        step(layer, xs[rank], dys[rank])
        layer.load_state_dict(state)
        layer.zero_grad()
        with spy_on_all_reduce() as spy, capturing():
            found = step(layer, xs[rank], dys[rank])
        exchange.confirm_order()
    assert [len(buffer) for (_, (buffer,), _), _ in spy.call_args_list] == [2 * 8 + 2] * 2
    return found


@each_backend
def test_a_captured_step_sends_the_sums_alone(ranks, backend):
    layer, (x, dy) = randomised(NaiveSyncBatchNorm2d(8)), batch(4, 8, 3, 3)
    found = ranks(2).run(step_as_in_a_capture, backend, layer, x.split((3, 1)), dy.split((3, 1)))
    assert_matches(joined(found), expected_step(layer, x, dy), 1e-5)


class Allocations(TorchDispatchMode):
    """Sees this thread only, as the pool of ``mode='reduce-overhead'`` does."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        given, returned = (
            {
                StorageWeakRef(t.untyped_storage())
                for t in tree_flatten(values)[0]
                if torch.is_tensor(t)
            }
            for values in ((args, kwargs), result)
        )
        self.made += [(operator, storage) for storage in returned - given]
        return result

    def alive(self):
        return [str(operator) for operator, storage in self.made if not storage.expired()]


def warm_up(rank, backend):
    model = TwoLayers(SHORT(), LONG())
    with as_on_gpus(model), backends.use(backend), Allocations() as allocations:
        for _ in range(3):
            torch.autograd.grad(sum(model(False)), list(model.parameters()))
    deadline = time.monotonic() + 5
    while allocations.alive() and time.monotonic() < deadline:
        time.sleep(0.01)  # gloo's thread lets go of a buffer a moment late.
    return allocations.alive(), len(allocations.made)


@each_backend
def test_no_tensor_made_in_a_warm_up_outlives_it(ranks, backend):
    for alive, made in ranks(2).run(warm_up, backend):
        assert made and alive == []


def fill_envelopes_then_send(rank):
    with as_on_gpus() as (group, _), ThreadPoolExecutor(1) as other_thread:
        layer = exchange.SyncGroup(group).exchange()
        for number in range(3 * BATCH):
            envelopes = [layer.envelope(1, CPU, phase) for phase in 'abc']
            for value, (buffer, tag, tag_at) in enumerate(envelopes):
                buffer[[0, tag_at, tag_at + 1]] = buffer.new_tensor([number + value, tag, tag**2])
            sent = other_thread.map(layer.send, envelopes, [1] * 3, 'abc')
            assert [total[0] for total in list(sent)] == [2 * (number + n) for n in range(3)]


def test_open_envelopes_do_not_share_memory_between_threads(ranks):
    ranks(2).run(fill_envelopes_then_send)


def test_a_new_stream_waits_for_the_one_before():
    default, side = mock.Mock(cuda_stream=0), mock.Mock(cuda_stream=7)
    with (
        mock.patch('torch.cuda.default_stream', return_value=default),
        mock.patch('torch.cuda.current_stream') as current,
        mock.patch.object(streams, 'stream_getter', lambda _: lambda: current().cuda_stream),
    ):
        order = streams.StreamOrder(torch.device('cuda', 0))
        for current.return_value in (side, side, default, default):
            order.follow_the_last()
    side.wait_stream.assert_called_once_with(default)
    default.wait_stream.assert_called_once_with(side)


def step_in_debug_mode(rank):
    group, model = dist.new_group(timeout=timedelta(seconds=77)), one_of_each(SYNCHRONISED)
    model[0].process_group = group
    model(torch.randn(2, 4, 5, 5)).sum().backward()
    return [exchange.group_exchange(each).timeout.seconds for each in (None, group)]


def test_torchs_detailed_debug_mode():
    with Ranks(
        2, timeout=55, TORCH_DISTRIBUTED_DEBUG='DETAIL', MMSYNCNORM_SHARED_MEMORY='0'
    ) as two:
        assert two.run(step_in_debug_mode) == [[55, 77]] * 2


def test_a_torch_that_hides_a_groups_timeout_costs_a_warning(caplog):
    assert timeout_of(object()) == dist.default_pg_timeout
    assert "does not tell a group's timeout" in caplog.text


def calls_at_first_use(rank):
    gpu, calls = torch.device('cuda', 3), mock.Mock()
    calls.new_group.return_value, calls.agree.return_value = dist.group.WORLD, (calls, True)
    with (
        mock.patch.object(dist.ProcessGroup, 'bound_device_id', gpu, create=True),
        mock.patch.object(dist, 'new_group', calls.new_group),
        mock.patch.object(peer_memory, 'agree_on_transport', calls.agree),
        mock.patch.multiple(
            torch.cuda, synchronize=calls.wait, get_sync_debug_mode=int, device=mock.MagicMock()
        ),
    ):
        exchange.GroupExchange(dist.group.WORLD).transport(gpu, None)
    assert calls.wait.call_args_list == [mock.call(gpu)] * 2
    return [name for name, _, _ in calls.mock_calls]


def test_the_gpu_is_idle_whenever_a_communicator_may_be_split(ranks):
    assert ranks(2).run(calls_at_first_use) == [['wait', 'new_group', 'wait', 'agree']] * 2


class NcclOptions:
    """The fields of ``ProcessGroupNCCL.Options`` that matter here. A CPU build has no NCCL."""

    __slots__ = '_timeout', 'config', 'is_high_priority_stream'

    def __init__(self, is_high_priority_stream=False):
        self.is_high_priority_stream = is_high_priority_stream
        self.config = SimpleNamespace(min_ctas=-(2**31), max_ctas=-(2**31))


def options_of_our_group(rank, backend):
    with (
        mock.patch.multiple(
            dist,
            create=True,
            is_nccl_available=lambda: True,
            get_backend_config=lambda: backend,
            ProcessGroupNCCL=SimpleNamespace(Options=NcclOptions),
        ),
        mock.patch.object(dist, 'new_group', return_value=dist.group.WORLD) as new_group,
    ):
        exchange.GroupExchange(dist.group.WORLD)
    options = new_group.call_args.kwargs['pg_options']
    return options and (vars(options.config), options.is_high_priority_stream, options._timeout)


def test_our_nccl_group_asks_for_one_block_and_high_priority(ranks):
    expected = {'min_ctas': 1, 'max_ctas': 1}, True, timedelta(seconds=120)
    assert ranks(2).run(options_of_our_group, 'cpu:gloo,cuda:nccl') == [expected] * 2
    assert ranks(2).run(options_of_our_group, 'cpu:gloo,cuda:gloo') == [None] * 2


def options_on_a_gpu(rank):
    NaiveSyncBatchNorm1d(4).cuda()(torch.randn(2, 4, device='cuda'))
    options = exchange.group_exchange(None).group._get_backend(torch.device('cuda')).options
    return options.config.max_ctas, options.is_high_priority_stream, options._timeout.seconds


@backends.needs_gpu
def test_nccl_takes_those_options(ranks):
    assert ranks(2, 'gpu').run(options_on_a_gpu) == [(1, True, 120)] * 2
