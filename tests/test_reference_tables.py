"""The manual's tables of params and settings, checked against the models."""

import re

import pytest

from muster.wire.kinds import KINDS
from muster.wire.requests import JobRequest, ResourceRequest
from muster_service.settings import Settings
from tests.support.installs import ROOT

PAGES = {kind: [kind] for kind in KINDS} | {
    "analyze": ["analyze", "memory"],
    "download": ["download", "fetching"],
    "evaluate": ["evaluate", "custom-tasks"],
    "predict": ["predict", "evaluate", "custom-tasks"],
    "sweep": ["sweeps"],
    "gate": ["gates"],
}
NUMBER = re.compile(r"[\d,.]+")


def text_of(*pages):
    return "\n".join((ROOT / "docs" / f"{page}.md").read_text() for page in pages)


def rows_under(header, text):
    """Return the cells of each row of the tables whose header starts so."""
    tables = re.findall(rf"^\| {re.escape(header)} .*\n.*\n((?:\|.*\n?)+)", text, re.M)
    return [[cell.strip() for cell in row.split("|")[1:-1]] for table in tables for row in table.splitlines()]


def names_in(text):
    return re.findall(r"(?<!\[)`(?:\w+\.)?(\w+)`", text)


def stated_defaults(rows, column=0):
    """Return the defaults that are plain numbers, in the rows that are about one field."""
    return {
        names[0]: float(row[column + 1].replace(",", ""))
        for row in rows
        if len(names := names_in(row[column])) == 1 and NUMBER.fullmatch(row[column + 1])
    }


@pytest.mark.parametrize("kind", KINDS)
def test_a_kinds_pages_name_all_its_params_and_no_other_with_the_right_defaults(kind):
    fields, pages = KINDS[kind].params.model_fields, PAGES[kind]
    assert fields.keys() - set(names_in(text_of(*pages))) == set()
    assert {
        name for row in rows_under("Param", text_of(pages[0])) for name in names_in(row[0])
    } - fields.keys() == set()
    stated = stated_defaults(rows_under("Param | Default", text_of(*pages)))
    # None stands for a default that depends on other params.
    defaults = {name: fields[name].default for name in stated if name in fields and fields[name].default is not None}
    assert defaults == {name: stated[name] for name in defaults}


def test_every_field_of_a_request_is_named():
    assert {*JobRequest.model_fields, *ResourceRequest.model_fields} - set(names_in(text_of("jobs"))) == set()


def test_the_table_of_settings_has_them_all_with_the_right_defaults():
    fields = {f"MUSTER_{name.upper()}": field for name, field in Settings.model_fields.items()}
    rows = rows_under("Flag | Variable", text_of("configuration"))
    assert {name for row in rows for name in names_in(row[1])} == fields.keys()
    stated = stated_defaults(rows, column=1)
    assert len(stated) > 5
    assert {name: fields[name].default for name in stated} == stated
