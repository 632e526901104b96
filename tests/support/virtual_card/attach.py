"""Connects the card's libraries to torch, and to the emulation of our kernels."""

import ctypes
import os
import re
from functools import cache
from importlib import import_module
from pathlib import Path

import torch

from . import operators


def _emulation():
    """It imports mmsyncnorm, which a program of plain torch must do without."""
    return import_module('support.emulation')


@cache  # The driver reads the text after the callback has returned.
def _c_string(text):
    return ctypes.create_string_buffer(text)


@ctypes.CFUNCTYPE(ctypes.c_void_p)
def _emulation_path():
    return ctypes.addressof(_c_string(bytes(_emulation().build_driver())))


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
def _image_for(nvrtc_options):
    variant = [int(number) for number in re.findall(rb'-DVARIANT_\w+=(\d+)', nvrtc_options)]
    return ctypes.addressof(_c_string(_emulation().image(*variant) if variant else b''))


def attach():
    folder = Path(os.environ['VIRTUAL_CARD_LIBRARIES'])
    ctypes.CDLL('libcuda.so.1').virtual_card_use_emulation(_emulation_path, _image_for)
    ctypes.CDLL(str(folder / 'aten.so')).virtual_card_replace_kernels()
    operators.register()
    # The rest launch kernels that no operator stands for.
    for backend in 'flash', 'mem_efficient', 'cudnn':
        if enable := getattr(torch.backends.cuda, f'enable_{backend}_sdp', None):
            enable(False)
    torch.cuda._sleep = lambda cycles: None
