"""Downloads a file atomically, and reports why any library's download failed."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from urllib.error import URLError
from urllib.request import urlopen

from fastk.errors import UserError
from fastk.runtime.common.files import hash_file, write_atomically
from fastk.runtime.common.progress import create_progress_bar

TIMEOUT_SECONDS = 20
CHUNK_BYTES = 2**20
MAX_CAUSE_LENGTH = 300
WRITE_ERRNOS = {
    *(errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT),
    *(errno.ENOTDIR, errno.EEXIST),  # a file is at the path of a cache directory
}


def download_file(url: str, path: Path, expected_sha256: str | None = None) -> None:
    """Writes `url` to `path`. An incomplete or mismatching response raises and leaves no file."""
    with write_atomically(path) as partial_path, urlopen(url, timeout=TIMEOUT_SECONDS) as response:
        expected_size = int(response.headers.get("Content-Length") or 0)
        with (
            partial_path.open("wb") as file,
            create_progress_bar(path.name, expected_size, "B") as bar,
        ):
            while chunk := response.read(CHUNK_BYTES):
                bar.update(file.write(chunk))
        if (size := partial_path.stat().st_size) < expected_size:
            raise ConnectionError(f"the connection closed after {size} of {expected_size} bytes")
        if expected_sha256 and hash_file(partial_path) != expected_sha256:
            raise ConnectionError("the response has the wrong SHA-256; it may be a proxy's page")


def _walk_exception_chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _summarize_exception(error: BaseException) -> str:
    message = error.reason if type(error) is URLError else error
    return " ".join(str(message).split())[:MAX_CAUSE_LENGTH] or type(error).__name__


def find_download_cause(error: BaseException) -> str | None:
    """Describes the network or cache error in the chain of `error`; None if there is none.

    huggingface_hub, open_clip and transformers wrap that error in others that omit its text.
    """
    from huggingface_hub.errors import FileMetadataError, OfflineModeIsEnabled, XetDownloadError
    from huggingface_hub.utils import httpx

    urllib_errors = (URLError, HTTPException, ConnectionError, TimeoutError)
    for cause in _walk_exception_chain(error):
        if isinstance(cause, OfflineModeIsEnabled):
            return "HF_HUB_OFFLINE is set"
        if isinstance(cause, httpx.ProxyError):
            return f"the proxy answered {_summarize_exception(cause)}"
        if isinstance(
            cause, (*urllib_errors, httpx.HTTPError, FileMetadataError, XetDownloadError)
        ):
            return _summarize_exception(cause)
        if isinstance(cause, OSError) and cause.errno in WRITE_ERRNOS:
            return f"the download cache is not writable: {cause}"
    return None


@contextmanager
def translate_download_errors(subject: str, advice: str) -> Iterator[None]:
    """Raises a UserError for a failed download of `subject`. Other errors propagate."""
    try:
        yield
    except Exception as error:
        if cause := find_download_cause(error):
            raise UserError(f"{subject} could not be downloaded: {cause}\n{advice}") from None
        raise
