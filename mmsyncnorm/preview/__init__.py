"""``python -m mmsyncnorm CONFIG``: a model, stock and ours, side by side. Internal."""

__all__: list[str] = []
