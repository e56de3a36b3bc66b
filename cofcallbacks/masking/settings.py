"""Values that are plainly settings, though their name could be a credential's: `token: cls`, `message_secret: 256`.

People choose weak secrets too, so a word is a setting only if it is listed here.
"""

import re

from cofcallbacks.masking.names import Named, words

FILE_ENDING = r"\.(?:bin|cfg|ckpt|conf|csv|env|ini|jsonl?|key|parquet|pem|pkl|pth?|py|safetensors|toml|txt|ya?ml)"
_FILE = re.compile(rf"[\w./-]+{FILE_ENDING}")

_TERM = (
    "all|attention|attn|auto|average|avg|backward|balanced|bos|both|bpe|bwd|byte|char|class|cls|concat|default|dist|end"
    "|eos|eot|eval|first|forward|full|fwd|gap|global|last|learnable|learned|mask|max|mean|min|pad|patch|pool|pooled"
    "|pooler|random|reg|register|second|sep|single|start|subword|sum|train|uniform|unk|weighted|word|zeros?"
)
_TERMS = re.compile(rf"(?:{_TERM})(?:[_+-](?:{_TERM}|tokens?|\d\d?))*", re.IGNORECASE)
_SPECIAL_TOKEN = re.compile(r"<[|/]?[\w.]+\|?>")
_SIZE = re.compile(r"-?\d{1,3}(?:\.\d+)?|\d{1,4}00|1024|2048|4096|8192")
_TOKEN_COUNT = re.compile(r"\d{1,6}|\d+000|\d{1,4}(?:\.\d+)?(?:[kmbt]|e\+?\d\d?)", re.IGNORECASE)
_MEASURE = re.compile(r"[\d.:_-]+(?:[km]?hz|ms|db)", re.IGNORECASE)
_PLAIN_WORDS = re.compile(r"[a-z]{1,15}(?:[/_.-][a-z]{1,15})*/?")
_ITEM = re.compile(r"[^\s,'\"\[\]]+")
_LIST_CHARS_MOST = 500

_TWO_MEANINGS = re.compile(r"token|pass|pw|auth")
_COUNTS_TOKENS = re.compile(r"token|.* tokens")
# `--use_hf_token data/train`: what follows a switch is another argument. An issued token is never plain words.
_SWITCH = re.compile(r"(?:enable|require|use|with) .*token")


def _is_item_a_setting(item: str, kind: Named, name: str) -> bool:
    if _TWO_MEANINGS.fullmatch(name) and any(shape.fullmatch(item) for shape in (_SIZE, _TERMS, _SPECIAL_TOKEN)):
        return True
    if kind is not Named.KEY:
        return kind is Named.MAYBE_PASSWORD and bool(_MEASURE.fullmatch(item))
    return bool(
        _SIZE.fullmatch(item)
        or _FILE.fullmatch(item)
        or (_COUNTS_TOKENS.fullmatch(name) and _TOKEN_COUNT.fullmatch(item))
        or (_SWITCH.fullmatch(name) and _PLAIN_WORDS.fullmatch(item))
    )


def is_a_setting(value: str, kind: Named, name: str) -> bool:
    """A list is one if each of its items is."""
    if len(value) > _LIST_CHARS_MOST:
        return False
    items, last_name = _ITEM.findall(value), words(name.rpartition(".")[2])
    return bool(items) and all(_is_item_a_setting(item, kind, last_name) for item in items)
