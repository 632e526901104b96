"""Says what to install. Imported first, since ``--no-deps`` is right for some environments."""

from importlib.util import find_spec


def require(packages: tuple[str, ...], cure: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise ModuleNotFoundError(f'mmsyncnorm needs {package}. {cure}', name=package)


require(
    ('torch', 'mmengine'), 'Install it with pip, or from conda-forge if your mmcv came from there.'
)
