"""What a name says about its value."""

import enum
import functools
import re


class Named(enum.Enum):
    NEUTRAL = enum.auto()
    # `d_key`, `class_token`, `my_key`: only the value can tell.
    MAYBE_KEY = enum.auto()
    # `nas_pass`, `creds`: the same, but a person may have made the value up.
    MAYBE_PASSWORD = enum.auto()
    KEY = enum.auto()
    PASSWORD = enum.auto()


CERTAIN = (Named.KEY, Named.PASSWORD)

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_NAME_CHARS_MOST = 100

_SERVICES = (
    "anthropic|aws|azure|clearml|cohere|comet|databricks|deepseek|discord|gcp|gemini|gh|github|gitlab|google|groq|hf"
    "|hub|huggingface|kaggle|mistral|mlflow|neptune|ngc|openai|openrouter|slack|swanlab|telegram|wandb"
)
_OPENS = (
    "access|account|admin|api|app|auth|bearer|deploy|encryption|license|master|oauth|private|refresh|sas"
    "|secret|security|service|signing|ssh|subscription"
)
_HAS_LOGIN = "admin|db|ftp|login|mail|mongo|mysql|pg|postgres|proxy|redis|root|smtp|sql|ssh|user"
# Filters, and passes over data.
_KIND_OF_PASS = (
    "back|backward|band|bwd|coarse|decode|decoder|decoding|double|draft|encoder|eval|final|fine|first|forward|fwd"
    "|high|low|multi|refine|render|rescore|rescoring|second|single|third|train|two|warmup"
)
# Any other word after a credential's name says something about it: `password_file`, `secret_len`, `api_key_env`.
_WHICH_ONE = rf"(?: (?:{_SERVICES}|b|dev|header|id|new|old|prod|read|str|string|test|value|write))*"

# Each is searched for in a name's words, joined by spaces. The first that is found decides.
_RULES = [
    (kind, re.compile(pattern))
    for kind, pattern in (
        (Named.NEUTRAL, r"\b(cache|hash|idempotency|partition|primary|prng|public|rng|sort) keys?$"),
        (Named.MAYBE_KEY, r"^(has|is|max|min|n|no|num) .*(key|token|secret|pass|auth)"),
        (Named.PASSWORD, rf"(pass(words?|wd|phrase)|\b(pwd|({_HAS_LOGIN}) ?(pass|pwd?))){_WHICH_ONE}$"),
        (Named.KEY, rf"(\b({_SERVICES}|{_OPENS}) ?(key|token)s?|secrets?|credentials?|api ?keys?){_WHICH_ONE}$"),
        (Named.KEY, rf"\b(({_SERVICES}) pat|session token|(basic|proxy) auth|authorization|cookies?|webhook( url)?)$"),
        (Named.MAYBE_KEY, rf"\b({_KIND_OF_PASS}) pass$"),
        (Named.MAYBE_PASSWORD, r"pass(word|wd|phrase)|\b(pass|pw|pwd|auth|creds)$"),
        (Named.MAYBE_KEY, r"(key|token)s?\b|secret|credential|\b(auth|bearer|jwt|(re)?login|pat)\b"),
        (Named.MAYBE_KEY, rf"\b({_SERVICES})$"),
    )
]
# These are a credential's name only where no other word qualifies them.
_ALONE = {"token": Named.KEY, "auth": Named.KEY, "pass": Named.PASSWORD}
_DIGEST = re.compile(
    r"\b(checksum|cid|commit|digest|etag|fingerprint|g?drive|hash|ids?|md|revision|sha|uuid|version"
    r"|(exp|experiment|job|model|project|run) name)$"
)


def words(name: str) -> str:
    return " ".join(_WORD.findall(name[-_NAME_CHARS_MOST:])).lower()


@functools.lru_cache(maxsize=4096)
def _named(name: str) -> Named:
    if alone := _ALONE.get(words(name.rpartition(".")[2])):
        return alone
    spaced = words(name)
    return next((kind for kind, pattern in _RULES if pattern.search(spaced)), Named.NEUTRAL)


def named(name: str) -> Named:
    return _named(name[-_NAME_CHARS_MOST:])


def is_credential(name: str) -> bool:
    """Whether the name alone settles it. To ask about a value too, see whether `mask(value, name)` changes it."""
    return named(name) in CERTAIN


def names_an_id(name: str) -> bool:
    """`file_id`, `sha256`, `run_name`: the value may well look random."""
    return bool(_DIGEST.search(words(name)))
