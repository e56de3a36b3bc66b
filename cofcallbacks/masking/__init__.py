"""Keeps credentials out of everything that is stored or shown. docs/secrets.md has the rules."""

from cofcallbacks.masking.known import known_secrets
from cofcallbacks.masking.names import is_credential
from cofcallbacks.masking.text import MASK, mask_text
from cofcallbacks.masking.values import mask, mask_command

__all__ = ["MASK", "is_credential", "known_secrets", "mask", "mask_command", "mask_text"]
