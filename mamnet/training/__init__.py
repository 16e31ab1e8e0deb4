"""Training. `recipe.Settings` holds the options, and `loop.train` runs them.

`paper.py` and `lite.py` each supply the loop with one network's stages, batches and loss.
"""
