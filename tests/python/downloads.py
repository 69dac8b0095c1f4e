"""Downloads the files of published models into the Hub cache."""

import pytest
from huggingface_hub import snapshot_download


def download(name, *patterns, **options):
    """Returns the model's folder, or skips the test if the model cannot be downloaded."""
    try:
        return snapshot_download(name, allow_patterns=list(patterns), **options)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
