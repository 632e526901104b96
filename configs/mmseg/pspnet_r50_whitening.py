# The heads are trained from scratch, so they can whiten. The backbone keeps its pretrained norms.
_base_ = 'pspnet_r50_sync.py'
custom_imports = dict(imports=['mmsyncnorm'])

model = dict(
    decode_head=dict(norm_cfg=dict(type='SyncND')),
    auxiliary_head=dict(conv_cfg=dict(type='SyncNDConv2d'), norm_cfg=None),
)
