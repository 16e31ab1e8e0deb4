"""Lite: this project's own network. It is not the paper's, but keeps its memory read, its FFS and a motion head."""
