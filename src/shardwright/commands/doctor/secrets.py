"""Takes tokens, keys and passwords out of text that will be posted in public."""

from __future__ import annotations

import re
from collections.abc import Mapping

REMOVED = "<removed>"

# The name must end in one of these, so that `tokenizer`, `max_new_tokens` and `keep_keys` stay.
_NAME = (
    r"(?:token|secret|passw(?:or)?d|passphrase|pwd|credentials?|authorization|cookie|webhook(?:[_-]?url)?"
    r"|connection[_-]?string|api[_-]?key|[_.-]key(?:[_-]id)?|[_.-](?:pass|auth|pat|dsn)|(?:access|secret|account)key)"
)
_HARMLESS = re.compile(r"(?:^|[\W_])(?:(?:eos|bos|pad|unk|sep|cls|mask|per)[_-]token|oldpwd)$|^pwd$", re.IGNORECASE)
_VALUE = r"""(?:(?:Bearer|Basic|token) +)?(?:\\?"[^"\n]*"|'[^'\n]*'|[^\s"']+)"""
_NAMED = re.compile(
    rf"""(?<![\w.-])(?P<name>[\w.-]{{0,80}}?{_NAME})(?:\\?["']?[ \t]*[=:][ \t]*)(?P<value>{_VALUE})"""
    rf"""|(?<![\w-])(?P<flag>--[\w.-]{{0,80}}?(?:{_NAME}|key))["']?,?(?:[ \t]|\\\n)+(?!--)(?P<word>{_VALUE})""",
    re.IGNORECASE,
)
_SHAPES = re.compile(
    r"""-----BEGIN[ A-Z]*PRIVATE\ KEY-----[\s\S]*?(?:-----END[ A-Z]*PRIVATE\ KEY-----|\Z)
    |(?<![^\n])(?:[\w+/=]{1,80}\n){1,60}-----END[ A-Z]*PRIVATE\ KEY-----
    |\b(?:hf_|api_org_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abprs]-|wandb_v1_|nvapi-|AIza|dapi)
        (?=[\w-]{0,200}[A-Z\d]|[a-z]{30})[\w-]{16,}
    |\b(?:AKIA|ASIA)[A-Z0-9]{16}\b
    |\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*
    |\b[0-9a-f]{40}\b
    |(?<=://)[^\s/@]+(?=@)
    |(?<=[Bb]earer\ )[\w.~+/=-]{8,}
    |(?<=hooks\.slack\.com/)\S+
    |(?:(?<=[?&]sig=)|(?<=[?&]key=)|(?<=Signature=))[^\s&"']+""",
    re.VERBOSE,
)
_LOGIN = re.compile(r"(\bwandb +login +(?:--\S+ +)*|\blogin\b[^\n]{0,200}? -p +|\bsshpass +-p *)(?!-)\S+")


def redact(texts: list[str], environ: Mapping[str, str]) -> list[str]:
    """By name, by shape and by value: what is a secret in `environ` or in one text goes wherever it stands."""
    known = {
        value for name, value in environ.items() if re.search(f"{_NAME}$", name, re.I) and not _HARMLESS.search(name)
    }
    known |= {value for text in texts for match in _NAMED.finditer(text) if (value := _secret(match))}
    # A short or plain word would take innocent text with it.
    values = [value for value in known if len(value) >= (12 if value.isalpha() and value.islower() else 6)]
    return [_redact(text, sorted(values, key=len, reverse=True)) for text in texts]


def _redact(text: str, values: list[str]) -> str:
    text = _NAMED.sub(_without_value, _SHAPES.sub(REMOVED, text))
    text = _LOGIN.sub(rf"\1{REMOVED}", text)
    for value in values:
        text = text.replace(value, REMOVED)
    return text


def _secret(match: re.Match[str]) -> str | None:
    """The value, unless it is a switch or names a variable."""
    value = (match["value"] or match["word"]).rstrip(",;").strip("\\\"'")
    plain = value.lower() in ("", "true", "false", "none", "null", "auto") or re.fullmatch(r"\$\{?\w+\}?", value)
    return None if plain or _HARMLESS.search(match["name"] or match["flag"]) else value


def _without_value(match: re.Match[str]) -> str:
    value = _secret(match)
    start = match.start("value" if match["value"] else "word") - match.start()
    return match[0] if value is None else match[0][:start] + match[0][start:].replace(value, REMOVED, 1)
