"""Rewrite a checkpoint of mapillary's InPlaceABN layers, which used |weight| + eps, for ours."""

import argparse
import io
from pathlib import Path

import torch

from mmsyncnorm.launch import UsageError
from mmsyncnorm.launch.checkpoints import read_checkpoint
from mmsyncnorm.launch.mapillary import rewrite
from mmsyncnorm.launch.runner import as_a_command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('input', type=Path, help='a state dict or an mmengine checkpoint')
    parser.add_argument('output', type=Path, help='a file that does not exist yet')
    parser.add_argument('--eps', type=float, default=1e-5, help='the eps that the layers had')
    parser.add_argument(
        '--layers',
        nargs='+',
        metavar='PATTERN',
        help="the in-place layers, such as 'backbone.*'; by default every norm layer",
    )
    arguments = parser.parse_args()
    with as_a_command():
        if not 0 <= arguments.eps < 1:
            raise UsageError(f'--eps is {arguments.eps}. Give the eps of the layers, usually 1e-5.')
        checkpoint = read_checkpoint(arguments.input)
        changed = rewrite(checkpoint, arguments.eps, arguments.layers)
        content = io.BytesIO()
        torch.save(checkpoint, content)
        try:
            with arguments.output.open('xb') as file:
                file.write(content.getbuffer())
        except OSError as error:
            raise UsageError(
                f'Cannot write {arguments.output}: {error.strerror}. Name a new file in a '
                'writable folder; nothing is overwritten.'
            ) from error
        print(
            *changed, f'Changed these {len(changed)} keys and wrote {arguments.output}.', sep='\n'
        )


if __name__ == '__main__':
    main()
