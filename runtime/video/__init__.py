"""Videos in, and masks, overlays and cut-outs out: `job.process` for one input, `batch.process_all` for many."""
