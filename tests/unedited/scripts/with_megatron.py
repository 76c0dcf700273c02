import os

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from problem import report

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
size = torch.distributed.get_world_size()
parallel_state.initialize_model_parallel(tensor_model_parallel_size=size)
torch.manual_seed(0)
model_parallel_cuda_manual_seed(0)
config = TransformerConfig(
    num_layers=2,
    hidden_size=16,
    num_attention_heads=4,
    tensor_model_parallel_size=size,
    use_cpu_initialization=True,
    hidden_dropout=0,
    attention_dropout=0,
)
model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=32, max_sequence_length=8).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
tokens = torch.randint(32, (2, 9)).cuda()
positions = torch.arange(8).expand(2, 8).cuda()
future = torch.ones(1, 1, 8, 8).triu(1).bool().cuda()
losses = []
for _ in range(3):
    optimizer.zero_grad()
    losses.append(model(tokens[:, :-1], positions, future, labels=tokens[:, 1:]).mean())
    losses[-1].backward()
    optimizer.step()
report(losses)
