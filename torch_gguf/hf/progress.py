"""The progress bars of transformers and the Hub. Our own look for a terminal themselves."""

import sys

from transformers.utils import logging


def hide_progress_unless_watched() -> None:
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
