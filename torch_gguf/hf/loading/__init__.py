"""From a path or a repository to a transformers model with packed weights."""
