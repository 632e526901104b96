"""Moves activations and adds into the norm kernels, and drops outputs until backward. Internal.

The two do not depend on each other, and every tensor that the model sees has its true values.

    forwards      what ``fuse`` puts in place of a block's, a layer norm's and the model's forward
    tracing       traces a block's forward, confined so that no Python state is frozen
    values        what that forward sees in place of tensors
    guard         tells whether a trace still holds
    patterns      finds norm -> (add ->) activation in a trace, and makes it one call
    norm_fusion   one call of a norm, fused or alone
    recompute     reads from autograd's graph which saved tensors can be made again
    recipes       makes them again, and checks that nothing has written to them
"""
