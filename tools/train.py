"""Train a model from a config. For several ranks use tools/dist_train.sh or torchrun."""

from mmsyncnorm.launch.config import load_config, make_parser
from mmsyncnorm.launch.runner import as_a_command, build_runner, enable_amp, enable_lr_scaling


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument(
        '--resume',
        nargs='?',
        const='auto',
        metavar='CHECKPOINT',
        help='continue from this checkpoint or, with none given, the newest in the work dir',
    )
    parser.add_argument('--amp', action='store_true', help='mixed precision (bfloat16 on a CPU)')
    parser.add_argument(
        '--auto-scale-lr',
        action='store_true',
        help="scale the learning rate by all ranks' batch over auto_scale_lr.base_batch_size",
    )
    arguments = parser.parse_args()
    with as_a_command():
        config = load_config(arguments)
        if arguments.amp:
            enable_amp(config)
        if arguments.auto_scale_lr:
            enable_lr_scaling(config)
        build_runner(config, arguments.launcher, arguments.resume).train()


if __name__ == '__main__':
    main()
