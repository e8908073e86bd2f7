"""Checkpoints at a URL. The courier runs some of this in a process of its own, without torch."""
