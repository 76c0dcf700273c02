import pytest
from support.jobs import CONTEXT

# These take seconds to import, which the fork server then spares every rank.
CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "hetccl.integrations.lightning",
        "hetccl.integrations.torchft",
        "hetccl.integrations.transformers",
        "torch._dynamo",
        "transformers.trainer",
        "support.warm",  # Last, since it freezes what has been imported.
    ]
)


@pytest.fixture
def url():
    from support.elastic_jobs import serving

    with serving() as address:
        yield address
