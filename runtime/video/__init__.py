"""The code behind `mam-run`. `job.process` converts one input, and `batch.process_all` converts many."""
