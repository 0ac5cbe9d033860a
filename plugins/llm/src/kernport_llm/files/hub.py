"""Fetching a model from the Hugging Face Hub."""

from pathlib import Path

import huggingface_hub

import kernport as kp
from kernport_llm.files.folder import FILES, read_config


def download(name: str) -> Path:
    """The folder in the hub's cache that holds the model, fetched if need be."""
    try:
        # The settings come first, so that a model that cannot run costs no large download.
        read_config(Path(huggingface_hub.hf_hub_download(name, "config.json")))
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=FILES))
    except kp.KernportError:
        raise
    except Exception as error:  # the hub's errors and its HTTP library's share no base class
        reason = " ".join(str(error).split())
        raise kp.FileError(
            f"{name} is not a file or folder, and the Hugging Face Hub did not supply it: {reason}"
        ) from error
