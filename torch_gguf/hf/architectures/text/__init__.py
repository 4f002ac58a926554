"""The tables of the text models, one module for each group of related families. Each lists its `ARCHITECTURES`."""
