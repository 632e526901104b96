"""Evaluate a checkpoint on a config's test data."""

from mmsyncnorm.launch.config import load_config, make_parser
from mmsyncnorm.launch.runner import as_a_command, build_runner


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument('checkpoint', help='the checkpoint file')
    arguments = parser.parse_args()
    with as_a_command():
        config = load_config(arguments)
        config.load_from, config.resume = arguments.checkpoint, False
        build_runner(config, arguments.launcher).test()


if __name__ == '__main__':
    main()
