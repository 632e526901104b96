# Instance norm needs no exchange: each sample has statistics of its own.
_base_ = 'naive_sync_bn.py'
model = dict(norm_cfg=dict(type='fusedIN2d', affine=True, activation='leaky_relu'), act_cfg=None)
train_dataloader = dict(batch_size=8)
