"""The options that hosts put in a URL for other clients, in the words of our drivers."""

import json
from contextlib import suppress

import sqlalchemy as sa

from scheduler.errors import ConfigurationError

# From weakest to strictest: PostgreSQL's word, and MySQL's.
_TLS_MODES = {
    "disable": "DISABLED",
    "allow": "PREFERRED",
    "prefer": "PREFERRED",
    "require": "REQUIRED",
    "verify-ca": "VERIFY_CA",
    "verify-full": "VERIFY_IDENTITY",
}
_YES, NO = ("true", "1", "yes", "on"), ("false", "0", "no", "off")
_MODES = {word: mode for mode, other in _TLS_MODES.items() for word in (mode, other.lower().replace("_", "-"))}
_SWITCH = _MODES | dict.fromkeys(_YES, "require") | dict.fromkeys(NO, "disable")
# Each option that is about TLS, with the mode that each of its values asks for.
_TLS_OPTIONS = {
    "sslmode": _SWITCH | {"no-verify": "require"},
    "ssl": _SWITCH,
    "usessl": _SWITCH,
    "tls": _SWITCH | dict.fromkeys(_YES, "verify-full") | {"skip-verify": "require"},  # Go's drivers verify.
    "sslaccept": {"strict": "verify-full", "accept-invalid-certs": "require"},
    # PyMySQL would take the text "false" for true.
    "ssldisabled": dict.fromkeys(_YES, "disable") | dict.fromkeys(NO, "prefer"),
}
_CA_OPTIONS = ("sslca", "sslrootcert")
# About another client's pool and statements. We reconnect, detect a pooler and prepare statements by ourselves.
_IGNORED = ("reconnect", "autoreconnect", "pgbouncer", "supa", "pool", "pooltimeout", "connectionlimit")
_IGNORED_ON_POSTGRESQL = ("preparethreshold", "statementcachesize")

NO_TLS = "the database URL asks for TLS, which the server does not offer: enable it there, or write ssl-mode=DISABLED"


def translate_options(url: sa.URL) -> sa.URL:
    """Any other option is left for the driver to take or refuse."""
    is_postgresql = url.get_backend_name() == "postgresql"
    mode_option, ca_option = ("sslmode", "sslrootcert") if is_postgresql else ("ssl_mode", "ssl_ca")
    query, modes = {}, []
    for option, values in url.normalized_query.items():
        plain = option.lower().replace("-", "").replace("_", "")
        if plain in _TLS_OPTIONS:
            modes += [_tls_mode(option, value, _TLS_OPTIONS[plain], is_postgresql) for value in values]
        elif plain in ("schema", "currentschema") and is_postgresql:
            if values != ("public",):
                raise ConfigurationError(f"in the database URL, write options=-csearch_path=NAME in place of {option}=")
        elif plain not in _IGNORED and not (is_postgresql and plain in _IGNORED_ON_POSTGRESQL):
            query[ca_option if plain in _CA_OPTIONS else option] = url.query[option]
    if modes:
        mode = max(modes, key=list(_TLS_MODES).index)
        query[mode_option] = mode if is_postgresql else _TLS_MODES[mode]
    return url.set(query=query)


def tls_advice(is_postgresql: bool) -> str:
    if is_postgresql:
        return "sslmode=require, or sslmode=verify-full&sslrootcert=FILE"
    return "ssl-mode=REQUIRED, or ssl-mode=VERIFY_IDENTITY&ssl-ca=FILE"


def _tls_mode(option: str, value: str, modes: dict[str, str], is_postgresql: bool) -> str:
    if mode := modes.get(value.strip().lower().replace("_", "-")):
        return mode
    with suppress(ValueError):  # Node's drivers take JSON.
        for verify, mode in ((True, "verify-full"), (False, "require")):
            if json.loads(value) == {"rejectUnauthorized": verify}:
                return mode
    raise ConfigurationError(
        f"the value of {option}= in the database URL is unknown: write {tls_advice(is_postgresql)}"
    )
