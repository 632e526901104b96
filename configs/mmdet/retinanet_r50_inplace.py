# This layer needs no hook: it drops its output until backward by itself.
_base_ = 'retinanet_r50_sync.py'
custom_imports = dict(imports=['mmsyncnorm'])
_base_.default_hooks.pop('fuse')

norm_cfg = dict(type='inplaceABNSync')
model = dict(backbone=dict(norm_cfg=norm_cfg), neck=dict(norm_cfg=norm_cfg))
