"""The URLs that the user typed. They may hold credentials, so all else knows them without those."""

import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from streampack.core import registry
from streampack.core.errors import UsageError


class Typed(NamedTuple):
    text: str
    is_folder: bool


# The web addresses, by their public form. The one that was typed last comes last.
TYPED: dict[str, Typed] = {}


def public_form(text: str) -> str:
    """The URL without its user, password and query."""
    scheme, _, rest = text.partition("://")
    if (scheme := scheme.lower()) not in registry.SCHEMES:
        known = ", ".join(f"{name}://" for name in registry.SCHEMES)
        raise UsageError(f"streampack reads no {scheme}:// URL, only {known}")
    if _is_web(text):
        try:
            address = urlsplit(text)
            _ = address.port
        except ValueError:
            raise UsageError(f"the {scheme}:// URL has an invalid host or port") from None
        rest = address.netloc.rpartition("@")[2] + unquote(address.path) if address.hostname else ""
    elif re.match(r"[^/]*:|.*\?\w+=", rest):
        raise UsageError(
            f"a {scheme}:// URL takes no password and no query; put credentials in the environment"
        )
    elif scheme == "hf":
        rest = re.sub(r"^models/(?=[^/]+/[^/])", "", rest)
        # A revision such as refs/pr/1 has slashes, and must stay one part of the path.
        rest = re.sub(
            r"(?<=@)refs/(pr|convert)/[^/]+", lambda match: match[0].replace("/", "%2F"), rest, count=1
        )
    parts = [part for part in rest.split("/") if part not in ("", ".")]
    if len(parts) < registry.SCHEMES[scheme].host_parts or ".." in parts or "\0" in rest:
        raise UsageError(
            f"the {scheme}:// URL lacks a part, or has '..'; for example: hf://OWNER/NAME, s3://BUCKET/KEY"
        )
    return f"{scheme}://{'/'.join(parts)}"


def remember(text: str) -> str:
    """Keep the whole text for the requests, and return its public form."""
    public = public_form(text)
    if _is_web(text):
        path = urlsplit(text).path
        TYPED.pop(public, None)
        TYPED[public] = Typed(text, not path or path.endswith("/"))
    return public


def as_typed(public: str) -> str:
    return TYPED[public].text if public in TYPED else public


def refuse_namesakes(texts: Iterable[str]) -> None:
    """Two files whose addresses differ only in their queries would be taken for one."""
    queries: dict[str, str] = {}
    for text in filter(_is_web, texts):
        public = public_form(text)
        if queries.setdefault(public, query := urlsplit(text).query) != query:
            raise UsageError(f"two URLs are {public}, apart from their queries; download one of them")


def nearest_typed(public: str) -> list[str]:
    """The texts for the same server. Those that share more of this path come first, and then the newer."""

    def shared_parts(other: str) -> int:
        pairs = list(zip(public.split("/"), other.split("/"), strict=False))
        return next((index for index, (one, two) in enumerate(pairs) if one != two), len(pairs))

    nearest = sorted(TYPED, key=shared_parts)[::-1]
    # The scheme, an empty part and the host are the first three.
    return [TYPED[other].text for other in nearest if shared_parts(other) >= 3]


def _is_web(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))
