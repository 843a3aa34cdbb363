"""Features that need packages beyond the base install."""

from collections.abc import Iterator
from contextlib import contextmanager

from feltdb_async.errors import ContractUnsupportedError


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn an `ImportError` in the block into a `ContractUnsupportedError` that names `feature` and `extra`."""
    try:
        yield
    except ImportError as error:
        raise ContractUnsupportedError(
            f"{feature} needs {error.name or 'a package that is missing'}. Install the `{extra}` extra: "
            f'pip install "feltdb-async[{extra}]".'
        ) from error
