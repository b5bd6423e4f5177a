"""Hides secrets in whatever is shown: listings, errors, results and logs."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from os.path import commonprefix
from typing import Any
from urllib.parse import unquote

from muster.wire.fields import field_at, with_field
from muster.wire.secret_values import ISSUED_TOKEN, is_plain, is_secret_option, is_secret_variable, looks_random

HIDDEN = "***"

_URL = re.compile(r"(?<!s3://)(?<!job://)(?<!file://)(?<!upload://)(?<=://)[^\s<>\"]+")  # those four name files
_WHOLE_URL = re.compile(r"(?i)\s*https?://(.+)", re.DOTALL)
# Its second form is for a password with a bare /, ? or #.
_LOGIN = re.compile(r"[^/?#]+(?=@)|[^/?#:\[]*:(?!\d+[/?#])[^@]+(?=@)")
_ORIGIN = re.compile(r"(?i)(https?://)(?:[^/?#]*@)?([^/?#]*)")
_SCHEME_WITH_USERS = re.compile(r"(?i)(?:postgres(?:ql)?|mysql|ssh)(?:\+\w+)?://$")
_SESSION = re.compile(r"(?i)(?<=;jsessionid=)[^/;]+")
_QUERY_PART = re.compile(r"(?<=[?&;#])([^?&;#=]*=)?([^?&;#]+)")
_SECRET_QUERY_NAME = re.compile(r"(?i)sig|token|key|secret|pass|pwd|auth(?!or=)|cred|mac|session|jwt|code")
_LONGEST_PLAIN_VALUE = 15  # a longer one may be a signature under any name
_SHORTEST_LITERAL = 6  # hiding every "1" or "true" would make a log useless
_MAY_BE_CUT = 1000  # no shorter text is, unless it has an ellipsis
_MAY_HOLD_SECRET = re.compile(r"[@?#;]|mst_")
_AUTH_SCHEME = re.compile(r"(?i)^(basic|bearer|token) ")
_SECRET_VARIABLE = re.compile(r"(TOKEN|SECRET|PASSWORD|SECRET_ACCESS_KEY|API_KEY)$")
_MUSTER_TOKEN = re.compile(r"mst_[\w-]{43}")
_FIELD_NAME = re.compile(r"[a-z_]+\d*")

_FREE_FORM_PARAMS = ("args", "kwargs", "model_args", "task_args", "pip", "endpoint")
_MOST_REPEATED = 200  # each costs a pass over the arguments
_FLAG = re.compile(r"--[\w.-]+(?==|$)|-[A-Za-z][A-Za-z_-]*(?==|$)")
_OVERRIDE = re.compile(r"[-+~]*+([\w./@-]++)=(.*)", re.DOTALL)
_INNER_NAME = re.compile(r"""(?<![\w./-])(?:(--[\w.-]++) ++(?!-)|([\w.-]++)["']? *+[=:](?!=|//) *+)""")
_SECRET_HINT = re.compile(r"(?i)token|key|secret|pass|pw|auth|cred|cookie|bearer|jwt|sig")
_INNER_VALUE = re.compile(r"""(?i)"([^"]*)"|'([^']*)'|((?:(?:basic|bearer|token) )?[^\s"',;&{}]+)""")


def redact(text: str) -> str:
    """Return the text without Muster's tokens, and without the passwords and signatures of its URLs."""
    return _hide_in_text(text, [])


def redact_uri(text: str) -> str:
    """Redact a text that may be one URL, which a space then does not end."""
    return _hide_in_uri(text, [])


def redact_json(request: Any) -> Any:
    """Return a job's request as it may be shown."""
    return _RequestSecrets(request).shown


def secrets_in(request: Any, *, only_sure: bool = False) -> Iterator[str]:
    """Yield the secrets of a job's request, or of some URLs, so that they can be hidden elsewhere too.

    Those from URLs come last, since there may be thousands. `only_sure` leaves out the variables that may be settings.
    """
    found = _RequestSecrets(request, only_sure=only_sure)
    yield from dict.fromkeys([*found.named, *found.in_urls])


def secrets_among(variables: Mapping[str, str]) -> list[str]:
    """Return the secrets in a process's environment."""
    named = [value for name, value in variables.items() if _SECRET_VARIABLE.search(name)]
    return [*named, *secrets_in(list(variables.values()))]


class Redactor:
    """Redacts texts as `redact` does, and also hides known secrets wherever they stand."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets: list[str] = []
        self.learn(secrets)

    def learn(self, secrets: Iterable[str]) -> None:
        lines = {line for secret in secrets for line in secret.splitlines() if len(line) >= _SHORTEST_LITERAL}
        quoted = {quote(line)[1:-1] for line in lines for quote in (repr, json.dumps, _as_json_text)}
        self._secrets = sorted({*self._secrets, *lines, *quoted}, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        return redact(self.known(text))

    def known(self, text: str) -> str:
        """Hide the known secrets alone, and what a cut has left of them."""
        if len(text) < _SHORTEST_LITERAL:
            return text
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        if self._secrets and (len(text) >= _MAY_BE_CUT or "..." in text):
            text = self._without_halves(text)
        return text

    def in_result(self, value: Any) -> Any:
        """Hide only what is surely a secret, in any JSON value. A result is the user's, and must stay right."""
        if isinstance(value, dict):
            return {
                name if _FIELD_NAME.fullmatch(name) else self.in_result(name): self.in_result(item)
                for name, item in value.items()
            }
        if isinstance(value, list):
            return list(map(self.in_result, value))
        return _hide_in_text(self.known(value), [], only_sure=True) if isinstance(value, str) else value

    def _without_halves(self, text: str) -> str:
        """Hide what is left of a secret that was cut at an ellipsis, or at either end of a long text."""
        for secret in self._secrets:
            text = _without_start(text, secret)
            if secret[-_SHORTEST_LITERAL:] in text:
                text = _without_start(text[::-1], secret[::-1])[::-1]
        return text


def _without_start(text: str, secret: str) -> str:
    kept, done, start = [], 0, text.find(secret[:_SHORTEST_LITERAL])
    while start >= 0:
        half = commonprefix([secret, text[start : start + len(secret)]]).rstrip(".")  # noqa: RUF071 (they are no paths)
        end = start + len(half)
        if (end == len(text) >= _MAY_BE_CUT) or (half and text.startswith("...", end)):
            kept += [text[done:start], HIDDEN]
            done = end
        start = text.find(secret[:_SHORTEST_LITERAL], max(end, start + 1))
    return "".join([*kept, text[done:]])


def _as_json_text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _RequestSecrets:
    """One pass over a request, which gives both its secrets and a copy without them."""

    def __init__(self, request: Any, *, only_sure: bool = False) -> None:
        self._only_sure = only_sure
        self.named: list[str] = []
        self.in_urls: list[str] = []
        if not isinstance(request, dict) or not isinstance(request.get("params"), dict):
            self.shown = _map_texts(request, self._uri)
            return
        params = {name: self._param(name, value) for name, value in request["params"].items()}
        if isinstance(matrix := request["params"].get("matrix"), dict):
            job = request["params"].get("job")
            params["matrix"] = {field: self._axis(job, field, values) for field, values in matrix.items()}
        if self.named:  # one that was given under its name may also stand elsewhere without
            params = _in_free_form(params, Redactor(list(dict.fromkeys(self.named))[:_MOST_REPEATED]).known)
        self.shown = _map_texts(request | {"params": None}, self._uri) | {"params": params}
        if isinstance(notify := request.get("notify"), dict):
            self.shown["notify"] = self._notify(notify)

    def _notify(self, notify: dict[str, Any]) -> dict[str, Any]:
        """Hide all but the URL's host, since a webhook's path is often its credential."""
        shown = {name: self._hide(str(value)) for name, value in notify.items()}
        origin = _ORIGIN.match(str(notify.get("url")))
        return shown | ({"url": f"{origin[1]}{origin[2]}/{HIDDEN}"} if origin else {})

    def _param(self, name: str, value: Any) -> Any:
        if name == "job" and isinstance(value, dict):
            return self._within({"params": {}} | value)
        if name in ("env", "headers") and isinstance(value, dict):
            return self._variables(value)
        if name == "endpoint" and isinstance(value, dict):
            return self._endpoint(value)
        return self._option("", value) if name in _FREE_FORM_PARAMS else _map_texts(value, self._uri)

    def _within(self, request: dict[str, Any]) -> Any:
        """Return a request that this one holds, and take its secrets for this one's."""
        inner = _RequestSecrets(request, only_sure=self._only_sure)
        self.named += inner.named
        return inner.shown

    def _axis(self, job: Any, field: str, values: Any) -> Any:
        if not isinstance(values, list):
            return _map_texts(values, self._uri)
        return [self._as_field(job, field, value) for value in values]

    def _as_field(self, job: Any, field: str, value: Any) -> Any:
        """Return a value as it may be shown, if it were the job's dotted field. A plain setting in `env` stays."""
        if field.startswith("params.env.") and isinstance(value, str):
            shown = self._text(value)
            return self._hide(value) if is_secret_variable(field.rpartition(".")[2], value) else shown
        # The rest of the job may be large, and matters only as far as it holds the field.
        holder = ".".join(field.split(".")[:2])
        try:
            alone = with_field(with_field({"params": {}}, holder, field_at(job, holder)), field, value)
        except ValueError:
            return HIDDEN
        shown = field_at(self._within(alone), field)
        return HIDDEN if shown is None and value is not None else shown

    def _variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Hide every value, and note those that may be secrets so that they are hidden in other texts too."""
        for name, value in variables.items():
            if isinstance(value, str):
                self._text(value)
                if is_secret_variable(name, value, only_sure=self._only_sure):
                    self._hide(value)
        return {name: self._variables(each) if isinstance(each, dict) else HIDDEN for name, each in variables.items()}

    def _endpoint(self, endpoint: dict[str, Any]) -> dict[str, Any]:
        """Hide the key, whatever it looks like."""
        return {
            name: self._hide(str(value).strip()) if name == "api_key" and value else self._option(name, value)
            for name, value in endpoint.items()
        }

    def _option(self, name: str, value: Any) -> Any:
        if name == "endpoint" and isinstance(value, dict):
            return self._endpoint(value)
        if isinstance(value, dict):
            holds_secrets = is_secret_option(name, "value") and not name.lower().endswith("token")
            return {key: self._option(name if holds_secrets else key, item) for key, item in value.items()}
        if isinstance(value, list):
            flags = (each if isinstance(each, str) and _FLAG.fullmatch(each) else name for each in [name, *value])
            return [
                self._option(name if isinstance(item, str) and _FLAG.match(item) else flag, item)
                for flag, item in zip(flags, value, strict=False)
            ]
        if name and isinstance(value, str | int) and is_secret_option(name, str(value)):
            return self._hide(str(value))
        return self._text(value) if isinstance(value, str) else value

    def _text(self, text: str) -> str:
        """Hide the secrets in `NAME=VALUE`, and in a text that holds such pairs, JSON or a command."""
        if (whole := _OVERRIDE.fullmatch(text)) and is_secret_option(whole[1], whole[2]):
            self._hide(whole[2].strip("\"'"))  # Hydra takes the quotes off
            return text[: whole.start(2)] + self._hide(whole[2])
        text, kept, done, read = self._uri(text), [], 0, 0
        for found in _INNER_NAME.finditer(text):
            name = found[1] or found[2]
            if found.start() < read or not _SECRET_HINT.search(name):
                continue
            if (value := _INNER_VALUE.match(text, found.end())) and (group := value.lastindex):
                read = value.end()
                if is_secret_option(name, value[group]):
                    kept += [text[done : value.start(group)], self._hide(value[group])]
                    done = value.end(group)
        text = "".join([*kept, text[done:]])
        return ISSUED_TOKEN.sub(lambda token: self._hide(token[0]) if looks_random(token[0]) else token[0], text)

    def _uri(self, text: str) -> str:
        return _hide_in_uri(text, self.in_urls)

    def _hide(self, secret: str) -> str:
        if secret != HIDDEN:
            self.named.append(_AUTH_SCHEME.sub("", secret))
        return HIDDEN


def _in_free_form(params: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Change the texts of the params that may hold anything, also in a sweep's job and matrix."""
    changed = {name: _map_texts(params[name], change) for name in (*_FREE_FORM_PARAMS, "matrix") if name in params}
    if isinstance(own := field_at(params, "job.params"), dict):
        changed["job"] = params["job"] | {"params": _in_free_form(own, change)}
    return params | changed


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {name: _map_texts(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _hide_in_uri(text: str, found: list[str]) -> str:
    if _MAY_HOLD_SECRET.search(text) and (whole := _WHOLE_URL.match(text)):
        text = text[: whole.start(1)] + _hide_in_url(whole[1], found)
    return _hide_in_text(text, found)


def _hide_in_text(text: str, found: list[str], *, only_sure: bool = False) -> str:
    def hide(url: re.Match[str]) -> str:
        has_users = _SCHEME_WITH_USERS.search(url.string, max(url.start() - 32, 0), url.start())
        return _hide_in_url(url[0], found, has_users=bool(has_users), only_sure=only_sure)

    return _URL.sub(hide, _MUSTER_TOKEN.sub(HIDDEN, text)) if _MAY_HOLD_SECRET.search(text) else text


def _hide_in_url(url: str, found: list[str], *, has_users: bool = False, only_sure: bool = False) -> str:
    """Redact a URL that starts after its scheme, and add to `found` what is worth hiding outside it too.

    A login without a password is taken for a token, unless the scheme `has_users`.
    """

    def note(secret: str) -> None:
        found.extend([secret, unquote(secret)])

    def hide(part: re.Match[str]) -> str:
        name, value = part[1] or "", part[2].rstrip("'),.:]")  # which belong to the sentence around it
        is_suspect = bool(value and _SECRET_QUERY_NAME.search(name))
        if not is_suspect and len(value) <= _LONGEST_PLAIN_VALUE:
            return part[0]
        is_sure = is_suspect and is_secret_option(name, value)
        if only_sure and not is_sure:
            return part[0]
        if is_sure or (not is_plain(value) if is_suspect else looks_random(value)):
            note(value)
        return name + HIDDEN + part[2][len(value) :]

    def without_login(text: str) -> str:
        if not (login := _LOGIN.match(text)):
            return text
        user, colon, password = login[0].partition(":")
        is_token = looks_random(user) if password or only_sure else not has_users
        if is_token and not is_plain(user):
            note(user)
        if password:
            note(password)
        return (HIDDEN if is_token else user) + (colon + HIDDEN if password else "") + text[login.end() :]

    # A URL may hold others, as a proxy's or a web archive's do.
    place, mark, query = re.split(r"([?#]|$)", "://".join(map(without_login, url.split("://"))), maxsplit=1)
    return _SESSION.sub(HIDDEN, place) + _QUERY_PART.sub(hide, mark + query)
