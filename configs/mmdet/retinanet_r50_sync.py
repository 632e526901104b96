# The stock config. mmengine's shorter 'mmdet::' form needs pkg_resources, which setuptools has
# dropped.
_base_ = __import__('mmdet').__path__[0] + '/.mim/configs/retinanet/retinanet_r50_fpn_1x_coco.py'
custom_imports = dict(imports=['mmsyncnorm'])
custom_hooks = [dict(type='FuseNormHook', recompute=False)]

# The stock backbone freezes its statistics because two images are too few. Pooled, they are not.
norm_cfg = dict(type='naiveSyncBN2d')
model = dict(backbone=dict(norm_cfg=norm_cfg, norm_eval=False), neck=dict(norm_cfg=norm_cfg))
