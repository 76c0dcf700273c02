import os

import pytest
from harness.switch import switch
from machines import Machines


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    if os.geteuid() and not os.environ.get("CI"):
        pytest.skip("making network namespaces needs root")
    with switch(2) as network:
        made = Machines(network, tmp_path_factory.mktemp("machines"))
        try:
            yield made
        finally:
            made.close()
