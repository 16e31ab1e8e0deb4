"""The paper's network (`mamnet.network`) and lite (`mamnet.lite`), their checkpoints, data sets and training."""
