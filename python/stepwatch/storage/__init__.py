"""Records and checkpoints at a URL: the engine writes files, and this moves them."""
