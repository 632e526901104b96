# The least memory. The layer's default activation would land before each residual add, so it has
# none, and the hook moves the model's own ReLUs into it.
_base_ = 'retinanet_r50_sync.py'
custom_hooks = [dict(type='FuseNormHook', recompute=True)]

norm_cfg = dict(type='inplaceABNSync', activation='identity')
model = dict(backbone=dict(norm_cfg=norm_cfg), neck=dict(norm_cfg=norm_cfg))
