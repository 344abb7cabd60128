"""Each property runs on seeded cases. PROPERTY_SCALE multiplies their number, and PROPERTY_SEED gives others."""

import os

import pytest

from tests.conformance.conftest import target, torch_target  # noqa: F401


@pytest.fixture
def seeds(record_property):
    def of(count):
        first = int(os.environ.get("PROPERTY_SEED", "0")) * 10**7
        chosen = range(first, first + round(count * float(os.environ.get("PROPERTY_SCALE", "1"))))
        record_property("cases", len(chosen))
        return chosen

    return of


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", [])
    if count := sum(value for report in reports for name, value in report.user_properties if name == "cases"):
        terminalreporter.write_line(f"{count} random cases passed")
