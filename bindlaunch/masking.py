"""Keep secrets out of the variables that are written to logs and records."""

import re
from collections.abc import Mapping

SECRET_NAME = re.compile(
    r"SECRET|TOKEN(?!IZER|S(_|$))|PASSW|PASSPHRASE|CREDENTIAL|PRIVATE|COOKIE|AUTH|JWT|WEBHOOK|CONNECTION_?STRING"
    r"|KEYS?(_|$)|(^|_)(PASS|AK|SK|PAT|DSN|SIG|SIGNATURE)(_|$)|_PWD$",
    re.IGNORECASE,
)
SHORTEST_SECRET = 6
PASSWORD_IN_URL = re.compile(r"(?<=://)\S+(?=@)|^[^\s:/]+:(?!//)\S+(?=@)")
# Within a value: NAME=, "name":, Name: and --name, each with the blanks that follow.
INNER_NAME = re.compile(r"""(?<![\w-])(?:[\w-]+(?: ?=|["']:|: )|--[\w-]+ ) *""")


def masked(name: str, value: str) -> str:
    """A value may name secrets of its own. Where one of those ends cannot be known, so all the rest goes."""
    if SECRET_NAME.search(name):
        return "***"
    value = PASSWORD_IN_URL.sub("***", value)
    for inner in INNER_NAME.finditer(value):
        if SECRET_NAME.search("_" + inner[0].rstrip("=:\"' ").replace("-", "_")):
            return value[: inner.end()] + "***"
    return value


def without_secrets(text: str, env: Mapping[str, str]) -> str:
    for name, value in env.items():
        if len(value) >= SHORTEST_SECRET and SECRET_NAME.search(name):
            text = text.replace(value, "***")
    return masked("", text)
