"""Training. `recipe.Settings` holds the options, and `loop.train` runs them.

`paper.py` and `lite.py` each give the loop one network's stages, batches and loss.
"""
