"""The four passes as CUDA kernels, CPU kernels and a plain-torch reference. Internal."""

from .backends import passes_for as passes_for
from .options import Options as Options
from .options import Saved as Saved
from .options import State as State
from .passes import Passes as Passes

__all__: list[str] = []
