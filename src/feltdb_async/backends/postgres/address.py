"""Parses a store's URL. It may contain a password, so no error message quotes any part of it."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Final
from urllib.parse import quote, unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from feltdb_async.errors import InvalidRequestError

_URL_FORM: Final = "postgresql://user:password@host:5432/database?store=name"
# With its prefix, a name fits the 63 bytes at which the server cuts identifiers.
_STORE_NAME: Final = re.compile(r"[A-Za-z0-9_-]{1,56}")


@dataclass(frozen=True, slots=True)
class Address:
    store: str
    location: str
    parameters: dict[str, str] = field(repr=False)
    """The connection parameters for libpq."""


def parse_address(url: object) -> Address:
    scheme, _, rest = url.partition("://") if isinstance(url, str) else ("", "", "")
    if scheme.lower() not in ("postgresql", "postgres") or "\x00" in rest:
        raise InvalidRequestError(f"Postgres needs a URL such as {_URL_FORM}.")
    # Otherwise a part of the password would be parsed as the host or the database, and be shown as such.
    if re.search(r"[@/?].*@", rest, re.DOTALL):
        raise InvalidRequestError("Percent-encode the URL's user, password and options: @ is %40, / is %2F, ? is %3F.")
    server, _, query = rest.partition("?")
    options = [option for option in query.split("&") if option]
    stores = [unquote(option.removeprefix("store=")) for option in options if option.startswith("store=")]
    store = stores[0] if stores else "default"
    if len(stores) > 1 or not _STORE_NAME.fullmatch(store):
        raise InvalidRequestError('The URL may name one store, with 1 to 56 ASCII letters, digits, "_" and "-".')
    libpq_options = "&".join(option for option in options if not option.startswith("store="))
    parameters = _parse_libpq_url(f"postgresql://{server}?{libpq_options}")
    if parameters is None or not re.fullmatch(r"[0-9,]*", parameters.get("port", "")):
        raise InvalidRequestError(f"The URL is malformed, or has an option that libpq does not know. Use {_URL_FORM}.")
    return Address(store, _format_location(parameters, store), parameters)


def _parse_libpq_url(url: str) -> dict[str, str] | None:
    # libpq's error message quotes the URL, so it must not become a cause or a context.
    with suppress(psycopg.Error, UnicodeError):
        return {name: str(value) for name, value in conninfo_to_dict(url).items()}
    return None


def _format_location(parameters: dict[str, str], store: str) -> str:
    user, host, port, database = (quote(parameters.get(name, ""), ",") for name in ("user", "host", "port", "dbname"))
    return f"postgresql://{user and user + '@'}{host}{port and ':' + port}/{database}?store={store}"
