"""Random strings that mark a place in a chat. They are digits, which survive trimming, case, JSON and repr."""

import re
import secrets

TAG_PATTERN = "9[0-8]{19}"


def new_tag() -> str:
    """Its first digit appears only once, so neighbouring digits cannot shift a match."""
    return "9" + "".join(secrets.choice("012345678") for _ in range(19))


def without_tags(text: str) -> str:
    return re.sub(TAG_PATTERN, "", text)
