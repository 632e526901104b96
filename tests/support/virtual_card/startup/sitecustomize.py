"""Python imports this at its start, so every process gets the card once it has imported torch."""

import sys
from importlib.machinery import PathFinder


class AttachAfterTorch:
    @staticmethod
    def find_spec(name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name == 'torch' else None
        if spec is not None:
            import_torch = spec.loader.exec_module

            def import_and_attach(module):
                import_torch(module)
                from support.virtual_card.attach import attach

                attach()

            spec.loader.exec_module = import_and_attach
        return spec


sys.meta_path.insert(0, AttachAfterTorch)
