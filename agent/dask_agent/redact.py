"""Telling secrets from ordinary settings, and keeping them out of sight."""

import re

HIDDEN = "<hidden>"

# Patterns stay uncompiled until used: most starts never need them.
_SECRET_NAME = (
    r"(?i)(?:^|[^a-z])(?:tokens?|secrets?|credentials?|passphrase|authorization|pwd|sas|"
    r"connection.?string|(?:api|access|account|private|secret|storage).?key)(?:$|[^a-z])"
    r"|passw(?:or)?d|[a-z](?:token|secret)$|(?:^|[_.-])(?:key|pass)$"
)
_SECRET_TEXT = (
    r"(?s)-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----.*?(?:-----END [A-Z ]{0,30}-----|$)"
    r"|(?<=://)[^/\s]+(?=@)"
    r"|(?i:(?<=[?&;])[\w-]{0,30}(?:token|sig|signature|key|password|secret|credential)=[^&;\s]+)"
)


def redact(text: str) -> str:
    """Hide private keys, and credentials in URLs."""
    return re.sub(_SECRET_TEXT, HIDDEN, text)


def is_secret(name: str, value: object) -> bool:
    """Whether the setting or variable `name` holds a secret. A path to a key is not one."""
    if isinstance(value, dict):
        return any(is_secret(str(key), item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return any(is_secret(name, item) for item in value)
    if value is None or isinstance(value, bool):
        return False
    text = str(value)
    if redact(text) != text:
        return True
    if re.search(r"(?i)tls[._-]+(\w+[._-]+)?key$", name):
        return False
    return re.search(_SECRET_NAME, name) is not None


def shown(name: str, value: object) -> object:
    return HIDDEN if is_secret(name, value) else value
