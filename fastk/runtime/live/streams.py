"""Network video streams: their protocols, certificates and proxies."""

import os
import socket
import ssl
from functools import partial
from http import HTTPStatus
from io import BytesIO
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import av
import certifi
import urllib3
from av.container import InputContainer

from fastk.errors import UserError
from fastk.runtime.media.images import MediaLimits, UnreadableError
from fastk.runtime.media.video import TimedFrames, VideoReader
from fastk.runtime.prediction.redaction import redact_url

SCHEMES = ("http", "https", "rtmp", "rtmps", "rtp", "rtsp", "rtsps", "tcp", "udp")
DEFAULT_TLS_PORTS = {"https": 443, "rtmps": 443, "rtsps": 322}
OPEN_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS = 10.0, 2.0
UNLIMITED = MediaLimits(frames=2**62)


def _is_private_host(host: str) -> bool:
    try:
        return ip_address(host).is_private
    except ValueError:
        return host == "localhost" or host.endswith(".local")


class NetworkStream(VideoReader):
    """A video at a URL.

    Args:
        url: Its scheme is one of SCHEMES.
        ca_file: The certificates to trust, as PEM. The default is the system's.
    """

    def __init__(self, url: str, ca_file: str | Path | None = None) -> None:
        super().__init__(Path(), UNLIMITED)
        self.name, self.is_recording = redact_url(url), False
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError:
            raise UserError(
                "The source is an invalid URL. In a password, write / as %2F, ? as %3F, # as %23."
            ) from None
        if parts.scheme not in SCHEMES:
            raise UserError(f"An address starts with {', '.join(SCHEMES)}; not {parts.scheme}.")
        self._scheme = parts.scheme
        self._url = parts.scheme + url[len(parts.scheme) :]  # FFmpeg requires lower case
        # PyAV's GnuTLS looks for root certificates only at Red Hat's path.
        default_ca_file = ssl.get_default_verify_paths().cafile or certifi.where()
        self._ca_file = str(Path(ca_file).expanduser()) if ca_file else default_ca_file
        try:
            self._tls_context = ssl.create_default_context(cafile=self._ca_file)
        except OSError as error:
            raise UserError(
                f"ca_file={self._ca_file} is not a readable PEM file: {error}"
            ) from None

    def _get_proxy(self) -> str:
        """Returns the proxy's URL, or "". FFmpeg alone would use http_proxy for every scheme."""
        if _is_private_host(self._host) or proxy_bypass(self._host):
            return ""
        return getproxies().get(self._scheme, "")

    def _bypass_ffmpeg_proxy(self) -> None:
        """FFmpeg's RTSP client passes no proxy option to its TLS layer, which reads no_proxy."""
        exempt_hosts = os.environ.get("no_proxy", "").split(",")
        if os.environ.get("http_proxy") and self._host not in exempt_hosts:
            os.environ["no_proxy"] = ",".join(filter(None, [*exempt_hosts, self._host]))

    def _download_hls_file(self, url: str, *_: object) -> BytesIO:
        """FFmpeg's HLS client passes no ca_file to its requests for playlists and segments."""
        proxy, credentials = self._get_proxy(), urllib3.util.parse_url(url).auth
        create_pool = partial(urllib3.ProxyManager, proxy) if proxy else urllib3.PoolManager
        headers = urllib3.make_headers(basic_auth=credentials and unquote(credentials))
        try:
            with create_pool(ssl_context=self._tls_context, timeout=OPEN_TIMEOUT_SECONDS) as pool:
                response = pool.request("GET", url, headers=headers)
        except urllib3.exceptions.HTTPError:  # its message holds the URL's path and query
            self._check_certificate()
            raise UnreadableError("the connection failed") from None
        if response.status != HTTPStatus.OK:
            raise UnreadableError(f"the server answered with status {response.status}")
        return BytesIO(response.data)

    def _open_container(self) -> InputContainer:
        options = {
            "protocol_whitelist": ",".join([*SCHEMES, "tls", "crypto", "httpproxy"]),  # no file
            "analyzeduration": "500000",  # microseconds, for a quick start
            "fpsprobesize": "0",
            "tls_verify": "1",
            "ca_file": self._ca_file,
            "http_proxy": self._get_proxy(),
        }
        if self._scheme.startswith("rtsp"):
            options["rtsp_flags"] = "prefer_tcp"
        if self._scheme == "rtsps":
            self._bypass_ffmpeg_proxy()
        is_tls_hls = self._scheme == "https" and urlsplit(self._url).path.endswith(".m3u8")
        io_open = self._download_hls_file if is_tls_hls else None
        if is_tls_hls:
            options |= {"http_persistent": "0", "http_multiple": "0"}
        timeouts = OPEN_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS
        try:
            return av.open(self._url, container_options=options, timeout=timeouts, io_open=io_open)
        except av.FFmpegError:
            if self._scheme in DEFAULT_TLS_PORTS and not self._get_proxy():
                self._check_certificate()
            raise

    def _check_certificate(self) -> None:
        """Raises with the cause if the certificate is invalid. FFmpeg reports only an I/O error."""
        address = self._host, self._port or DEFAULT_TLS_PORTS[self._scheme]
        try:
            with socket.create_connection(address, READ_TIMEOUT_SECONDS) as connection:
                self._tls_context.wrap_socket(connection, server_hostname=self._host).close()
        except ssl.SSLCertVerificationError as error:
            raise UnreadableError(
                f"its TLS certificate failed verification ({error.verify_message}). "
                "To trust a camera's own certificate, give it with --ca-file"
            ) from None
        except OSError:
            return

    def iterate_timed_frames(self) -> TimedFrames:
        """Only a recording, or a stream of segments, must be paced by its timestamps."""
        with self._open_source() as stream:
            container = stream.container
            self.is_recording = bool(getattr(container, "duration", None))
            is_paced = self.is_recording or container.format.name == "hls"
            for seconds, read_pixels in self._iterate_timed_frames(stream):
                yield seconds if is_paced else None, read_pixels
