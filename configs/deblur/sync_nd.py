_base_ = 'batch_norm.py'
model = dict(norm_cfg=dict(type='SyncND'))
optim_wrapper = dict(optimizer=dict(lr=0.1))
