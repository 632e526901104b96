"""A model whose forward is drawn at random from norms, adds, activations and other uses."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.truth import channels_last

ACTIVATIONS = [
    *('F.relu({})', 'torch.relu_({})', 'F.gelu({})', 'F.mish({})', 'F.silu({}, True)'),
    *('F.relu6({}, True)', 'F.leaky_relu({}, self.slope)', '{0} * {0}.sigmoid()'),
    *('F.mish({}, True)', '{0} * F.relu6({0} + 3) / 6', 'F.elu({}, 0.5, True)'),
    *('F.leaky_relu_({})', *['self.activate({})'] * 2, *['self.relu({})'] * 4),
]
ADDITIONS = ['torch.add({}, {})', '{1} + {0}', '{}.add_({})', '{1}.add_({0})']
OTHERS = [
    *('{}.sin()', 'torch.sigmoid({})', 'channels_last({})', '{}.contiguous()', '{}.mul_(0.5)'),
    *('self.drop({})', 'F.dropout({}, 0.3)', '{}.detach() * 1', 'F.max_pool2d({}, 3, 1, 1)'),
    *('checkpoint(torch.cos, {} * 1, use_reentrant=False)', 'self.layer_norm({})'),
    *('self.linear({})', 'self.linear(self.layer_norm({}))', '{}.float().to(x.dtype)'),
]
# These reach a tensor's memory past its Python functions.
HIDDEN = ['torch.vmap(torch.tanh)({})', 'torch.tensor({})']
SCOPE = {'torch': torch, 'F': F, 'checkpoint': checkpoint, 'channels_last': channels_last}


def mask_a_channel(module, inputs, output):
    output.data[:, 0] = 0


LATE_CHANGES = [
    lambda m: m.relu.register_forward_hook(mask_a_channel),
    lambda m: m.relu.register_forward_hook(lambda _, inputs, output: output + inputs[0]),
    lambda m: m.relu.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 2,)),
    lambda m: m.relu.register_backward_hook(lambda _, dxs, __: (dxs[0].clamp(min=0), *dxs[1:])),
    lambda m: m.relu.register_full_backward_hook(lambda _, grad_in, __: (grad_in[0] * 2,)),
    lambda m: m.norms[0].register_forward_hook(lambda _, __, output: output * 2),
    lambda m: m.requires_grad_().train(),
    lambda m: m.eval(),
    lambda m: setattr(m, 'slope', 0.5),
    lambda m: setattr(m.drop, 'p', 0.5),
    lambda m: setattr(m, 'relu', nn.Softplus()),
    lambda m: setattr(m.relu, 'forward', torch.tanh),
    lambda m: setattr(m, 'activate', torch.sin),
    lambda m: setattr(type(m), 'activate', lambda self, z: F.silu(z) * 2),
    lambda m: m.norms.insert(0, m.norms.pop(1)),
]


def write_forward(draw):
    """Each line makes a tensor from earlier ones. Some run only from a later step on."""
    lines, values = ['v0 = x * 1', 'total = 0'], ['v0']
    if draw.random() < 0.3:
        lines.append('print(end="")')  # This forward cannot be traced.

    def add_line(kind, start=0):
        last = values[-1] if draw.random() < 0.8 else draw.choice(values)
        recent, condition = draw.choice(values[-3:]), f'self.step >= {start}'
        if kind in ('output', 'hidden'):
            use = draw.choice(HIDDEN) if kind == 'hidden' else '{}'
            return lines.append(f'if {condition}: total = total + {use.format(recent)}')
        if kind == 'write':
            return lines.append(f'{values[-1]}.data.clamp_(max=1)')
        if kind == 'norm':
            source = draw.choice([last, last, 'v0'])
            text = f'self.norms[{draw.randrange(4)}](self.convs[{draw.randrange(4)}]({source}))'
        else:
            choices = {'add': ADDITIONS, 'other': OTHERS, 'activation': ACTIVATIONS}[kind]
            text = draw.choice(choices).format(last, recent)
        values.append(f'v{len(values)}')
        lines.append(f'{values[-1]} = {text}' + f' if {condition} else {last}' * bool(start))

    for _ in range(draw.randint(1, 4)):
        for kind in ['norm', *draw.choice([[], ['add'], ['norm', 'add']]), 'activation']:
            add_line(kind)
            if draw.random() < 0.25:
                kinds = [
                    'other',
                    'other',
                    'other',
                    'add',
                    'activation',
                    'output',
                    'hidden',
                    'write',
                ]
                add_line(draw.choice(kinds), draw.randint(0, 4))
    lines.append(f'return total + self.convs[0]({values[-1]})')
    return 'def forward(self, x):' + ''.join(f'\n    {line}' for line in lines)


class RandomForward(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(4))
        self.convs = nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(4))
        self.layer_norm, self.linear = nn.LayerNorm(4), nn.Linear(4, 4)
        self.relu, self.drop, self.slope, self.step = nn.ReLU(), nn.Dropout(0.0), 0.2, 0
        self.changes = [(draw.randint(0, 8), draw.randrange(len(LATE_CHANGES))) for _ in range(3)]
        self.source = write_forward(draw)
        self.take_a_class_of_its_own()

    def take_a_class_of_its_own(self):
        """So that a patch of the class reaches no other model."""
        exec(self.source, scope := dict(SCOPE))
        self.__class__ = type('Drawn', (RandomForward,), {'forward': scope['forward']})

    def activate(self, z):
        return F.relu(z)
