# The neck is trained from scratch, so it can whiten. The backbone keeps its pretrained norms.
_base_ = 'retinanet_r50_sync.py'
custom_imports = dict(imports=['mmsyncnorm'])

model = dict(neck=dict(conv_cfg=dict(type='SyncNDConv2d'), norm_cfg=None))
