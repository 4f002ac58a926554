"""Generating text: the replayed decoding step, and streaming."""
