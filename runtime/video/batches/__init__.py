"""The parts of `batch.process_all`: names of outputs, the ledger, the worker and Ray."""
