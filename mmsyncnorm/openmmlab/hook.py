"""The one line that a config needs."""

from typing import Any

from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.registry import HOOKS
from torch import nn

from ..conversion import convert, fuse
from ..conversion.layout import to_channels_last
from ..exchange.ranks import confirm_order
from ..replay import release
from .recalibration import add_recalibration


def _model_of(runner: Any) -> nn.Module:
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


@HOOKS.register_module()
class FuseNormHook(Hook):
    """Converts and fuses: ``default_hooks = dict(fuse=dict(type='mmsyncnorm.FuseNormHook'))``.

    It waits for the first loop. The Runner initialises the weights after ``before_run``, and
    initialisers that go by a layer's class must still find the stock one. A model with whitening
    layers also validates and saves with recalibrated statistics.

    Args:
        recompute: Drop the norms' outputs until backward, and make them again there.
        sync: Make every batch norm equal to one big batch over the ranks.
        graphs: Replay the model's static parts as CUDA graphs.
        channels_last: Make the norms give channels-last output, which convolutions then follow.
    """

    priority = 'VERY_HIGH'

    def __init__(
        self,
        recompute: bool = True,
        sync: bool = False,
        graphs: bool = False,
        channels_last: bool = False,
    ) -> None:
        self.recompute, self.sync = recompute, sync
        self.graphs, self.channels_last = graphs, channels_last
        for name, value in vars(self).items():
            if value not in (True, False):
                raise ValueError(f"FuseNormHook's {name} is {value!r}. Set it to True or False.")
        self._prepared: nn.Module | None = None

    def prepare(self, model: nn.Module) -> nn.Module:
        """Do to a model what the hook does to the Runner's, in place."""
        convert(model, sync=self.sync, keep_layout=self.channels_last)
        if self.channels_last:
            to_channels_last(model)
        return fuse(model, self.recompute, self.graphs)

    def before_test(self, runner: Any) -> None:
        if _model_of(runner) is not self._prepared:  # Validation comes again and again.
            self._prepared = self.prepare(_model_of(runner))
        release(_model_of(runner))

    before_val = before_test

    def before_train(self, runner: Any) -> None:
        self.before_test(runner)
        add_recalibration(runner, _model_of(runner))

    def before_save_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        confirm_order()

    def after_train(self, runner: Any) -> None:
        release(_model_of(runner))
        confirm_order()
