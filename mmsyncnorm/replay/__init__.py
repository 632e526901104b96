"""Replays the static parts of a model as CUDA graphs. Only ``release`` is for users.

A *part* is a module whose forward takes and gives tensors, and does the same in every step.

    replayer    stands for the model's forward, and decides what each step does
    step        runs the parts' calls in one forward
    tracing     traces the operators of one step
    partition   finds the parts, from two such steps
    part        a part, and one call of it
    guard       tells whether a part is as it was
    capture     captures a step's calls, and compares their replay with eager code
    graphed     the two graphs of one call, and their node in autograd
    cuda        every CUDA call
    ranks       keeps the ranks together
    pytree      takes the tensors out of arguments and results
"""

from .replayer import release

__all__ = ['release']
