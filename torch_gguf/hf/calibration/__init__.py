"""Runs a model over text: for importance, curvatures, corrections and tuning, and for perplexity and KL."""
