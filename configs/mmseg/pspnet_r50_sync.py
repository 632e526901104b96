# The stock config. mmengine's shorter 'mmseg::' form needs pkg_resources, which setuptools has
# dropped, and does not find the onedl fork.
_base_ = __import__('mmseg').__path__[0] + (
    '/.mim/configs/pspnet/pspnet_r50-d8_4xb2-40k_cityscapes-512x1024.py'
)
custom_imports = dict(imports=['mmsyncnorm'])
custom_hooks = [dict(type='FuseNormHook', recompute=False)]

norm_cfg = dict(type='naiveSyncBN2d')
model = dict(
    backbone=dict(norm_cfg=norm_cfg),
    decode_head=dict(norm_cfg=norm_cfg),
    auxiliary_head=dict(norm_cfg=norm_cfg),
)
