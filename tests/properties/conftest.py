"""Each property runs on seeded cases. PROPERTY_SCALE multiplies their number, and PROPERTY_SEED gives others."""

import pytest

from tests.conformance.conftest import target, torch_target  # noqa: F401
from tests.support import SCALE, SEED


@pytest.fixture
def seeds(record_property):
    def of(count):
        chosen = range(SEED * 10**7, SEED * 10**7 + round(count * SCALE))
        record_property("cases", len(chosen))
        return chosen

    return of


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", [])
    if count := sum(value for report in reports for name, value in report.user_properties if name == "cases"):
        terminalreporter.write_line(f"{count} random cases passed")
