"""Footage, activation ranges, INT8 graphs, and the gate that every inexact engine must pass."""
