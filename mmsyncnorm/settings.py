"""Switches in the environment."""

import os

_VALUES = {'1': True, 'true': True, 'on': True, '0': False, 'false': False, 'off': False}


def switch(name: str, default: bool) -> bool:
    text = os.environ.get(name, '').strip().lower()
    if text and text not in _VALUES:
        raise ValueError(f'{name} is {text!r}. Set it to 0 or 1.')
    return _VALUES.get(text, default)
