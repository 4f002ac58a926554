"""GGUF models as stock transformers classes. No other part of the package imports transformers."""
