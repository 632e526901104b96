"""The hook that fuses a model from a config."""

from typing import Any

from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.registry import HOOKS

from ..fusion import fuse
from .audit import audit


@HOOKS.register_module()
class FuseNormHook(Hook):
    """Calls :func:`fuse` on the runner's model: ``custom_hooks = [dict(type='FuseNormHook')]``.

    It also refuses set-ups that would drop a layer's own activation, and warns of an activation
    that lands before a residual add.

    Args:
        recompute: Drop the norms' outputs until backward, and make them again there.
    """

    priority = 'VERY_HIGH'  # Before EMAHook copies the model.

    def __init__(self, recompute: bool = True) -> None:
        self.recompute = recompute

    def before_run(self, runner: Any) -> None:
        audit(runner)
        fuse(
            runner.model.module if is_model_wrapper(runner.model) else runner.model, self.recompute
        )
