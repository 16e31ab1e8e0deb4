"""Lite, this project's network. It reuses the MMN-VSOD paper's memory attention, feature fusion and motion head."""
