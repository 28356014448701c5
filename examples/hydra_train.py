"""An ordinary Hydra program. It needs no change, and does not import picklesubmit:

python examples/hydra_train.py -m hydra/launcher=picklesubmit hydra.launcher.time=10m lr=0.1,0.01
picklesubmit export hydra_train
"""

import logging
from dataclasses import dataclass

import hydra
from hydra.core.config_store import ConfigStore


@dataclass
class Config:
    lr: float = 0.1
    steps: int = 20


ConfigStore.instance().store(name="config", node=Config)


@hydra.main(version_base=None, config_name="config")
def train(config: Config) -> float:
    x = 1.0
    for _ in range(config.steps):
        x -= config.lr * 2 * x
    logging.getLogger(__name__).info("lr=%s ends at a loss of %.3g", config.lr, x * x)
    return x * x


if __name__ == "__main__":
    train()
