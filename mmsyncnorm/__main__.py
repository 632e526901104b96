"""Print versions and each device's back end, and check the kernels against the reference there."""

import argparse
import sys

from .device_check import check_devices


def main() -> int:
    return check_devices()


if __name__ == '__main__':
    argparse.ArgumentParser('python -m mmsyncnorm', description=__doc__).parse_args()
    sys.exit(main())
