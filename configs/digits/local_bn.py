# The twin of naive_sync_bn.py in which each rank normalises its one sample alone.
_base_ = 'naive_sync_bn.py'
model = dict(norm_cfg=dict(type='BN'))
