"""Each network's deployment form: its own modules, with a few parts swapped for exact rewrites."""
