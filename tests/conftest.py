import os
import signal

import pytest
from harness.hosts import hosts

pytest.register_assert_rewrite("support.definitions")

# A shell's background job ignores SIGINT. The commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def two_hosts():
    if os.geteuid() and not os.environ.get("CI"):
        pytest.skip("making network namespaces needs root")
    with hosts(2) as pair:
        yield pair
