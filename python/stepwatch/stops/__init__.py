"""Stopping a job in order: who may ask for it, and how its ranks and launchers then act."""
