"""Training the lite network: its deep encoder is frozen, so that its features are computed once and kept on disk."""
