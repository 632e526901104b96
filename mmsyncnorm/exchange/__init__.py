"""Sums a message over ranks, or over the replicas of ``nn.DataParallel``."""
