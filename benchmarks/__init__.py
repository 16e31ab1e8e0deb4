"""Speed (`mam-bench`) and accuracy (`mam-eval`)."""
