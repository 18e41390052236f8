"""Finds the keys and passwords among an env's arguments, and puts placeholders in their place.

A placeholder is text such as `<secret-3fa9c1d2e4b5a697>`. It names an entry of the user's keyring, and tells
nobody else anything.
"""

import argparse
import collections
import contextlib
import dataclasses
import itertools
import re
import types
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

from corral import terminal
from corral.config import keyring
from corral.config.literals import from_literal, to_literal
from corral.errors import ConfigError

ARGUMENTS = ("env_kwargs", "member_env_kwargs", "eval_env_kwargs")
"""The settings that hold an env's arguments."""
PLACEHOLDER = re.compile(r"<(secret-[0-9a-f]{16})>")

_SECRET_NAME = re.compile(
    r"(.* )?(\w*(password|passwd|passphrase|passcode|secret|credential)|pass|pwd?|auth|authorization|cookie"
    r"|bearer|(api|access|auth|secret|private|licen[cs]e|account|subscription) ?(key|token))s?"
)
_AMBIGUOUS_NAME = re.compile(r"(.* )?(key|token|licen[cs]e|signature|sig)")
"""`obs_key="pixels"` and `token="X"` are no secrets, so with these the value decides."""
_WORDS = re.compile(r"([A-Z]?[a-z]{0,14}\d{0,2}([-_./ ]|$))+")
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]{1,64})(?:["']?\s?[=:]\s?["']?)(?=([^\s&;,"']+))""")
_MARKED = re.compile(
    r"://[^\s/:@]*:([^\s/]+)@"  # The password in a URL.
    r"|://([^\s/:@]{16,})@"  # A token in the place of a user.
    r"|\b(?:Bearer|Basic) ([\w.~+/=-]{12,})"
    r"|(?<![\w/-])((?:sk-|hf_|gh[opsu]_|github_pat_|glpat-|xox[a-z]-|AKIA|AIza|eyJ)[\w.-]{16,})"
    r"|(-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]+-----END [A-Z ]*PRIVATE KEY-----)"
)
_LONG_WORD = re.compile(r"[\w+=-]{20,}", re.ASCII)
_SHORTEST_DISTINCT = 8
"""A shorter secret may be equal to a part of some other text by chance."""


def note(value: Any) -> list[Any]:
    """The secrets in a value, longest first. From now on they are hidden in all that this process shows."""
    found: list[Any] = []
    with contextlib.suppress(RecursionError):
        found += _secrets_in(value, "")
    for secret in found:
        terminal.hide(secret.decode(errors="replace") if isinstance(secret, bytes) else str(secret))
    return sorted(dict.fromkeys(found), key=lambda secret: -len(str(secret)))


def concealed(value: Any, *, keep: bool = True) -> Any:
    """Plain data with a placeholder for each secret. With `keep` the keyring stores them, for `revealed`."""
    found = note(value)
    # One that came up before is a secret wherever it comes up again, as in the arguments of a call.
    parts = {
        one for one in [*found, *terminal.hidden] if isinstance(one, str) and len(one) >= _SHORTEST_DISTINCT
    }
    if not (found or parts):
        return value

    def placeholder(secret: Any) -> str:
        text = str(to_literal(secret))
        name = f"secret-{keyring.sign(f'secret {text}')[:16]}"
        if keep:
            keyring.keep(name, text)
        return f"<{name}>"

    def conceal(leaf: Any, name: str) -> Any:
        own = list(_secrets_in(leaf, name)) if type(leaf) in (str, bytes, int) else []
        if not isinstance(leaf, str):
            return placeholder(leaf) if own else leaf
        present = sorted({*own, *(part for part in parts if part in leaf)}, key=len, reverse=True)
        pattern = "|".join([PLACEHOLDER.pattern, *map(re.escape, present)])
        return re.sub(pattern, lambda match: match[0] if match[1] else placeholder(match[0]), leaf)

    return _with_leaves(value, conceal, "")


def revealed(value: Any) -> Any:
    """Undo `concealed`. A placeholder that this user's keyring does not know stays."""
    note(value)  # An older file has its secrets in the open.

    def secret_of(match: re.Match) -> Any:
        text = keyring.read(match[1])
        if text is None:
            return match[0]
        secret = from_literal(text)
        note({"secret": secret})
        return secret

    def reveal(leaf: Any, _: str) -> Any:
        if not isinstance(leaf, str):
            return leaf
        whole = PLACEHOLDER.fullmatch(leaf)
        return secret_of(whole) if whole else PLACEHOLDER.sub(lambda match: str(secret_of(match)), leaf)

    return _with_leaves(value, reveal, "") if placeholders_in(value) else value


def placeholders_in(value: Any) -> list[str]:
    """The names of the keyring's entries that a value refers to."""
    with contextlib.suppress(RecursionError):
        texts = [leaf for leaf, _ in leaves(value) if isinstance(leaf, str)]
        return [name for text in texts for name in PLACEHOLDER.findall(text)]
    return []


def require_revealed(arguments: Mapping[str, Any]) -> None:
    for key, value in arguments.items():
        if placeholders_in(value):
            raise ConfigError(
                f"The env's argument {key} held a secret, which only the keyring of the user who gave it has. "
                f"Pass it again, as env_kwargs={{{key!r}: ...}} or --env-kwargs {key}=..."
            )


def leaves(value: Any, name: str = "") -> Iterator[tuple[Any, str]]:
    """Each value that is no container, with the name that it goes by."""
    if type(value) in (float, int, str):  # A long list would spend most of its time on the tests below.
        yield value, name
        return
    if isinstance(value, argparse.Namespace | types.SimpleNamespace) or dataclasses.is_dataclass(type(value)):
        value = getattr(value, "__dict__", {})
    if not isinstance(value, Mapping | Sequence | Set) or isinstance(value, str | bytes | bytearray | range):
        yield value, name
        return
    for part, own_name in _parts(value, name):
        yield from leaves(part, own_name)


def _parts(container: Any, name: str) -> Iterator[tuple[Any, str]]:
    """All that is under a name such as `credentials` goes by that name. In a list, `--token` names what follows."""
    if isinstance(container, Mapping):
        inherits = _SECRET_NAME.fullmatch(_spaced(name))
        yield from ((part, name if inherits else str(key)) for key, part in container.items())
        return
    for before, part in itertools.pairwise([None, *container]):
        is_flag = isinstance(before, str) and re.fullmatch(r"--[\w-]+", before)
        yield part, str(before) if is_flag else name


def _with_leaves(value: Any, change: Callable[[Any, str], Any], name: str) -> Any:
    if type(value) not in (dict, collections.OrderedDict, list, tuple, set, frozenset, collections.deque):
        return change(value, name)
    parts = [_with_leaves(part, change, own_name) for part, own_name in _parts(value, name)]
    if isinstance(value, collections.deque):
        return collections.deque(parts, value.maxlen)
    return type(value)(zip(value, parts, strict=True) if isinstance(value, dict) else parts)


def _secrets_in(value: Any, name: str) -> Iterator[Any]:
    for leaf, own_name in leaves(value, name):
        if isinstance(leaf, str):
            found = _secrets_in_text(leaf, own_name)
            yield from (one for one in found if one and not PLACEHOLDER.search(one))
        elif _is_secret_as_a_whole(leaf, own_name):
            yield leaf


def _is_secret_as_a_whole(leaf: Any, name: str) -> bool:
    if isinstance(leaf, bytes):
        return any(_secrets_in_text(leaf.decode("latin-1"), name))
    is_long_number = type(leaf) is int and 1000 <= leaf < 1 << 512  # As a flag reads password=123456.
    return is_long_number and bool(_SECRET_NAME.fullmatch(_spaced(name)))


def _secrets_in_text(text: str, name: str) -> Iterator[str]:
    if _is_secret(name, text):
        yield text
    for match in _MARKED.finditer(text):
        yield match[match.lastindex or 0]
    for own_name, part in _ASSIGNMENT.findall(text):  # As in a URL's query, or a connection string.
        if _is_secret(own_name, urllib.parse.unquote(part)) and not part.startswith("//"):
            yield part
    if "://" in text or "/" not in text:  # A path may well have a hash in it.
        yield from filter(_looks_random, _LONG_WORD.findall(text))


def _is_secret(name: str, text: str) -> bool:
    words = _spaced(name)
    if _AMBIGUOUS_NAME.fullmatch(words) and len(text) >= _SHORTEST_DISTINCT:
        is_name_of_a_part = words.endswith(" key") and _WORDS.fullmatch(text[:100])
        is_one_word = re.fullmatch(r"[a-z]{,14}", text)
        if not (is_name_of_a_part or is_one_word):
            return True
    return bool(_SECRET_NAME.fullmatch(words))


def _looks_random(word: str) -> bool:
    """Whether it changes between digits, small letters and capitals more often than names do."""
    runs = re.findall(r"\d+|[a-z]+|[A-Z]+", word)
    parts = re.split(r"[-_=]", word)
    has_long_mixed_part = any(len(part) >= 12 and len(re.findall(r"\d+", part)) >= 2 for part in parts)
    return has_long_mixed_part and len(runs) >= 0.3 * len(word)


def _spaced(name: str) -> str:
    """`X-Api-Key`, `apiKey` and `API_KEY` as words in small letters."""
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name[-200:])).lower()
