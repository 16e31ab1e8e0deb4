"""Training: `recipe.Settings` says what to do, and `loop.train` does it."""
