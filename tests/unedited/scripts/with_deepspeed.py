import deepspeed
import torch
from problem import DATA, RATE, SAMPLES, STEPS, Model, report

deepspeed.init_distributed("nccl")
own = DATA.chunk(torch.distributed.get_world_size())[torch.distributed.get_rank()]
for stage in (1, 2, 3):
    config = {
        "train_batch_size": SAMPLES,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 400,
            "allgather_bucket_size": 400,
            "stage3_param_persistence_threshold": 0,
        },
    }
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for _ in range(STEPS):
        engine.backward(engine(own.to(engine.device))["loss"])
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        report(model.parameters())
