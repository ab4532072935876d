"""The URLs that the user typed. They may hold credentials, so all else knows them without those."""

import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from streampack.core import registry
from streampack.core.errors import UsageError


class Typed(NamedTuple):
    text: str
    is_folder: bool


# By the URL without its user, password and query.
TYPED: dict[str, Typed] = {}


def public_form(text: str) -> str:
    """It also remembers the whole text, for the requests."""
    scheme, _, rest = text.partition("://")
    if (scheme := scheme.lower()) not in registry.HOSTS:
        known = ", ".join(f"{name}://" for name in registry.HOSTS)
        raise UsageError(f"streampack reads no {scheme}:// URL, only {known}")
    is_web = scheme.startswith("http")
    if is_web:
        try:
            address = urlsplit(text)
            _ = address.port
        except ValueError:
            raise UsageError(f"the {scheme}:// URL has an invalid host or port") from None
        rest = address.netloc.rpartition("@")[2] + unquote(address.path) if address.hostname else ""
    else:
        # A revision such as refs/pr/1 has slashes, and must stay one part of the path.
        rest = re.sub(
            r"(?<=@)refs/(pr|convert)/[^/]+", lambda match: match[0].replace("/", "%2F"), rest, count=1
        )
    parts = [part for part in rest.split("/") if part not in ("", ".")]
    if len(parts) < registry.HOSTS[scheme][1] or ".." in parts or "\0" in rest:
        raise UsageError(
            f"the {scheme}:// URL lacks a part, or has '..'; for example: hf://OWNER/NAME, s3://BUCKET/KEY"
        )
    public = f"{scheme}://{'/'.join(parts)}"
    if is_web:
        TYPED[public] = Typed(text, rest.endswith("/") or len(parts) == 1)
    return public
