"""Short ids that are easy to read out and to type."""

import secrets

_LETTERS = "0123456789abcdefghjkmnpqrstvwxyz"


def new_id() -> str:
    return "".join(secrets.choice(_LETTERS) for _ in range(12))
