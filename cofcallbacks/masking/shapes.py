"""What a value's own characters say about it.

No pattern may scan far, fail, and scan the same text again from its next start: errors can be megabytes long.
"""

import re
from collections.abc import Iterator

from cofcallbacks.masking.logins import password_spans
from cofcallbacks.masking.names import CERTAIN, Named, names_an_id, words
from cofcallbacks.masking.settings import FILE_ENDING, is_a_setting

Span = tuple[int, int]

# Prefixes that services put on their tokens so that they can be recognised. One starts a word, or follows an escape.
_ISSUED = re.compile(
    r"""(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2})|(?<=[\d\[]m))(?:
      (?:hf|api_org)_[A-Za-z0-9]{34}(?![A-Za-z0-9]) | hf_(?:oauth|jwt)_[\w.-]{20,}   # Hugging Face
    | sk-(?:proj|svcacct|admin|ant|or|lf)-[\w-]{16,} | sk-[A-Za-z0-9]{20,}          # OpenAI, Anthropic and others
    | gh[opsur]_[A-Za-z0-9]{30,} | github_pat_\w{30,} | gl(?:pat|ptt|dt|rt|cbt)-[\w.-]{20,}
    | wandb_v1_\w{30,} | local-[0-9a-f]{40}\b
    | eyJhcGlfYWRkcmVzcyI6[\w+/=]+                                                  # Neptune
    | (?:AKIA|ASIA)[A-Z0-9]{16}\b | LTAI[A-Za-z0-9]{20}\b                           # AWS, Alibaba
    | AIza[\w-]{35} | ya29\.[\w.-]{20,} | GOCSPX-[\w-]{20,}                         # Google
    | xox[abeoprs]-\d[\w-]{10,} | xapp-\d-[\w-]{10,}                                # Slack
    | (?:bot)?\d{8,12}:AA[\w-]{30,}                                                 # Telegram
    | (?:gsk_|r8_|npm_|pplx-|xai-|[rs]k_live_|[rs]k_test_)[A-Za-z0-9]{24,}
    | (?:nvapi-|dckr_pat_|pypi-Ag|hvs\.)[\w-]{24,} | dapi[0-9a-f]{32} | SG\.[\w-]{22}\.[\w-]{43}
    | (?<![\w-])eyJ[\w-]{10,}\.[\w-]{10,}\.[\w.-]*                                   # JSON Web Tokens
    )
    | -----BEGIN[A-Z ]{1,30}PRIVATE[A-Z ]{1,12}-----(?s:.*?)(?:-----END[A-Z ]{1,50}-----|\Z)
    """,
    re.VERBOSE | re.ASCII,
)
# In addresses, and in commands that log in. The last group that matched is the secret.
_BY_PLACE = re.compile(
    r"""https?://([^/\s'"]+)@
    | ://([^/:\s'"]*:[^/\s'"]+)@(?!sha256:)
    | ://([^/:\s'"]+:(?!\d+/)[^@\s'"]{1,200})@(?!sha256:)       # A password may have a slash, as a port has.
    | (?:[?&]sig|[?&-]signature)=([^&\s'"]+)
    | (?:hooks\.slack\.com/\w{1,20} | discord(?:app)?\.com/api(?:/v\d\d?)?/webhooks
         | webhook\.office\.com/\w{1,20} | /open-apis/bot/v2/hook | hc-ping\.com
         | ftqq\.com | api\.day\.app | maker\.ifttt\.com)/([^\s'"]+)
    | (?<!\S)(?:-u|--(?:proxy-)?user|--login|login(?==))[ =]['"]?[a-z][\w.@-]*:(?![$/])([^\s'"]+)
    | \blogin\b[^\n;|&]{0,100}?[ ]-p[ ]['"]?([^\s'"]+)
    | \becho[ ]['"]?([^\s'"|]+)['"]?[ ]?\|[^\n;|&]{0,40}\blogin\b
    """,
    re.VERBOSE | re.IGNORECASE,
)
# In a query these names have no other meaning, but `key` may name a file in a bucket.
_IN_QUERY = re.compile(r"""[?&](?:(?:app|rl|resource|send)?key|token|auth|pass|pw)=([^&#\s'"<>)]+)""", re.IGNORECASE)
_NAMES_A_FILE = re.compile(rf"{FILE_ENDING}\Z")
_URL = re.compile(r"https?://[^\s'\"]+")
_HOOK = re.compile(r"[/.](?:web)?hooks?(?:/|\.[\w.-]{1,60}/)")
# A word of its own: as a part of a path or of a C++ symbol, the same characters are no key.
_LONG_WORD = re.compile(r"(?<![^\s'\"=:,(\[])(?:[a-z]{2,8}[_-])?([A-Za-z0-9+/]{32,})={0,2}(?![^\s'\",;&)\]}])")
_LOOK_BACK_CHARS = 40
# 32 random characters have about 21 different letters. A molecule in SMILES or a strand of DNA has few.
_DIFFERENT_LETTERS_LEAST = 12

_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_PIECE = re.compile(r"[A-Za-z0-9]{12,}")
_DIGITS_INSIDE = re.compile(r"[A-Za-z]\d+(?=[A-Za-z])")
_SYLLABLE = re.compile(r"[a-z]{3,}")
_NOT_HEX_WORD = re.compile(r"(?![a-f]{4})[a-z]{4}")
_LOWER, _UPPER = re.compile(r"[a-z]"), re.compile(r"[A-Z]")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{20,}=*")
_MADE_UP = re.compile(r"(?=.*[A-Za-z])(?=.*[\d!@#$%^&*?:])\S{6,}")
_LONG_PLAIN_WORD = re.compile(r"[A-Za-z]{8,}")
# Nothing, a switch, a count, a stand-in such as `<HUB_TOKEN>`, or where the shell or Hydra is to look the value up.
_NO_VALUE = re.compile(
    r"(?i:|true|false|yes|no|on|off|none|null)|-?\d\d?|\*+|\[\]|\{\}|<[\w|/ -]+>"
    r"|\$[A-Z_][A-Z0-9_]*|\$\{[\w.]+(?::\w+)?\}|\$\((?:cat |<)[^()]+\)"
)
_FORMAT_FIELD = re.compile(r"\{[a-z_]{1,15}\}")
_PATH_STARTS = ("/", "~/", "./", "../", "$HOME/")


def _mixes_cases(word: str) -> bool:
    """As random letters do. In CamelCase most letters stand in runs of three or more small ones."""
    rarer_case = min(len(_LOWER.findall(word)), len(_UPPER.findall(word)))
    return rarer_case >= 0.15 * len(word) and sum(map(len, _SYLLABLE.findall(word))) < 0.55 * len(word)


def _is_jumbled(piece: str) -> bool:
    is_a_name = len(piece) < 20 and _NOT_HEX_WORD.search(piece)  # Such as `resnet50x4v2`.
    return (len(_DIGITS_INSIDE.findall(piece)) >= 2 and not is_a_name) or (len(piece) >= 16 and _mixes_cases(piece))


def looks_random(value: str) -> bool:
    """True of hashes too, so it counts only where a name has raised the question."""
    if _UUID.search(value) or (_BASE64.fullmatch(value) and _mixes_cases(value)):
        return True
    return any(map(_is_jumbled, _PIECE.findall(value)))


def _is_path(value: str) -> bool:
    """One in 64 of AWS's secret keys starts with a slash too."""
    if not value.startswith(_PATH_STARTS):
        return False
    return not (_BASE64.fullmatch(value) and _UPPER.search(value) and looks_random(value))


def _is_made_up(value: str, name: str) -> bool:
    """A bare word counts only after `pw`: after `pass` or `auth` it names a method."""
    return bool(_MADE_UP.fullmatch(value) or (words(name).endswith("pw") and _LONG_PLAIN_WORD.fullmatch(value)))


def _is_random_word(word: str) -> bool:
    # `eyJ` opens any JSON in base64, such as the settings that DeepSpeed's launcher passes on.
    letters = sum(map(str.isalpha, set(word)))
    return letters >= _DIFFERENT_LETTERS_LEAST and _mixes_cases(word) and not word.startswith("eyJ")


def is_secret(value: str, kind: Named, name: str) -> bool:
    """Whether the whole of a value is a secret, given what its name says."""
    if kind is Named.NEUTRAL or _NO_VALUE.fullmatch(value):
        return False
    # A key's file is no secret. PWD is the shell's folder, and a password in a connection string.
    if (kind is not Named.PASSWORD or name.lower().endswith("pwd")) and _is_path(value):
        return False
    # A password in a connection string may stand in braces.
    if kind is not Named.PASSWORD and _FORMAT_FIELD.fullmatch(value):
        return False
    if is_a_setting(value, kind, name) and not looks_random(value):
        return False
    if kind in CERTAIN:
        return True
    if len(value.split(maxsplit=1)) > 1 or "://" in value:
        return False
    return looks_random(value) or (kind is Named.MAYBE_PASSWORD and _is_made_up(value, name))


def shaped_spans(text: str, name: str = "") -> Iterator[Span]:
    """Where the text holds a secret that needs no name to be known. `name` is that of the whole text."""
    for found in _ISSUED.finditer(text):
        yield found.span()
    for found in _BY_PLACE.finditer(text):
        if not _NO_VALUE.fullmatch(found[found.lastindex or 0].rpartition(":")[2] or "x"):
            yield found.span(found.lastindex or 0)
    for found in _IN_QUERY.finditer(text):
        if not any(kept.fullmatch(found[1]) for kept in (_NO_VALUE, _FORMAT_FIELD)) and not _NAMES_A_FILE.search(
            found[1]
        ):
            yield found.span(1)
    for start, end in password_spans(text, name):
        if not _NO_VALUE.fullmatch(text, start, end):
            yield start, end
    for url in _URL.finditer(text):
        if (hook := _HOOK.search(url[0])) and looks_random(url[0][hook.end() :]):
            yield url.start() + hook.end(), url.end()
    for found in _LONG_WORD.finditer(text):
        before = text[max(0, found.start() - _LOOK_BACK_CHARS) : found.start()] or name
        if _is_random_word(found[1]) and not names_an_id(before):
            yield found.span()
