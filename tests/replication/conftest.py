import pytest
from support.jobs import CONTEXT

pytest.register_assert_rewrite("support.replicas")

# These take seconds to import, which the fork server then spares every rank.
CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "hetccl.replication",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "support.warm",  # Last, since it freezes what has been imported.
    ]
)


@pytest.fixture
def url():
    from support.elastic_jobs import serving

    with serving() as address:
        yield address
