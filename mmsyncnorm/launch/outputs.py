"""Where test predictions go, as mmseg's and mmdet's ``test.py`` have it for the same flags."""

from pkgutil import resolve_name

from mmengine.config import Config
from mmengine.evaluator import BaseMetric, DumpResults

from . import UsageError


def _package_of(config: Config) -> str:
    """A pure-Python config may have no scope. There the model's class tells the package."""
    module = getattr(config.model.get('type'), '__module__', '')
    return config.get('default_scope') or module.partition('.')[0]


def enable_drawing(config: Config, show: bool, wait_time: float, folder: str | None) -> None:
    hook = (config.get('default_hooks') or {}).get('visualization')
    if not hook:
        raise UsageError(
            '--show and --show-dir need a hook that draws. Add one as default_hooks.visualization, '
            "such as dict(type='SegVisualizationHook') or dict(type='DetVisualizationHook')."
        )
    hook['draw'] = True
    if show:
        hook.update(show=True, wait_time=wait_time)
    if folder and _package_of(config) == 'mmseg':
        config.visualizer['save_dir'] = folder
    elif folder:
        hook['test_out_dir'] = folder


def save_predictions(config: Config, out: str) -> list[BaseMetric]:
    """Return the metrics that the evaluator needs besides its own. mmseg's own write the files."""
    package, evaluator = _package_of(config), config.get('test_evaluator')
    if not evaluator:
        raise UsageError('--out needs a config that has a test_evaluator.')
    if package == 'mmseg':
        for metric in evaluator if isinstance(evaluator, list | tuple) else [evaluator]:
            metric.update(output_dir=out, keep_results=True)
        return []
    if not out.endswith(('.pkl', '.pickle')):
        raise UsageError(f'--out is {out!r}. For this config, name a .pkl or .pickle file.')
    dump = resolve_name('mmdet.evaluation:DumpDetResults') if package == 'mmdet' else DumpResults
    return [dump(out)]
