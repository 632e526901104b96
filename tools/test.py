"""Evaluate a checkpoint on a config's test data."""

from mmsyncnorm.launch.config import load_config, make_parser
from mmsyncnorm.launch.outputs import enable_drawing, save_predictions
from mmsyncnorm.launch.runner import as_a_command, build_runner
from mmsyncnorm.launch.tta import enable_tta


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument('checkpoint', help='the checkpoint file')
    parser.add_argument('--tta', action='store_true', help='test-time augmentation')
    parser.add_argument(
        '--out', help='save the predictions: in this folder for mmseg, or else in this .pkl file'
    )
    parser.add_argument('--show', action='store_true', help='draw the predictions in a window')
    parser.add_argument('--wait-time', type=float, default=2, help='seconds for each picture there')
    parser.add_argument('--show-dir', help='draw the predictions into this folder')
    arguments = parser.parse_args()
    with as_a_command():
        config = load_config(arguments)
        config.load_from, config.resume = arguments.checkpoint, False
        if arguments.show or arguments.show_dir:
            enable_drawing(config, arguments.show, arguments.wait_time, arguments.show_dir)
        more_metrics = save_predictions(config, arguments.out) if arguments.out else []
        if arguments.tta:
            enable_tta(config)
        runner = build_runner(config, arguments.launcher)
        if more_metrics:
            runner.test_evaluator.metrics += more_metrics
        runner.test()
        del runner  # It holds the process group, which must end before Python does.


if __name__ == '__main__':
    main()
