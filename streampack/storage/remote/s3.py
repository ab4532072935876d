"""Objects in S3, or in a store with its API. botocore follows AWS's settings, such as keys and proxies."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import lru_cache
from typing import Any

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from streampack.core.errors import DeniedError, SourceError
from streampack.storage.remote import requests
from streampack.storage.remote.hosts import Host, TransientError, Version

_READ_SIZE = 256 << 10
_PASSING = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)


@lru_cache(maxsize=1)
def _client(settings: tuple[tuple[str, str], ...]) -> Any:
    """Making one takes long, so it is kept for as long as the settings stay."""
    session = botocore.session.get_session()
    config = Config(
        connect_timeout=requests.TIMEOUT,
        read_timeout=requests.TIMEOUT,
        max_pool_connections=2 * requests.CONNECTIONS,
        # botocore would not retry a reply that breaks off, so all retries are ours.
        retries={"total_max_attempts": 1},
        signature_version=None if session.get_credentials() else UNSIGNED,
    )
    return session.create_client("s3", config=config)


os.register_at_fork(after_in_child=_client.cache_clear)


class Bucket(Host):
    def __init__(self, root: str) -> None:
        super().__init__(root)
        self._name, self._listed = root.removeprefix("s3://"), dict[str, Version]()
        with self._errors_named(""):
            self._client = _client(tuple(item for item in os.environ.items() if item[0].startswith("AWS_")))

    def listing(self, key: str) -> Mapping[str, bool] | None:
        prefix, names = f"{key}/" if key else "", dict[str, bool]()
        try:
            with self._errors_named(key):
                pages = self._client.get_paginator("list_objects_v2")
                for page in pages.paginate(Bucket=self._name, Prefix=prefix, Delimiter="/"):
                    for folder in page.get("CommonPrefixes", ()):
                        names[folder["Prefix"].removeprefix(prefix).removesuffix("/")] = True
                    for entry in page.get("Contents", ()):
                        names[entry["Key"].removeprefix(prefix)] = False
                        if entry.get("ETag"):
                            self._listed[entry["Key"]] = Version(entry["Size"], entry["ETag"], True)
        except DeniedError:
            return None  # One may be allowed to read objects, but not to list them.
        return {
            name: is_folder
            for name, is_folder in names.items()
            if name not in ("", ".", "..") and "/" not in name
        }

    def version(self, key: str, *, afresh: bool) -> Version | None:
        if key in self._listed and not afresh:
            return self._listed[key]
        try:
            with self._errors_named(key):
                found = self._client.head_object(Bucket=self._name, Key=key)
        except FileNotFoundError:
            return None
        return Version(found["ContentLength"], tag := found.get("ETag", ""), bool(tag))

    @contextmanager
    def get(self, key: str, version: Version, start: int, stop: int) -> Iterator[Iterator[bytes]]:
        condition = {"IfMatch": version.validator} if version.is_strong else {}
        try:
            with self._errors_named(key):
                reply = self._client.get_object(
                    Bucket=self._name, Key=key, Range=f"bytes={start}-{stop - 1}", **condition
                )
                with closing(reply["Body"]) as body:
                    if reply.get("ContentRange") != f"bytes {start}-{stop - 1}/{version.size}":
                        raise self.changed(key)
                    yield body.iter_chunks(_READ_SIZE)
        except FileNotFoundError:
            raise self.changed(key) from None

    @contextmanager
    def _errors_named(self, key: str) -> Iterator[None]:
        """A missing object is a FileNotFoundError."""
        url = f"{self.root}/{key}"
        try:
            yield
        except exceptions.ClientError as error:
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            code = error.response.get("Error", {}).get("Code", status)
            if status in (408, 429) or status >= 500 or code == "RequestTimeout":
                raise TransientError(f"the server answers {status} {code}") from None
            if status in (412, 416):
                raise self.changed(key) from None
            if code == "NoSuchBucket":
                raise SourceError(
                    f"there is no bucket {self.root}; check its name, and AWS_ENDPOINT_URL"
                ) from None
            if status == 404:
                raise FileNotFoundError from None
            kind = DeniedError if status in (401, 403) or code == "ExpiredToken" else SourceError
            raise kind(
                f"{url}: the server answers {code}; check the name, and set AWS_PROFILE, or "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, to credentials that may read it"
            ) from None
        except exceptions.SSLError:
            raise TransientError(
                "TLS failed; AWS_CA_BUNDLE names other certificates", is_connecting=True
            ) from None
        except _PASSING as error:
            # Its text can quote the address of a proxy, with a password.
            is_connecting = isinstance(error, exceptions.ConnectionError)
            raise TransientError(type(error).__name__, is_connecting=is_connecting) from None
        except (exceptions.BotoCoreError, ValueError) as error:
            raise SourceError(f"cannot read {url}: {error}") from None
