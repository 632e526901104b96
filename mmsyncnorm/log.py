"""Warnings that would otherwise repeat at every step."""

import logging
from functools import cache

logger = logging.getLogger('mmsyncnorm')


@cache
def warn_once(message: str) -> None:
    logger.warning('mmsyncnorm: %s', message)
