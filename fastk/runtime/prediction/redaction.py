"""Printable names for sources whose text may hold a password or image data."""

import re
from os.path import expanduser, lexists
from urllib.parse import urlsplit

MAX_PRINTED_PATH_LENGTH = 260
URL_START = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)  # pathlib collapses the second slash
HOST_NAME = re.compile(r"[\w.:%-]+")
CREDENTIAL_SYNTAX = re.compile(r":.*@|[?&/][^/]*(pass|pwd|token|key|auth)\w*=", re.IGNORECASE)


def redact_url(url: str) -> str:
    """Returns only the scheme, host and port of `url`, or less if those are ambiguous."""
    try:
        parts = urlsplit(url.strip())
        host, port = parts.hostname, parts.port
    except ValueError:
        return "an invalid URL"
    # An unescaped delimiter in a password makes "user:password" parse as "host:port".
    # In a query, "@" is taken as part of a value only if no credentials come before the host.
    ambiguous_query = parts.query if "@" in parts.netloc else parts.query.partition("=")[0]
    has_unparsed_credentials = "@" in parts.path + parts.fragment + ambiguous_query
    if not (parts.scheme and host and HOST_NAME.fullmatch(host)) or has_unparsed_credentials:
        return f"{parts.scheme}://..." if parts.scheme else "an invalid URL"
    host = f"[{host}]" if ":" in host else host
    return f"{parts.scheme}://{host}" + (f":{port}" if port else "")


def redact_source(text: str) -> str:
    """Returns `text` if it is a plausible path, and otherwise a description without its content."""
    if "\0" not in text and lexists(expanduser(text)):
        return text
    if text.strip().lower().startswith("data:"):
        return "a data URL"
    if URL_START.search(text[:MAX_PRINTED_PATH_LENGTH]):
        return redact_url(text)
    if len(text) > MAX_PRINTED_PATH_LENGTH or "\0" in text or CREDENTIAL_SYNTAX.search(text):
        return f"a string of {len(text):,} characters"
    return text
