"""ResNets written as the stock ones are, with one shared in-place ReLU and ``out += identity``."""

from collections.abc import Callable

from torch import Tensor, nn

Factory = Callable[..., nn.Module]
Shapes = list[tuple[int, int, int, int]]  # Channels in and out, kernel size and stride.


class Block(nn.Module):
    def __init__(self, shapes: Shapes, conv: Factory, norm: Factory) -> None:
        super().__init__()
        self.convs = nn.ModuleList(conv(*shape, shape[2] // 2, bias=False) for shape in shapes)
        self.norms = nn.ModuleList(norm(shape[1]) for shape in shapes)
        self.relu = nn.ReLU(inplace=True)
        first, last, stride = shapes[0][0], shapes[-1][1], max(shape[3] for shape in shapes)
        self.downsample = None
        if first != last or stride > 1:
            self.downsample = nn.Sequential(conv(first, last, 1, stride, bias=False), norm(last))

    def forward(self, x: Tensor) -> Tensor:
        *inner, (last_conv, last_norm) = zip(self.convs, self.norms)
        out = x
        for conv, norm in inner:
            out = self.relu(norm(conv(out)))
        out = last_norm(last_conv(out))
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


def resnet(depth: int, conv: Factory = nn.Conv2d, norm: Factory = nn.BatchNorm2d) -> nn.Module:
    layers = [conv(3, 64, 7, 2, 3, bias=False), norm(64), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for stage, blocks in enumerate({18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}[depth]):
        width = 64 << stage
        for index in range(blocks):
            stride = 2 if stage and not index else 1
            if depth == 18:
                shapes = [(channels, width, 3, stride), (width, width, 3, 1)]
            else:
                shapes = [
                    (channels, width, 1, 1),
                    (width, width, 3, stride),
                    (width, 4 * width, 1, 1),
                ]
            layers.append(Block(shapes, conv, norm))
            channels = shapes[-1][1]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
