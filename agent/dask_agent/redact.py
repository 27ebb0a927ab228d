"""Telling secrets from ordinary settings, and keeping them out of sight.

Patterns stay uncompiled until used. Each takes linear time, since tasks' output passes through
them: a repeat is bounded, or cannot fail once begun, or stops where the next try would start.
"""

import re

HIDDEN = "<hidden>"

# How the name of a secret ends, however its words are joined.
_ENDING = (
    r"(?:passw(?:or)?d|passphrase|secret|token|authorization|"
    r"(?:api|access|account|auth|private|secret|storage|encryption)[ _-]?key)"
)
_SECRET_NAME = (
    rf"(?i){_ENDING}$|passw(?:or)?d|(?:^|[_.-])(?:key|pass|pw|auth)$"
    rf"|(?<![a-z])(?:{_ENDING}s?|credentials?|creds|cookies?|jwt|pwd|sas|connection.?string)"
    r"(?![a-z])"
)
_TLS_KEY_NAME = r"(?i)tls[._-]{1,2}(?:[a-z]{1,20}[._-]{1,2})?key$"

# Which `run` puts in its command's config. It is not hidden in text, since its owner is told it.
CLOSED_DASHBOARD = r"/[\w-]{32}/status$"

_QUOTED = r"""<hidden>|"[^"\n]*(?:(?<=\\)"[^"\n]*)*"?|'[^'\n]*'?|\{[^}\n]*\}?"""
# What comes before a secret and stays, and the secret. Neither may have a capturing group.
_SECRETS_IN_TEXT = (
    ("", r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY(?s:.*?)(?:-----END [A-Z ]{0,30}-----|\Z)"),
    # A password in a URL may hold a slash, but example.org:8443/repo@main has no password.
    ("://", r"""(?![\w-]{1,63}\.[\w.-]{1,255}:\d{1,5}/)[\w.%+@-]{0,255}:"""
            r"""(?:(?!://)[^\s"']){1,4096}(?=@)"""),
    ("://", r"[^/\s]+(?=@)"),
    (r"[?&;][\w-]{0,30}(?:token|sig|signature|key|secret|credential)=", r"[^&;\s]+"),
    (rf"(?:{_ENDING}=|\bpwd=(?!/))", rf"{_QUOTED}|[^&;\s]+"),  # PWD=/ is the shell's
    (rf"{_ENDING} {{1,20}}= {{0,20}}", rf"{_QUOTED}|(?![\w.]{{1,99}}[(\[])\S+"),  # but not code
    (rf"""(?<!/){_ENDING}(?:["']: ?|: )""", rf"{_QUOTED}|[^;\n]+"),  # but not a file's name
    (rf"--[\w-]{{0,30}}{_ENDING} ", rf"{_QUOTED}|[^\s-]\S*"),
    (r"\bbearer ", r"[\w.~+/=-]{16,}"),
    (r"hooks\.slack\.com/services/", r"[\w/]+"),
    (r"(?<![\w-])", r"(?-i:eyJ[\w-]+\.eyJ[\w-]+\.[\w-]*|(?:gh[opsu]|hf)_[A-Za-z\d]{30,})"),
)  # fmt: skip
# Every match above has one of these. Most text has none, and is spared the compiling.
_CLUES = (
    "@", "key", "token", "secret", "pass", "pwd", "sig", "credential", "authorization", "bearer",
    "slack", "eyj", "hf_", "gho_", "ghp_", "ghs_", "ghu_",
)  # fmt: skip


def redact(text: str) -> str:
    """Hide private keys, and credentials in URLs, connection strings and quoted lines of files."""
    lower = text.lower()
    if not any(clue in lower for clue in _CLUES):
        return text
    pattern = "|".join(f"({before})(?:{secret})" for before, secret in _SECRETS_IN_TEXT)
    return re.sub(pattern, lambda found: found[found.lastindex or 0] + HIDDEN, text, flags=re.I)


def is_secret(name: str, value: object) -> bool:
    """Whether the setting or variable `name` holds a secret. A path to a key is not one."""
    if isinstance(value, dict):
        if is_secret(str(value.get("name")), value.get("value")):  # as Kubernetes lists variables
            return True
        return any(is_secret(f"{name}.{key}", item) for key, item in value.items())
    if isinstance(value, list | tuple):
        command_line = " ".join(item for item in value if isinstance(item, str))
        return redact(command_line) != command_line or any(is_secret(name, one) for one in value)
    if value is None or isinstance(value, bool):
        return False
    text = str(value)
    if redact(text) != text or re.search(CLOSED_DASHBOARD, text):
        return True
    words = re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", name)
    return not re.search(_TLS_KEY_NAME, words) and re.search(_SECRET_NAME, words) is not None


def shown(name: str, value: object) -> object:
    return HIDDEN if is_secret(name, value) else value
