"""Masks free text: errors, tracebacks, logs, URLs and shell scripts."""

import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from cofcallbacks.masking.names import CERTAIN, Named, is_credential, named
from cofcallbacks.masking.shapes import Span, is_secret, shaped_spans

MASK = "***"

_NAME = re.compile(
    r"(?<![\w.-])(?P<name>[\w.-]+)"
    r"(?P<joint>(?P<quote>\\?['\"]\]?)?(?: (?:provided|given|is))?[ \t]*(?:=(?!=)|:(?![:=]))[ \t]*|[ \t]+(?:is )?)"
    r"(?:\\\r?\n[ \t]*)?"
)
_QUOTED = r"""[bfr]?"(?:\\.|[^"\\\n])*"?|[bfr]?'(?:\\.|[^'\\\n])*'?"""
# A comma or a closing bracket belongs to the value only where the value goes on after it.
_BARE = r"""(?:\\.|[^\s,;&'"`)\]}]|[`)\]}](?=[\w!@#$%^*+-])|,(?![\s'"]|[\w.-]{1,60}=|$))+"""
_VALUE = re.compile(
    rf"""\\"[^"\n]*"?|{_QUOTED}|\[[^\]]*\]?|\$?\{{[^}}]*\}}?|\$?\([^)\n]*\)?|(?:Bearer |Basic |Token )?{_BARE}"""
)
# The shell joins quoted and bare parts into one word. A quote or a bracket may also close the text around the word.
_JOINED = re.compile(rf"""(?:(?!['"]?[\s,)\]}}])(?:(?!['"]$)(?:{_QUOTED})|{_BARE}))*""", re.MULTILINE)
_TAKES_PAIRS = re.compile(r"(?:\bsetenv|\bENV|\bset -g?x| --(?:opts|options|cfg-options|set)\b.*) $")
_HEADER = re.compile(r"(?:proxy-|set-)?(?:authorization|cookie)", re.IGNORECASE)
_REST_OF_LINE = re.compile(r"[^\r\n'\"]+")
_NEXT_ARGUMENT = re.compile(rf"[ \t]+(?:\\\r?\n[ \t]*)?(?![-|<>#\\])({_QUOTED}|{_BARE})")
_YAML_ITEM = re.compile(r"\r?\n *- +([^\r\n]+)")
# None of these holds the joint of another name, so no text is scanned twice over.
_WORD = re.compile(r"[^\s,;&'\"=:()\[\]{}]+=*")
_WORD_OR_LIST = re.compile(rf"\[[^\[\]]*\]|b?\\?['\"]?{_WORD.pattern}")
# A traceback's line of source says where a value comes from, not what it is.
_CODE = re.compile(r"[a-z_]+(?:\.[a-z_]+)*(?:\[['\"a-z]|\(['\"a-z)])|(?:self|args|cfg|config|opt|os|settings)\.[a-z_]")
_VARIABLE = re.compile(r"token|password|[a-z]*_[a-z_]+")
_WORD_BEFORE = re.compile(r"[a-z] \Z|\{\Z")
# What an error says about a credential: `HF_TOKEN: not set`.
_COMPLAINT = re.compile(
    r"(?:access|cannot|could|expected|failed|field|input|invalid|is|missing|must|no|not|permission|please|should|the"
    r"|unable|unknown|you) [a-z]",
    re.IGNORECASE,
)
_LINE_START = re.compile(r"(?:\A|\n|  )\Z")
_DECIDING_CHARS = 200


def _kind(text: str, found: re.Match[str]) -> Named:
    """What the name says, in its place: `Unexpected token: x` is a sentence, and `token: x` a setting."""
    name, joint = found["name"], found["joint"]
    kind = named(name)
    if kind is Named.NEUTRAL or name.endswith(("Error", "Exception", "Warning")):
        return Named.NEUTRAL
    doubt, start = Named.MAYBE_KEY, found.start()
    if name.startswith("-"):
        return kind if joint.strip() in ("", "=") or found["quote"] else doubt
    if "=" not in joint and ":" not in joint:
        return kind if kind in CERTAIN and _TAKES_PAIRS.search(text, max(0, start - _DECIDING_CHARS), start) else doubt
    before = text[max(0, start - 4) : start].lower()
    # A password may be a sentence, and a key may not.
    if kind is Named.KEY and joint == ": " and _COMPLAINT.match(text, found.end()):
        return doubt
    if before == "api " and name in ("key", "token"):
        return Named.KEY
    in_a_sentence = ":" in joint and not found["quote"] and _WORD_BEFORE.search(before)
    is_variable = joint == " = " and not text.startswith(("'", '"'), found.end())
    if is_variable and kind not in CERTAIN and before.endswith(", "):  # `ph, pw = patchsize`
        return doubt
    return doubt if kind is Named.KEY and name.isalpha() and name.islower() and (in_a_sentence or is_variable) else kind


def _unquoted(value: str) -> str:
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" else value


def _certain_spans(text: str, found: re.Match[str], kind: Named) -> Iterator[Span]:
    name, start = found["name"], found.end()
    while item := _YAML_ITEM.match(text, start):
        if is_secret(_unquoted(item[1].strip()), kind, name):
            yield item.span(1)
        start = item.end()
    head = _VALUE.match(text, start, start + _DECIDING_CHARS)
    if not head or head[0].startswith("--"):
        return
    is_flag = name.startswith("-")
    if is_flag and head[0] == name.lstrip("-").replace("-", "_").upper():  # argparse's usage line
        return
    is_handed_on = text.startswith((",", ")"), head.end()) and _VARIABLE.fullmatch(head[0]) and is_credential(head[0])
    if not is_flag and not name.isupper() and (is_handed_on or _CODE.match(text, start, start + _DECIDING_CHARS)):
        return
    if not is_secret(_unquoted(head[0]), kind, name):
        return
    # In YAML a password may have spaces.
    is_yaml = kind is Named.PASSWORD and _LINE_START.search(text[max(0, found.start() - 2) : found.start()])
    is_line = ":" in found["joint"] and not found["quote"] and (is_yaml or _HEADER.fullmatch(name))
    end = ((_REST_OF_LINE if is_line else _VALUE).match(text, start) or _VALUE.match(text, start) or head).end()
    if not found["quote"]:
        end = (_JOINED.match(text, end) or head).end()
    yield start, end
    while is_flag and name.endswith("s") and found["joint"].isspace() and (more := _NEXT_ARGUMENT.match(text, end)):
        yield more.span(1)
        end = more.end()


def _doubtful_spans(text: str, found: re.Match[str], kind: Named) -> Iterator[Span]:
    if value := _WORD_OR_LIST.match(text, found.end()):
        for word in _WORD.finditer(text, *value.span()):
            if is_secret(word[0], kind, found["name"]):
                yield word.span()


def _named_spans(text: str) -> Iterator[Span]:
    done = 0
    for found in _NAME.finditer(text):
        if found.start() >= done and (kind := _kind(text, found)) is not Named.NEUTRAL:
            for span in (_certain_spans if kind in CERTAIN else _doubtful_spans)(text, found, kind):
                yield span
                done = span[1]


def _known_spans(text: str, secrets: Iterable[str]) -> Iterator[Span]:
    for secret in filter(None, secrets):
        # An error quotes a value as it is, by its repr, or inside a URL.
        for spelling in {secret, repr(secret)[1:-1], quote(secret, safe="", errors="replace")}:
            start = text.find(spelling)
            while start >= 0:
                yield start, start + len(spelling)
                start = text.find(spelling, start + len(spelling))


def secret_spans(text: str, name: str = "") -> list[Span]:
    return [*shaped_spans(text, name), *_named_spans(text)]


def masked(text: str, name: str, secrets: Iterable[str]) -> str:
    """All is found before anything is replaced, so that one secret inside another leaves no part of it."""
    pieces, done = [], 0
    for start, end in sorted([*secret_spans(text, name), *_known_spans(text, secrets)]):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def mask_text(text: str, secrets: Iterable[str] = ()) -> str:
    """Mask the given values, whatever has a secret's shape, and what follows a credential's name or flag."""
    return masked(text, "", secrets)
