"""Checkpoints without a layout: a manifest maps each tensor to slices of safetensors files. See docs/formats.md.

Nothing here imports torch, so a laptop can read what a cluster wrote.
"""
