"""What mmengine sees of the package: the registered names, and the hook."""
