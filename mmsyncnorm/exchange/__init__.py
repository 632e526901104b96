"""Adds a layer's sums over ranks, or over the replicas of ``nn.DataParallel``."""
