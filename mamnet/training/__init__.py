"""Training: `recipe.TrainingSettings` says what to do, and `loop.train` does it."""
