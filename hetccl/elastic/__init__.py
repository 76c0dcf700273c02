"""Collectives and training that go on while ranks die, lag, leave and join."""

from hetccl.elastic.group import ElasticGroup, Result
from hetccl.elastic.session import Drained, LeftOutError

__all__ = ["Drained", "ElasticGroup", "LeftOutError", "Result"]
