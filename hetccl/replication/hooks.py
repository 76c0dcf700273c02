"""Tells when each gradient is ready, and when the whole backward pass has ended."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import nn

from hetccl.torch_backend.hooks import at_end_of_backward, untraced_methods


@untraced_methods
class BackwardHooks:
    """Hooks only the parameters, so that `torch.compile` sees nothing of it in the forward pass.

    `on_gradient` gets a parameter's index. What either callback raises, `backward()` raises.
    """

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        on_gradient: Callable[[int], None],
        on_end: Callable[[], None],
    ) -> None:
        self._on_gradient, self._on_end = on_gradient, on_end
        self._watched: set[int] = set()
        """The backward passes whose end will be reported, by autograd's ids."""
        self._deferred: list[int] = []
        self._handles = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._hook, index))
            for index, parameter in enumerate(parameters)
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _hook(self, index: int, parameter: nn.Parameter) -> None:
        self._watch_this_pass()
        self._report_deferred()
        if (
            len(parameter._post_accumulate_grad_hooks) > 1
        ):  # The user's may yet change the gradient.
            self._deferred.append(index)
        else:
            self._on_gradient(index)

    def _report_deferred(self) -> None:
        while self._deferred:
            self._on_gradient(self._deferred.pop())

    def _watch_this_pass(self, *_: object) -> None:
        number = torch._C._current_graph_task_id()
        if number not in self._watched:
            self._watched.add(number)
            at_end_of_backward(self._pass_has_ended)

    def _pass_has_ended(self) -> None:
        outer_node = torch._C._current_autograd_node()
        if outer_node is None:  # FSDP2 reduces its last gradients in a callback like this one.
            at_end_of_backward(self._report_end)
        else:  # A reentrant checkpoint runs a pass of its own, inside a node of the outer one.
            outer_node.register_hook(self._watch_this_pass)

    def _report_end(self) -> None:
        self._watched.clear()
        self._report_deferred()
        self._on_end()
