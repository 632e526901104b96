# Synchronises over ranks here, and over replicas in a model under nn.DataParallel.
_base_ = 'naive_sync_bn.py'
model = dict(norm_cfg=dict(type='encodingSyncBN', activation='leaky_relu'), act_cfg=None)
