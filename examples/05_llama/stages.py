"""One rank's stage of a Llama that is cut into a pipeline."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer


class Stage(nn.Module):
    """Some layers of `network`, with whose parameters it shares its own."""

    def __init__(self, network: Any, layers: range, mesh: DeviceMesh) -> None:
        super().__init__()
        self._mesh = mesh
        self.is_first = layers.start == 0
        self.is_last = layers.stop == len(network.model.layers)
        self.part = copy.deepcopy(network, {id(each): each for each in network.parameters()})
        body = self.part.model
        body.layers = body.layers[layers.start : layers.stop]
        if not self.is_first:
            body.embed_tokens = nn.Identity()
        if not self.is_last:
            body.norm = self.part.lm_head = nn.Identity()

        self._tied: list[Tensor] = []
        """The embedding, if the output layer of another stage uses it too."""
        if network.config.tie_word_embeddings and mesh.size(0) > 1:
            self._ends, _ = dist.new_subgroups_by_enumeration(mesh.mesh[[0, -1]].T.tolist())
            self._tied = [network.lm_head.weight] * (self.is_first or self.is_last)

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=not inputs.is_cpu):
            outputs: Tensor = self.part(input_ids=inputs, use_cache=False).logits
        return outputs

    def average_and_clip_gradients(self, tokens: int, max_norm: float) -> None:
        """Averages them over the batch's tokens, and clips them by the whole model's norm."""
        for parameter in self.parameters():
            assert parameter.grad is not None
            dist.all_reduce(parameter.grad.div_(tokens), group=self._mesh.get_group("data"))
        for tied in self._tied:
            dist.all_reduce(tied.grad, group=self._ends)
        squares = nn.utils.get_total_norm([each.grad for each in self._counted_here()]) ** 2
        dist.all_reduce(squares, group=self._mesh.get_group("pipeline"))
        nn.utils.clip_grads_with_norm_(self.parameters(), max_norm, squares.sqrt())

    @torch.no_grad()
    def gather(self, network: nn.Module, optimizer: Optimizer) -> None:
        """Brings rank 0's `network` and `optimizer` up to date with the other stages."""
        for parameter in self._tied:  # Vendors round differently, so the two copies drift.
            dist.broadcast(parameter, group=self._ends, group_src=0)
        if self._mesh.get_local_rank("data") != 0:
            return
        names = {parameter: name for name, parameter in network.named_parameters()}
        own = {
            names[each]: (each.cpu(), {key: t.cpu() for key, t in optimizer.state[each].items()})
            for each in ([] if self.is_first else self._counted_here())
        }
        stages: list[Any] = [None] * self._mesh.size(0) if self.is_first else []
        group = self._mesh.get_group("pipeline")
        dist.gather_object(own, stages or None, group=group, group_dst=0)
        for stage in stages:
            for name, (weights, moments) in stage.items():
                optimizer.state[network.get_parameter(name).copy_(weights)] = moments

    def _counted_here(self) -> list[Any]:
        """Tied weights count with the first stage."""
        elsewhere = [] if self.is_first else [*map(id, self._tied)]
        return [each for each in self.parameters() if id(each) not in elsewhere]
