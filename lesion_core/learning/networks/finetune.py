"""Fine-tuning a network, or training one from scratch, with early stopping and checkpoints."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from torch import Tensor, nn

from lesion_core.encoders.blocks import blocks_of
from lesion_core.encoders.networks import Normalise, backbone, to_bytes
from lesion_core.encoders.weights import locate
from lesion_core.extraction.trained import TrainedNetwork
from lesion_core.imaging.views import augment, recolour, resize, view_seed
from lesion_core.learning import balance
from lesion_core.learning.dataset import rows_key, stored_rows
from lesion_core.learning.hierarchy import Scorer, fit_steps
from lesion_core.learning.maths import balanced_loss
from lesion_core.learning.networks.task import TrainingTask, store_weights
from lesion_core.machine.gpus import device, has_bfloat16
from lesion_core.machine.processes import map_ahead
from lesion_core.store.keys import key_of
from lesion_core.store.workspace import Workspace

log = logging.getLogger(__name__)
_HEAD_RATE = 10  # a new head has further to go than pretrained layers
_SPARE = 1.5  # augmentation crops from a larger picture, which keeps turned views sharp
Pixels = Callable[[str], np.ndarray]  # an image's view, by content


def source_size(task: TrainingTask) -> tuple[int, int]:
    """The size of the pictures that training draws its views from."""
    rows, columns = task.recipe.features[task.name].size
    spare = _SPARE if task.recipe.training.augment else 1
    return round(rows * spare), round(columns * spare)


def fit_networks(
    task: TrainingTask, workspace: Workspace, pixels: Pixels
) -> tuple[list[TrainedNetwork], list[str]]:
    """Train a network for each step of the tree. Also gives notes on where the data fell short."""

    def learn(step: int, rows: pd.DataFrame, held: pd.DataFrame) -> tuple[TrainedNetwork, Scorer]:
        columns = ["content", "variant", "target"]
        key = key_of(step, rows_key(rows, columns), rows_key(held, columns))
        trainer = Trainer(task, workspace, pixels, list(task.dataset.steps[step].branches), key)
        data = workspace.cached(
            trainer.kind, f"{key}-done", "npz", lambda: trainer.fit(rows, held).to_bytes()
        )
        network = TrainedNetwork.from_bytes(data)
        return network, lambda some: trainer.score(trainer.build(network), some)

    return fit_steps(task.dataset, task.recipe, learn)


def freeze(network: nn.Module, share: float) -> None:
    """Keep this share of the blocks as they are, from the first, and every depthwise filter:
    those hold few of the weights, yet their gradients are slow to compute."""
    blocks = blocks_of(network)
    last, learning = blocks[min(round(share * len(blocks)), len(blocks) - 1)], False
    for layer in network.modules():
        learning |= layer is last
        if not learning or getattr(layer, "groups", 1) > 1:
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad = False


class Trainer:
    def __init__(
        self,
        task: TrainingTask,
        workspace: Workspace,
        pixels: Pixels,
        branches: list[str],
        key: str,
    ) -> None:
        self.task, self.workspace, self.pixels = task, workspace, pixels
        self.branches, self.key, self.kind = branches, key, f"checkpoints-{task.key}"
        self.settings, self.features = task.recipe.training, task.recipe.features[task.name]
        self.architecture = task.start.architecture if task.start else self.features.encoder
        self.device = device()
        # Training tolerates bfloat16, and is over twice as fast where the hardware has it.
        self.low = has_bfloat16(self.device)

    def build(self, trained: TrainedNetwork | None = None) -> Any:
        start = self.task.start if self.features.learn == "fine-tune" else None
        weights = trained.weights if trained else start
        file = locate(weights, [self.workspace.weights.url]) if weights else None
        torch.manual_seed(self.settings.seed)
        network = backbone(self.architecture, self.features.size, file).eval()
        if start and self.settings.freeze:
            freeze(network, self.settings.freeze)
        for layer in network.modules():
            if hasattr(layer, "fused_attn") and self.device == "cpu":
                layer.fused_attn = False  # its backward pass is several times slower there
        with torch.no_grad():
            width = network(torch.zeros(1, 3, *self.features.size)).shape[1]
        head = nn.Linear(width, 1 if len(self.branches) == 2 else len(self.branches))
        if trained and trained.head:
            head.weight.data, head.bias.data = (torch.tensor(array.T) for array in trained.head)
        else:
            head.weight.data *= 0.1
        model: Any = nn.Sequential(Normalise(network), network, nn.Dropout(0.2), head)
        return model.to(self.device, memory_format=torch.channels_last)

    def fit(self, rows: pd.DataFrame, held: pd.DataFrame) -> TrainedNetwork:
        model, settings = self.build(), self.settings
        groups = [{"params": model[1].parameters()}, {"params": model[3].parameters()}]
        optimizer = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
        done, best_epoch, lowest, best = self._resume(model, optimizer)
        while done < settings.max_epochs and done - best_epoch < settings.patience:
            started = time.perf_counter()
            self._epoch(model, optimizer, rows, done)
            done += 1
            # Later epochs are more confident, which calibration undoes, so it must not count.
            truth, scores = held["target"].to_numpy(), self.score(model, held)
            loss = min(balanced_loss(truth, scores * scale) for scale in (0.4, 0.6, 0.8, 1))
            if loss < lowest or not best:
                best_epoch, lowest = done, loss
                best = {name: value.cpu().clone() for name, value in model.state_dict().items()}
            log.info(
                "%s: epoch %d of at most %d, held-out loss %.3f, %.0f s an epoch.",
                *(self.task.name, done, settings.max_epochs, loss, time.perf_counter() - started),
            )
            if done < settings.max_epochs:
                self._checkpoint(model, optimizer, best, (done, best_epoch, lowest))
        model.load_state_dict(best)
        self.workspace.remove(f"artifacts/{self.kind}/{self.key}")
        weight, bias = (tensor.detach().cpu().numpy().T for tensor in model[3].parameters())
        weights = store_weights(self.workspace, self.architecture, model[1])
        return TrainedNetwork(
            weights=weights, head=(weight, bias), branches=self.branches, epochs=done
        )

    def _epoch(self, model: nn.Module, optimizer: Any, rows: pd.DataFrame, epoch: int) -> None:
        settings = self.settings
        peak = self.features.learning_rate or settings.learning_rate
        peaks = peak, peak * (_HEAD_RATE if self.features.learn == "fine-tune" else 1)
        # Adding each class's log frequency to its output in training leaves the outputs themselves
        # balanced (Menon et al., ICLR 2021), without the noise of large class weights.
        order = balance.epoch_order(rows, settings.even, [settings.seed, epoch])
        counts = np.bincount(rows["target"].iloc[order], minlength=len(self.branches)) + 0.5
        prior = torch.tensor(np.log(counts / counts.max()), dtype=torch.float32, device=self.device)
        torch.manual_seed(settings.seed + epoch)
        # Batches of one size: a GPU prepares its kernels anew for each shape.
        size = min(settings.batch_size, len(rows))
        batches = order[: len(rows) // size * size].reshape(-1, size)
        model.train()
        for step, (part, images) in enumerate(
            self._batches([rows.iloc[b] for b in batches], epoch)
        ):
            progress = (epoch + (step + 0.5) / len(batches)) / settings.max_epochs
            share = min(1, 20 * progress) * (1 + math.cos(math.pi * progress)) / 2
            for group, rate in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = rate * share
            targets = torch.tensor(part["target"].to_numpy(), device=self.device)
            optimizer.zero_grad()
            nn.functional.cross_entropy(self._logits(model, images) + prior, targets).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 5.0)
            optimizer.step()

    def score(self, model: nn.Module, rows: pd.DataFrame) -> np.ndarray:
        model.eval()
        size = self.settings.batch_size
        parts = [rows.iloc[start : start + size] for start in range(0, len(rows), size)]
        with torch.no_grad():
            logits = [self._logits(model, images) for _, images in self._batches(parts)]
        return torch.cat(logits).cpu().numpy()

    def _logits(self, model: nn.Module, images: np.ndarray) -> Tensor:
        with torch.autocast(self.device, torch.bfloat16, enabled=self.low):
            logits = model(torch.from_numpy(images).to(self.device)).float()
        # One output is a sigmoid's: the softmax of (0, z).
        return nn.functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits

    def _batches(
        self, parts: list[pd.DataFrame], epoch: int | None = None
    ) -> Iterator[tuple[pd.DataFrame, np.ndarray]]:
        """Threads prepare the next few batches. Workers are daemons, so cannot start processes."""

        def one(content: str, variant: int, batch: int, place: int) -> np.ndarray:
            if epoch is not None and self.settings.augment:
                seed = [self.settings.seed, epoch, batch, place]
                return recolour(augment(self.pixels(content), seed, _SPARE), seed)
            plain = resize(self.pixels(content), self.features.size)
            return augment(plain, view_seed(content, variant)) if variant else plain

        def stack(batch: int) -> np.ndarray:
            rows = enumerate(stored_rows(parts[batch]))
            return np.stack([one(*row, batch, place) for place, row in rows])

        threads = min(12, torch.get_num_threads())
        return zip(parts, map_ahead(stack, range(len(parts)), threads, threads), strict=True)

    def _checkpoint(
        self, model: nn.Module, optimizer: Any, best: dict[str, Tensor], progress: tuple[Any, ...]
    ) -> None:
        tensors = {"progress": torch.tensor(progress, dtype=torch.float64)}
        tensors |= {f"model/{name}": value for name, value in model.state_dict().items()}
        if progress[0] != progress[1]:
            tensors |= {f"best/{name}": value for name, value in best.items()}
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"{index}/{name}": value for name, value in state.items()}
        self.workspace.store_artifact(self.kind, self.key, "safetensors", to_bytes(tensors))

    def _resume(
        self, model: nn.Module, optimizer: Any
    ) -> tuple[int, int, float, dict[str, Tensor]]:
        """Epochs done, the best of them, its loss and its weights."""
        if (data := self.workspace.artifact(self.kind, self.key)) is None:
            return 0, 0, math.inf, {}
        tensors = safetensors.torch.load(data)
        done, best_epoch, lowest = tensors.pop("progress").tolist()
        parts: dict[str, dict[str, Tensor]] = {}
        for path, value in tensors.items():
            owner, name = path.split("/")
            parts.setdefault(owner, {})[name] = value
        model.load_state_dict(latest := parts.pop("model"))
        best = parts.pop("best", latest)
        optimizer.load_state_dict(
            optimizer.state_dict()
            | {"state": {int(index): state for index, state in parts.items()}}
        )
        for parameter, state in optimizer.state.items():  # the fused step needs matching layouts
            for name in ("exp_avg", "exp_avg_sq"):
                state[name] = torch.empty_like(parameter).copy_(state[name])
        log.info("%s: resuming after epoch %d.", self.task.name, done)
        return int(done), int(best_epoch), lowest, best
