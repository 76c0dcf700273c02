import os

import lightning
import torch
from problem import DATA, RATE, SAMPLES, STEPS, Model, report

size = int(os.environ["WORLD_SIZE"])


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, x):
        return self.model(x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=RATE)

    def on_train_end(self):
        report(self.parameters())


trainer = lightning.Trainer(
    accelerator="gpu", devices=size, strategy="ddp", max_epochs=STEPS, barebones=True
)
trainer.fit(Module(), torch.utils.data.DataLoader(DATA, SAMPLES // size))
