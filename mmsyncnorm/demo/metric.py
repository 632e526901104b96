"""The demos' metric."""

import statistics
from collections.abc import Sequence
from typing import Any

from mmengine.evaluator import BaseMetric
from mmengine.registry import METRICS


@METRICS.register_module()
class MeanOverSamples(BaseMetric):
    """Averages the scores that the model gives each sample."""

    default_prefix = ''

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        self.results.extend(data_samples)

    def compute_metrics(self, results: list) -> dict[str, float]:
        return {name: statistics.fmean(scores[name] for scores in results) for name in results[0]}
