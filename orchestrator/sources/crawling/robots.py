"""robots.txt, as RFC 9309 has it, and the tags with which a single page addresses crawlers."""

from __future__ import annotations

import re
from collections.abc import Iterable

from protego import Protego

from orchestrator.sources.crawling.client import Client, Failure

MAX_BYTES = 500 << 10
MAX_AGE_SECONDS = 24 * 3600
_MAX_REDIRECTS = 5
_ADDRESSED = re.compile(r"\s*(?!unavailable_after|max-)([\w-]+)\s*:(.*)")


async def fetch_rules(client: Client, origin: str) -> str:
    """The text of the rules, empty where all is allowed. Raises `Drop` where nothing is, for want of an answer."""
    url = f"{origin}/robots.txt"
    for _ in range(1 + _MAX_REDIRECTS):
        answer = await client.get(url, MAX_BYTES)
        if (status := answer.response.status) >= 500:
            raise Failure(f"http_{status}", f"HTTP {status}")
        if not answer.is_redirect or not (url := answer.location or ""):
            content = answer.start_of_content()
            if len(content) > MAX_BYTES:  # Half a line could allow more than the whole one.
                content = content[: max(content.rfind(end, 0, MAX_BYTES) for end in b"\r\n") + 1]
            return content.decode("utf-8-sig", "replace")
    return ""


def product_name(user_agent: str) -> str:
    return re.split("[/ ]", user_agent)[0].lower()


class Rules:
    def __init__(self, text: str, name: str) -> None:
        self._rules, self._name = Protego.parse(text), name
        rate = self._rules.request_rate(name)
        self.delay = max(self._rules.crawl_delay(name) or 0, rate.seconds / rate.requests if rate else 0)
        self.sitemaps = list(self._rules.sitemaps)

    def allow(self, url: str) -> bool:
        return self._rules.can_fetch(url, self._name)


def directives(values: Iterable[str], name: str) -> set[str]:
    """The words such as `noindex` in meta tags and X-Robots-Tag headers, less those for another crawler."""
    words: set[str] = set()
    for value in values:
        addressee = name
        for part in value.lower().split(","):
            if addressed := _ADDRESSED.match(part):
                addressee, part = addressed.groups()
            if addressee == name and ":" not in part:
                words.update(part.replace(";", " ").split())
    return words | {"noindex", "nofollow"} if "none" in words else words
