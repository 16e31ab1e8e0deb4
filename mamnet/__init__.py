"""The paper's network (`mamnet.network`), its checkpoints, data sets, metrics and training."""
