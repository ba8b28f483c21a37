# Run from the repository's root: paths start at the working directory.
source: examples/plugins.py:NpzFiles
filters: [examples/plugins.py:is_lit]
ops: {invert: examples/plugins.py:invert}
preprocess: invert|central_crop(24)
online: flip_lr|0_to_1
