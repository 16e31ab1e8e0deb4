"""Lite: this project's own network. It reuses the paper's memory attention, feature fusion and motion head."""
