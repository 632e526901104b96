"""The models, data and metric of the demo configs. They need the ``demo`` extra."""

from ..dependencies import require
from . import metric as metric

require(('mmcv', 'sklearn', 'skimage'), 'For the demos, run in the checkout: pip install ".[demo]"')

__all__: list[str] = []
