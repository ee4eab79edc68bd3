"""Pretrained models from the Hugging Face Hub."""

import pytest


def folder_or_skip(name):
    """Downloads a model, or skips the test on a host that cannot."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except (OSError, hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"needs {name} from the Hub: {error}")
