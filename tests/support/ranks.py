"""Real processes in a process group, on loopback, that run functions on request."""

import faulthandler
import multiprocessing
import os
import pickle
import tempfile
import traceback
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from unittest import mock

import torch
import torch.distributed as dist

CONTEXT = multiprocessing.get_context('forkserver')
# Importing mmengine asks for CUDA devices, and a process forked after that cannot use them.
PRELOADED = ['torch', 'pytest'] if torch.cuda.is_available() else ['torch', 'pytest', 'mmsyncnorm']
CONTEXT.set_forkserver_preload(PRELOADED)
# By default cuDNN rounds a convolution's float32 operands to 10 bits, far beyond our tolerances.
# Set here, since pytest and every rank import this module.
torch.backends.cudnn.allow_tf32 = False


def _serve(rank, size, store, backend, timeout, environment, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME='lo', NCCL_SOCKET_IFNAME='lo', **environment)
    if backend == 'nccl':
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if torch.cuda.device_count() < size:  # NCCL refuses two ranks of one host on one device.
            os.environ.update(NCCL_HOSTID=f'rank{rank}', NCCL_IB_DISABLE='1')
    faulthandler.enable()  # A rank that crashes then says where.
    torch.set_num_threads(1)
    # As in a tool, this comes first. It imports modules of torch whose default arguments would
    # otherwise keep the default group, and so its threads, for ever.
    import_module('mmsyncnorm')
    dist.set_debug_level_from_env()  # torch read it before this process was forked.
    dist.init_process_group(backend, f'file://{store}', timedelta(seconds=timeout), size, rank)
    while True:
        function, arguments = pickle.loads(pipe.recv_bytes())
        torch.manual_seed(rank)  # The same draws in every run, whichever tests came before.
        try:
            result = function(rank, *arguments)
        except Exception as error:
            result = RankError(error, traceback.format_exc())
        pipe.send_bytes(pickle.dumps(result))


@contextmanager
def spy_on_all_reduce():
    """Record the process groups' all-reduces, which still run."""
    spy = mock.Mock(side_effect=dist.ProcessGroup.allreduce)
    with mock.patch.object(dist.ProcessGroup, 'allreduce', lambda *args: spy(*args)):
        yield spy


class RankError:
    def __init__(self, error, trace):
        self.type, self.message, self.trace = type(error), str(error), trace


class Ranks:
    def __init__(self, size, backend='gloo', timeout=120, **environment):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = CONTEXT.Pipe()
            arguments = rank, size, f'{self.folder.name}/store', backend, timeout, environment
            self.processes.append(CONTEXT.Process(target=_serve, args=(*arguments, theirs)))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def attempt(self, function, *arguments):
        """Return each rank's ``function(rank, *arguments)``, its RankError, or None if it died."""
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((function, arguments)))
        results = []
        for pipe in self.pipes:
            failed = any(isinstance(result, RankError) for result in results)
            if not pipe.poll(20 if failed else 300):
                self.close()
                traces = [getattr(result, 'trace', '') for result in results]
                raise TimeoutError('\n'.join(['A rank hangs.', *traces]))
            try:
                results.append(pickle.loads(pipe.recv_bytes()))
            except EOFError:
                results.append(None)
        return results

    def run(self, function, *arguments):
        results = self.attempt(function, *arguments)
        traces = [result.trace for result in results if isinstance(result, RankError)]
        if traces or not self.is_alive():
            self.close()
            raise AssertionError('\n'.join(traces) or 'A rank died.')
        return results

    def is_alive(self):
        return all(process.is_alive() for process in self.processes)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def shared_files():
    """What /dev/shm holds, but for the files that LLVM's OpenMP keeps there for each process."""
    return {name for name in os.listdir('/dev/shm') if not name.startswith('__KMP')}
