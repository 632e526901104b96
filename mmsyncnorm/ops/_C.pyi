from collections.abc import Callable

from .options import Options

Address = int | None
Geometry = tuple[int, int, int, int, int]  # groups, rows, channels, inner, dtype
Vector = tuple[int, int, int] | None  # address, stride, dtype

# `target` is a position in instruction_sets(), or what open_gpu() returned.
def forward(
    target: object,
    threads_or_stream: int,
    stages: int,
    geometry: Geometry,
    options: Options,
    invertible: bool,
    message: Address,
    table: Address,
    x: int,
    y: Address,
    residual: Address,
    weight: Vector,
    bias: Vector,
    running_mean: Vector,
    running_var: Vector,
    batches: Address,
    table_is_ready: bool,
    /,
) -> None: ...
def backward(
    target: object,
    threads_or_stream: int,
    stages: int,
    geometry: Geometry,
    options: Options,
    from_output: bool,
    message: Address,
    table: int,
    values: int,
    dx: Address,
    dy: int,
    output: Address,
    grad_residual: Address,
    grad_weight: Vector,
    grad_bias: Vector,
    /,
) -> None: ...
def instruction_sets() -> tuple[str, ...]: ...
def open_gpu(driver: str, ordinal: int, compile: Callable[[int, int, int], bytes], /) -> object: ...
def workspace_size(gpu: object, geometry: Geometry, /) -> int: ...
