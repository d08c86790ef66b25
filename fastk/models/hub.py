"""Reads the files of a transformers checkpoint, from the Hugging Face Hub or a directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastk.errors import UserError
from fastk.runtime.common.downloads import translate_download_errors

NAME_ADVICE = (
    "Name a model on the Hugging Face Hub, such as 'facebook/dinov2-small', or a directory "
    "written by save_pretrained."
)


@contextmanager
def translate_checkpoint_errors(subject: str, name: str) -> Iterator[None]:
    """Silences transformers' load reports, and raises a UserError if a file cannot be loaded.

    Args:
        subject: The part of the checkpoint that is loaded, such as "tokenizer".
        name: The checkpoint's hub repository or directory.
    """
    from transformers.utils import logging

    if Path(name).is_file():
        raise UserError(f"'{name}' is a file; expected a transformers checkpoint. {NAME_ADVICE}")
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with translate_download_errors(f"The {subject} of '{name}'", NAME_ADVICE):
            yield
    except UserError:
        raise
    except Exception as error:  # the errors of tokenizers and safetensors have no other base
        cause = " ".join(str(error).split())[:300]
        raise UserError(
            f"The {subject} of '{name}' could not be loaded: {cause}\n{NAME_ADVICE}"
        ) from None
    finally:
        logging.set_verbosity(verbosity)
