"""What is measured by running a model over text."""
