"""A Lightning script with loader workers, which knows nothing of rankwise. Usage: lit.py FAULT RANK FOLDER [NODES]."""

# ruff: noqa: E402
import gc
import sys
import time

gc.disable()  # for a quicker start: the imports leave no garbage to look for

import lightning
import torch
from torch.utils.data import DataLoader, IterableDataset

gc.freeze()
gc.enable()
fault, faulty_rank, folder, *nodes = sys.argv[1:]
leaked = []


class Sentences(IterableDataset):
    """Batches cut by tokens, so their number can differ between ranks."""

    def __init__(self, fault):
        self.fault = fault

    def __iter__(self):
        length = 14
        if fault == "leak":
            length = 10**6
        if self.fault == "uneven":
            length = 9
        for index in range(length):
            if self.fault == "leak":
                leaked.append(b"x" * 2**21)
                time.sleep(0.02)
            yield torch.full((4, 8), index % 7 / 7)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    @property
    def fault(self):
        return fault if self.global_rank == int(faulty_rank) else None

    def training_step(self, batch, index):
        if index == 5 and self.fault == "stall":
            time.sleep(1000)  # uploading samples
        if index == 5 and self.fault == "exception":
            raise ValueError("a sentence is too long")
        return self.layer(batch).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self.layer(batch).square().mean(), sync_dist=True)

    def on_train_batch_end(self, outputs, batch, index):
        if index == 5 and self.fault == "mismatch":
            self.trainer.save_checkpoint(f"{folder}/best.ckpt")

    def train_dataloader(self):
        return DataLoader(Sentences(self.fault), batch_size=None, num_workers=1)

    def val_dataloader(self):
        return DataLoader(torch.ones(8, 8), batch_size=2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=2,
    num_nodes=int(nodes[0]) if nodes else 1,
    max_epochs=2,
    default_root_dir=folder,
    logger=False,
)
trainer.fit(Model())
print(f"rank {trainer.global_rank} of {trainer.world_size} is done")
