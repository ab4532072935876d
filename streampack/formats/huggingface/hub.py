"""hf://OWNER/NAME[@REVISION]: a repository on the Hub. Its client library has the endpoint and the token."""

import json
import re
from collections.abc import Mapping
from urllib.parse import quote, unquote

import httpx2 as httpx
from huggingface_hub import constants, get_token

from streampack.core.errors import DeniedError, SourceError
from streampack.storage.remote.hosts import Version
from streampack.storage.remote.requests import with_retries
from streampack.storage.remote.web import WebServer

_LOG_IN = "run 'hf auth login', or set HF_TOKEN"


class Hub(WebServer):
    """All its requests name the commit that the revision stood for at first."""

    IS_PINNED = True

    def __init__(self, root: str) -> None:
        super().__init__(root)
        if constants.HF_HUB_OFFLINE:
            raise SourceError(f"HF_HUB_OFFLINE forbids reading {root}; name its folder in the cache instead")
        self._repository, _, revision = root.removeprefix("hf://").partition("@")
        self._revision, self._endpoint = unquote(revision) or "main", constants.ENDPOINT.rstrip("/")
        self._token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
        self._commit, self._files = with_retries(root, self._read_revision)

    def _read_revision(self) -> tuple[str, dict[str, Version | None]]:
        """A mirror may list its files without their sizes and hashes."""
        url = (
            f"{self._endpoint}/api/models/{quote(self._repository)}/revision/{quote(self._revision, safe='')}"
        )
        with self.reply("GET", httpx.URL(url, params={"blobs": "true"}), {}) as response:
            if not response.is_success:
                raise self.refusal("", response)
            content = response.read()
        try:
            found, files = json.loads(content), dict[str, Version | None]()
            for entry in found["siblings"]:
                size, digest = (
                    entry.get("size"),
                    (entry.get("lfs") or {}).get("sha256") or entry.get("blobId"),
                )
                is_known = type(size) is int and size >= 0 and isinstance(digest, str)
                if not {"", ".", ".."} & set(entry["rfilename"].split("/")):
                    files[entry["rfilename"]] = Version(size, digest, True) if is_known else None
            return quote(found["sha"], safe=""), files
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise SourceError(
                f"{self.root}: the server does not answer as the Hub does; check HF_ENDPOINT"
            ) from None

    def address(self, key: str) -> httpx.URL:
        return httpx.URL(f"{self._endpoint}/{quote(self._repository)}/resolve/{self._commit}/{quote(key)}")

    def credentials(self) -> Mapping[str, str]:
        return {"Authorization": f"Bearer {self._token}"} if self._token else {}

    def refusal(self, key: str, response: httpx.Response) -> SourceError:
        code = response.headers.get("X-Error-Code")
        if code == "GatedRepo":
            return DeniedError(
                f"{self.root} is gated; accept its terms on the Hub, and with that account {_LOG_IN}"
            )
        if code == "RevisionNotFound":
            return SourceError(f"hf://{self._repository} has no branch, tag or commit {self._revision!r}")
        if response.status_code in (401, 403, 404):
            advice = "check that the token is valid, and may read it" if self._token else _LOG_IN
            return DeniedError(f"{self.root} does not exist, or is private; check its name, or {advice}")
        return super().refusal(key, response)

    def is_folder(self, key: str) -> bool:
        return not key

    def listing(self, key: str) -> Mapping[str, bool]:
        prefix = f"{key}/" if key else ""
        inside = (name.removeprefix(prefix).partition("/") for name in self._files if name.startswith(prefix))
        return {name: bool(rest) for name, _, rest in inside}

    def version(self, key: str, *, afresh: bool) -> Version | None:
        if key not in self._files or self._files[key]:
            return self._files.get(key)
        # The first reply describes the file. It may redirect to a store that has other tags.
        with self.reply("HEAD", self.address(key), {}, stays_home=True) as response:
            if response.is_error:
                raise self.refusal(key, response)
            headers = response.headers
            size = headers.get("X-Linked-Size") or (
                "" if response.is_redirect else headers.get("Content-Length", "")
            )
            tag = headers.get("X-Linked-ETag") or ("" if response.is_redirect else headers.get("ETag", ""))
        if not size.isdecimal():
            found = super().version(key, afresh=True)
            return found and Version(found.size, self._commit, True)
        # A proxy may call a digest weak. Any other weak tag says less than the commit does.
        is_usable = tag.startswith('"') or re.fullmatch(r'(W/)?"?([0-9a-f]{40}|[0-9a-f]{64})"?', tag)
        return Version(int(size), tag.removeprefix("W/").strip('"') if is_usable else self._commit, True)

    def expected_tag(self, version: Version) -> None:
        return None
