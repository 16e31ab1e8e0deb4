"""The parts of `batch.process_all`: planning the tasks, their manifests, the worker, and Ray."""
