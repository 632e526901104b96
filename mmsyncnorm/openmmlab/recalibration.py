"""Makes a Runner validate and save whitening layers with recalibrated statistics."""

import copy
from collections import deque
from typing import Any

from mmengine.hooks import CheckpointHook, EMAHook, Hook
from mmengine.model import BaseModel
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..layers.recalibration import load_buffers, recalibrate, whitening_buffers
from ..log import warn_once
from ..whitening import HAS_THE_HOOK

BATCHES = 10
STEPS_BETWEEN_COPIES = 10


def _hooks(runner: Any, kind: type) -> list[Any]:
    return [hook for hook in runner.hooks if isinstance(hook, kind)]


def add_recalibration(runner: Any, model: nn.Module) -> None:
    if not whitening_buffers(model) or _hooks(runner, RecalibrationHook):
        return
    runner.message_hub.update_info(HAS_THE_HOOK, True, resumed=False)
    runs_bare = runner.model is model or isinstance(runner.model, DistributedDataParallel)
    if runs_bare and getattr(type(model), 'train_step', None) is BaseModel.train_step:
        runner.register_hook(RecalibrationHook(model))
    else:
        warn_once(
            'The hook cannot recalibrate whitening layers in a model that is sharded or has its '
            'own train_step. Call mmsyncnorm.recalibrate() before you validate or save it.'
        )


class RecalibrationHook(Hook):
    """It uses copies of recent training batches, so no data loader moves.

    Training keeps its own running statistics, which ``freeze=True`` reads.
    """

    priority = 'LOW'  # After EMAHook, and before CheckpointHook.

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.batches: deque[Any] = deque(maxlen=BATCHES)
        self.fresh: dict[str, Tensor] = {}  # For the weights that are validated and saved.
        self.running: dict[str, Tensor] = {}

    def _measure(self, runner: Any) -> None:
        self.running = whitening_buffers(self.model)
        if self.fresh or not self.batches:
            return
        averagers = _hooks(runner, EMAHook)
        for hook in averagers:
            hook.before_val_epoch(runner)  # Swaps its weights into the model.
        recalibrate(self.model, self.batches)
        self.fresh = whitening_buffers(self.model)
        for hook in averagers:
            hook.after_val_epoch(runner)
        load_buffers(self.model, self.running)

    def _measure_if_saving(self, runner: Any, by_epoch: bool) -> None:
        """Only rank 0 runs ``before_save_checkpoint``, and measuring takes every rank."""
        is_due = self.every_n_epochs if by_epoch else self.every_n_train_iters
        is_last = self.is_last_train_epoch if by_epoch else self.is_last_train_iter
        for hook in _hooks(runner, CheckpointHook):
            saves = is_due(runner, hook.interval, hook.save_begin) or is_last(runner)
            if saves and hook.by_epoch == by_epoch:
                self._measure(runner)

    def before_run(self, runner: Any) -> None:
        self.fresh = {}

    def after_load_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        self.fresh = {}
        self.batches.clear()  # The checkpoint brings its own statistics.

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        self.fresh = {}
        if len(self.batches) < BATCHES or runner.iter % STEPS_BETWEEN_COPIES == 0:
            self.batches.append(copy.deepcopy(data_batch))

    def after_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        self._measure_if_saving(runner, by_epoch=False)

    def after_train_epoch(self, runner: Any) -> None:
        self._measure_if_saving(runner, by_epoch=True)

    def after_train(self, runner: Any) -> None:
        self._measure(runner)
        if self.batches:  # The model that `train()` returns never has the EMA's weights.
            recalibrate(self.model, self.batches)

    def before_val_epoch(self, runner: Any) -> None:
        load_buffers(self.model, self.fresh)

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        load_buffers(self.model, self.running)

    before_val = before_test = _measure
    before_test_epoch, after_test_epoch = before_val_epoch, after_val_epoch

    def before_save_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        if self.batches and not self.fresh:
            warn_once(
                'A checkpoint that no CheckpointHook saves has whitening statistics that lag, '
                'unless every rank calls mmsyncnorm.recalibrate() first.'
            )
        checkpoint['state_dict'].update({key: value.cpu() for key, value in self.fresh.items()})
