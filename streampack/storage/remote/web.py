"""Files on a web server. httpx follows the environment's settings for proxies and certificates."""

import os
import re
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import cache
from time import time
from urllib.parse import parse_qsl, quote

import httpx2 as httpx

from streampack.core.errors import DeniedError, SourceError, UsageError
from streampack.core.version import __version__
from streampack.storage.remote import requests
from streampack.storage.remote.addresses import TYPED, nearest_typed
from streampack.storage.remote.hosts import Host, TransientError, Version

_MOST_REDIRECTS = 10
# The parts of a query that sign or limit a link. Any other may choose the file.
_OF_A_SIGNATURE = re.compile(
    r"x-amz-.*|x-goog-.*|.*(sig|token|expires|policy|key-?pair|accesskey).*"
    r"|s(v|s|rt|p|e|t|pr|r|i|ip|es|dd|k[oi]id|ktid|k[tesv]|[au]oid|cid)",  # Azure's
    re.I,
)


@cache
def _client() -> httpx.Client:
    # A compressed reply would have other offsets than the file.
    headers = {"Accept-Encoding": "identity", "User-Agent": f"streampack/{__version__}"}
    limits = httpx.Limits(max_keepalive_connections=2 * requests.CONNECTIONS)
    try:
        return httpx.Client(headers=headers, limits=limits)
    except OSError as error:
        raise UsageError(f"cannot read the certificates of SSL_CERT_FILE or SSL_CERT_DIR: {error}") from None
    except (ImportError, ValueError, httpx.InvalidURL):
        raise UsageError(
            "cannot use the proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY; it must be http://, https://, "
            "or socks5:// with the package socksio installed"
        ) from None


# A forked child must not share its parent's connections.
os.register_at_fork(after_in_child=_client.cache_clear)


class WebServer(Host):
    def __init__(self, root: str) -> None:
        super().__init__(root)
        # Where each file's redirects ended, which saves a round trip for each range.
        self._final: dict[str, httpx.URL] = {}

    def address(self, key: str) -> httpx.URL:
        """A typed query is for that one file. A typed user and password are for all files of the server."""
        if typed := TYPED.get(f"{self.root}/{key}"):
            return httpx.URL(typed.text)
        users = (httpx.URL(text).userinfo for text in nearest_typed(f"{self.root}/{key}"))
        return httpx.URL(f"{self.root}/{quote(key)}").copy_with(userinfo=next(filter(None, users), b""))

    def credentials(self) -> Mapping[str, str]:
        """Headers that only go to the server itself, and never after a redirect to another."""
        return {}

    def refusal(self, key: str, response: httpx.Response) -> SourceError:
        status = f"{self.root}/{key}: the server answers {response.status_code} {response.reason_phrase}"
        if response.status_code in (401, 403):
            return DeniedError(
                f"{status}; give a signed link that has not expired, or put USER:PASSWORD@ before the host"
            )
        return SourceError(f"{status}; check the address")

    def is_folder(self, key: str) -> bool:
        """Nothing else tells a folder from a missing file."""
        url = f"{self.root}/{key}".removesuffix("/")
        return any(
            known.startswith(f"{url}/") or (known == url and typed.is_folder)
            for known, typed in TYPED.items()
        )

    def version(self, key: str, *, afresh: bool) -> Version | None:
        if self.is_folder(key):
            return None
        with self.reply("HEAD", self.address(key), {}) as response:
            if response.status_code in (404, 410):
                return None
            if (
                response.is_success
                and (length := response.headers.get("Content-Length", "")).isdecimal()
                and int(length)
            ):
                return self._version(key, int(length), response)
        # A link that is signed for GET refuses HEAD, and some servers give no length for it.
        with self.reply("GET", self.address(key), {"Range": "bytes=0-0"}) as response:
            if response.status_code in (404, 410):
                return None
            if response.status_code == 416 or (
                response.is_success and response.headers.get("Content-Length") == "0"
            ):
                return self._version(key, 0, response)
            if not response.is_success:
                raise self.refusal(key, response)
            return self._version(key, self._range_in(key, response)[2], response)

    def _version(self, key: str, size: int, response: httpx.Response) -> Version:
        if response.headers.get("Content-Type", "").startswith("text/html"):
            raise SourceError(
                f"{self.root}/{key} is a web page, not a model's file; name a model on the Hub as hf://OWNER/NAME"
            )
        query = parse_qsl(self.address(key).query.decode(), keep_blank_values=True)
        variant = str([pair for pair in query if not _OF_A_SIGNATURE.fullmatch(pair[0])])
        tag = response.headers.get("ETag", "")
        return Version(size, tag or response.headers.get("Last-Modified", ""), tag.startswith('"'), variant)

    def expected_tag(self, version: Version) -> str | None:
        """The ETag that each reply for this version must have, if it has one."""
        return version.validator if version.is_strong else None

    @contextmanager
    def get(self, key: str, version: Version, start: int, stop: int) -> Iterator[Iterator[bytes]]:
        tag, shortcut = self.expected_tag(version), self._final.get(key)
        headers = {"Range": f"bytes={start}-{stop - 1}"} | ({"If-Match": tag} if tag else {})
        with self.reply("GET", shortcut or self.address(key), headers, self.address(key)) as response:
            if shortcut and not response.is_success:
                self._final.pop(key, None)
                raise TransientError("the link that the server redirected to has expired")
            if response.status_code in (404, 410, 412, 416) or (
                tag and response.is_success and response.headers.get("ETag", tag) != tag
            ):
                raise self.changed(key)
            if not response.is_success:
                raise self.refusal(key, response)
            is_all = response.status_code == 200 and (start, stop) == (0, version.size)
            first, last, size = (start, stop - 1, version.size) if is_all else self._range_in(key, response)
            if size != version.size:
                raise self.changed(key)
            if (
                first != start
                or last >= stop
                or response.headers.get("Content-Encoding", "identity") != "identity"
            ):
                raise self._without_ranges(key)
            if response.url != self.address(key):
                self._final[key] = response.url
            yield response.iter_raw()

    def _range_in(self, key: str, response: httpx.Response) -> tuple[int, int, int]:
        match = re.fullmatch(
            r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19})", response.headers.get("Content-Range", "")
        )
        if response.status_code != 206 or not match:
            raise self._without_ranges(key)
        return int(match[1]), int(match[2]), int(match[3])

    def _without_ranges(self, key: str) -> SourceError:
        return SourceError(
            f"{self.root}/{key}: the server does not send the ranges of bytes that it is asked for; "
            "download the file, and name that"
        )

    @contextmanager
    def reply(
        self,
        method: str,
        url: httpx.URL,
        headers: Mapping[str, str],
        home: httpx.URL | None = None,
        *,
        stays_home: bool = False,
    ) -> Iterator[httpx.Response]:
        """After any redirects, with its body unread.

        `home` is whom the credentials are for, if not `url`. `stays_home` follows only relative redirects.
        """
        home = home or url
        try:
            for _ in range(_MOST_REDIRECTS):
                is_home = (url.scheme, url.host, url.port) == (home.scheme, home.host, home.port)
                sent = {**headers, **(self.credentials() if is_home else {})}
                url = url.copy_with(userinfo=home.userinfo) if is_home else url
                with _client().stream(method, url, headers=sent, timeout=requests.TIMEOUT) as response:
                    if response.status_code in (408, 429) or (
                        response.is_server_error and response.status_code != 501
                    ):
                        cause = f"the server answers {response.status_code} {response.reason_phrase}"
                        raise TransientError(cause, _seconds_to_wait(response.headers))
                    if not response.has_redirect_location or (
                        stays_home and "://" in response.headers["Location"]
                    ):
                        yield response
                        return
                    response.read()  # This lets the connection be used again.
                    url = url.join(response.headers["Location"]).copy_with(userinfo=b"")
                    if (home.scheme, url.scheme) == ("https", "http"):
                        raise SourceError(
                            f"{self.root} redirects from https to http, which anyone could change"
                        )
            raise SourceError(f"{self.root} redirects in a circle")
        except (httpx.InvalidURL, httpx.UnsupportedProtocol, httpx.LocalProtocolError, UnicodeError) as error:
            # The text of such an error can quote a header or a link, and with it a secret.
            raise SourceError(
                f"cannot ask {self.root}: an address or a token is not valid ({type(error).__name__})"
            ) from None
        except httpx.TransportError as error:
            if _is_of_a_certificate(error):
                raise SourceError(
                    f"cannot trust {self.root}: {error}; SSL_CERT_FILE names other certificates"
                ) from None
            cause = (
                "it timed out"
                if isinstance(error, httpx.TimeoutException)
                else str(error) or "the connection broke"
            )
            raise TransientError(cause, is_connecting=isinstance(error, httpx.ConnectError)) from None


def _is_of_a_certificate(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, ssl.SSLCertVerificationError)
        or _is_of_a_certificate(error.__cause__ or error.__context__)
    )


def _seconds_to_wait(headers: Mapping[str, str]) -> float:
    asked = headers.get("Retry-After", "")
    if match := re.fullmatch(r"(\d{1,9})", asked) or re.search(
        r"\br=0;\s*t=(\d{1,9})", headers.get("RateLimit", "")
    ):
        return float(match[1])
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(asked).timestamp() - time()
    return 0
