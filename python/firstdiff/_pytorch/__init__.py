"""A model's own PyTorch source as the reference. docs/pytorch.md describes it.

The source is never run on numbers. It runs on tensors of addresses (recorder.py), and each operation that
does arithmetic adds a node to a graph (dispatch.py), which the judge evaluates in float64.
"""
