"""The entry point for `http://` and `https://`."""

import ssl
from typing import TYPE_CHECKING

from feltdb_async.core.encoding.times import Duration, to_duration_us
from feltdb_async.errors import AuthenticationRequiredError, InvalidRequestError
from feltdb_async.extras import require_extra

if TYPE_CHECKING:
    from feltdb_async.http.client.remote_store import HttpConnector


def from_url(
    url: str, token: str | None = None, timeout: Duration = 30, retries: int = 8, verify: ssl.SSLContext | bool = True
) -> HttpConnector:
    """Return the connector for a server. It does not connect yet.

    Args:
        url: The server's URL, as `http(s)://host[:port][/path]`.
        token: The token of an API key.
        timeout: How long one attempt may wait to connect, to send, or for the response.
        retries: How many times a request without a response is resent. The default spans about seven seconds.
        verify: An `ssl.SSLContext` that trusts a private certificate, or whether to verify the certificate.

    Raises:
        AuthenticationRequiredError: `token` is missing, or is not printable ASCII.
        InvalidRequestError: `timeout` or `retries` is invalid.
    """
    with require_extra("remote", "The remote client"):
        from feltdb_async.http.client.remote_store import HttpConnector
    token = token.strip() if isinstance(token, str) else ""
    if not token or not token.isascii() or not token.isprintable():
        raise AuthenticationRequiredError(
            "token is missing or is not printable ASCII. Pass it as open_db(url, token=...)."
        )
    if type(retries) is not int or retries < 0:
        raise InvalidRequestError(f"retries must be a non-negative integer, not {retries!r}.")
    return HttpConnector(url, token, to_duration_us(timeout, "timeout") / 1_000_000, retries, verify)
