"""CUDA plumbing on NVIDIA's driver bindings. Nothing here knows which library runs the network.

In this package, a "stream" is always a CUDA stream.
"""
