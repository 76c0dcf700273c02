import os
import sys

import transformers
from problem import DATA, RATE, SAMPLES, STEPS, Model, report

arguments = transformers.TrainingArguments(
    sys.argv[1],
    per_device_train_batch_size=SAMPLES // int(os.environ["WORLD_SIZE"]),
    num_train_epochs=STEPS,
    optim="sgd",
    learning_rate=RATE,
    lr_scheduler_type="constant",
    max_grad_norm=0,
    save_strategy="no",
    disable_tqdm=True,
)
trainer = transformers.Trainer(Model(), arguments, train_dataset=[{"x": x} for x in DATA])
trainer.train()
report(trainer.model.parameters(), trainer.model_wrapped.process_group)
