"""The audio decoders. `base` defines their interface, and `detect` selects one from a file's first bytes."""
