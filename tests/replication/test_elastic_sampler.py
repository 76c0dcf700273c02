"""The sampler alone, with the job's calls made by hand."""

import pytest

import hetccl
from hetccl.training import ElasticSampler


def _alone(samples=10, batch_size=4):
    sampler = ElasticSampler(samples, batch_size, shuffle=False)
    sampler.assign({0: batch_size}, 0)
    return sampler


def test_a_member_that_catches_up_goes_on_in_the_others_epoch():
    ahead, sampler, seen = _alone(), _alone(), []
    ahead.commit([(0, 14)])
    for batch, _ in sampler.load(range(10)):
        seen.append(batch.tolist())
        if len(seen) == 1:
            sampler.load_state_dict(ahead.state_dict())
        sampler.commit(sampler.taken())
    assert seen == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]] and sampler.epoch == 2


def test_a_newcomers_stand_in_is_a_whole_batch():
    sampler = _alone()
    sampler.assign({0: 4}, 1)
    batch, count = next(sampler.load(range(10)))
    assert (len(batch), count, sampler.taken()) == (4, 0, [])


def test_misuse_is_refused():
    with pytest.raises(hetccl.UsageError, match="give the sampler to replicate first"):
        next(ElasticSampler(10, 4).load(range(10)))
    with pytest.raises(hetccl.UsageError, match="the epoch cannot end"):
        list(_alone().load(range(10)))
    with pytest.raises(hetccl.UsageError, match="saved with samples=10"):
        _alone(11).load_state_dict(_alone().state_dict())
