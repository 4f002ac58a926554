"""From a name to local files: paths, folders, tags and the Hub. None of it needs transformers."""
