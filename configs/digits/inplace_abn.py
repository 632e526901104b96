# With an activation of its own, the norm keeps only its output for backward.
_base_ = 'naive_sync_bn.py'
model = dict(norm_cfg=dict(type='inplaceABNSync', activation='leaky_relu'), act_cfg=None)
