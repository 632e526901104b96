_base_ = 'batch_norm.py'
model = dict(conv_cfg=dict(type='SyncNDConv2d'), norm_cfg=None)
optim_wrapper = dict(optimizer=dict(lr=0.1))
