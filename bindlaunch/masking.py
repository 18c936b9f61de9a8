"""Mask secrets in what is printed, and in files that others may read. `userfile` states the rule.

A secret is known by its origin (the user set it with --env, --env-file or a job file's `env`) or by a name that
stands before it. Every launch imports this module, so a pattern is compiled only when a text needs it.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

Spans = list[tuple[int, int]]
MASK = "***"
MASKED_SCRIPT = "this script has its secrets masked, and will not run; print it with --show-secrets"
MASKED_SCRIPT_EXIT = f"echo 'bindlaunch: {MASKED_SCRIPT}' >&2; exit 125"
SHORTEST_SECRET = 6  # searching a text for a shorter value would mask numbers and common words
# Parts of a name in upper case, which is first enclosed in underscores.
SECRET_PARTS = (
    *("SECRET", "TOKEN", "PASSW", "PASSPHRASE", "CREDENTIAL", "PRIVATE", "COOKIE", "AUTH", "JWT", "WEBHOOK"),
    *("CONNECTIONSTRING", "CONNECTION_STRING", "KEY_", "KEYS_"),
    *("_PASS_", "_PWD_", "_AK_", "_SK_", "_PAT_", "_DSN_", "_SIG_", "_SIGNATURE_"),
)
HARMLESS_PARTS = (
    *("TOKENIZER", "TOKENS_", "TOKEN_ID", "TOKEN_LEN", "AUTHOR_"),
    *(f"_{kind}_TOKEN" for kind in ("PAD", "BOS", "EOS", "UNK", "MASK", "PER")),
    *(f"_{kind}_KEY" for kind in ("INPUT", "OUTPUT", "LABEL", "TEXT", "PROMPT", "JSON", "METRIC", "SORT")),
)
PATH = r"\.{0,2}/[a-z0-9_.-]+(/|$)"  # a key in Base64 may begin with a slash too, but soon has a capital
# A password may hold / and @. Its length is bounded, so that no text takes quadratic time.
PASSWORD_IN_URL = r"(?<=://)(?:[^\s/:]*:\S{1,4096}|[^\s/]+)(?=@)|^[^\s:/]+:(?!//)\S+(?=@)"
# NAME=, "name":, Name: and --name, each with the blanks that follow. An exception's type names no secret.
NAME_IN_TEXT = r"""(?<![\w-])(?:[\w-]+(?: ?=|["']:|(?<!Error): )|--[\w-]+ ) *"""


@lru_cache(1024)
def is_secret_name(name: str) -> bool:
    """Say whether a variable, an option or a key is named like a secret."""
    spelled = f"_{name.upper().replace('-', '_').replace('.', '_')}_"
    for part in HARMLESS_PARTS:
        spelled = spelled.replace(part, "_")
    return name != "PWD" and any(part in spelled for part in SECRET_PARTS)


def secret_values(env: Mapping[str, str], own: Collection[str] = (), words: Sequence[str] = ()) -> tuple[str, ...]:
    """Return the values to mask wherever they turn up, for a process with these variables and arguments.

    `own` names the variables that the user set, which count whatever they are called. A path does not count, since an
    error about a file would say nothing without it.
    """
    values = {value for name, value in env.items() if name in own or is_secret_name(name)}
    values.update(word[start:end] for word, spans in _spans_in_words(words) for start, end in spans)
    values.update(value[start:end] for value in env.values() for start, end in _passwords(value))
    # An exception may quote one line of a key, or the password of a URL without its user.
    values.update([line.strip() for value in values for line in value.splitlines()])
    values.update([value.partition(":")[2] for value in values if value.count(":") == 1 and "/" not in value])
    return tuple(sorted(value for value in values if len(value) >= SHORTEST_SECRET and not re.match(PATH, value)))


def masked_text(text: str, secrets: Iterable[str] = ()) -> str:
    """Mask these values, passwords in URLs, and the rest of any line from a secret's name on."""
    return "\n".join(_without(line, _spans(line)) for line in _without_values(text, secrets).split("\n"))


def masked_words(words: Sequence[str], secrets: Collection[str] = ()) -> list[str]:
    """Mask a command line, which may be one of ours: as `masked_arguments`, and every value of --env."""
    return masked_arguments([_without(word, spans) for word, spans in _spans_of_env(words)], secrets)


def masked_arguments(words: Sequence[str], secrets: Collection[str] = ()) -> list[str]:
    """Mask these values, `--hub_token X`, `token=X`, and passwords in URLs."""
    plain = [_without_values(word, secrets) for word in words]
    return [_without(word, spans) for word, spans in _spans_in_words(plain)]


def masked_variables(
    env: Mapping[str, str], own: Collection[str] = (), secrets: Collection[str] = ()
) -> dict[str, str]:
    """Mask the whole of each variable that is in `own` or named like a secret, and secrets within the others."""
    return {name: MASK if name in own else masked(name, _without_values(value, secrets)) for name, value in env.items()}


def masked(name: str, value: str) -> str:
    return MASK if is_secret_name(name) else _without(value, _spans(value))


def _spans_of_env(words: Sequence[str]) -> Iterator[tuple[str, Spans]]:
    for before, word in zip(("", *words), words):
        start = word.find("=", len("--env=") if word.startswith("--env=") else 0) + 1
        yield word, [(start, len(word))] if start and (before == "--env" or word.startswith("--env=")) else []


def _spans_in_words(words: Sequence[str]) -> Iterator[tuple[str, Spans]]:
    for before, word in zip(("", *words), words):
        is_value = before.startswith("-") and "=" not in before and not word.startswith("--")
        yield word, [(0, len(word))] if is_value and is_secret_name(before) else _spans(word)


def _spans(text: str) -> Spans:
    """Return where the secrets are, in order. The end of a named one cannot be known, so it takes all the rest."""
    names = re.finditer(NAME_IN_TEXT, text) if any(sign in text for sign in "=: ") else ()
    start = next((name.end() for name in names if is_secret_name("_" + name[0].rstrip("=:\"' "))), None)
    passwords = _passwords(text)
    if start is None:
        return passwords
    start = min([start, *(begin for begin, end in passwords if end > start)])
    return [*(span for span in passwords if span[1] <= start), (start, len(text))]


def _passwords(text: str) -> Spans:
    return [found.span() for found in re.finditer(PASSWORD_IN_URL, text)] if "@" in text else []


def _without(text: str, spans: Spans) -> str:
    for start, end in reversed(spans):
        text = text[:start] + MASK + text[end:]
    return text


def _without_values(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):  # one may be a part of another
        text = text.replace(secret, MASK)
    return text
