"""The models, data and metrics of the demo configs. They need the ``demo`` extra."""

from importlib.util import find_spec

for _package in ('mmcv', 'sklearn', 'skimage'):
    if find_spec(_package) is None:
        raise ImportError(f'The demos need {_package}. In the checkout, run: pip install ".[demo]"')

from . import metric as metric  # noqa: E402

__all__: list[str] = []
