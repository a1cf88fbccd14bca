"""transformers models by hub name or folder."""

from dataclasses import dataclass

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from ..hf._support import placement
from . import checkpoints, configs
from .tokenizer import Tokenizer
from .torch_runner import TorchRunner


@dataclass(frozen=True)
class ModelSource:
    """An `engines.Source`. `dtype` None is float32 on a CPU, otherwise the model's own."""

    name: str
    dtype: str | None = None
    device: str = "cpu"
    threads: int | None = None

    def config(self) -> PreTrainedConfig:
        fields = checkpoints.config_fields(self.name)
        configs.check_known(self.name, fields)
        with checkpoints.reading(self.name, "config"):
            config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        configs.check_read_whole(self.name, fields, config)
        return config

    def model(self) -> PreTrainedModel:
        device = self._available_device()
        if self.threads:
            torch.set_num_threads(self.threads)
        dtype = self.dtype or ("float32" if device.type == "cpu" else "auto")
        with checkpoints.reading(self.name, "weights"):
            model = transformers.AutoModelForCausalLM.from_pretrained(
                self.name, dtype=dtype, trust_remote_code=False
            )
            return model.to(device).eval()

    def runner(self) -> TorchRunner:
        return TorchRunner(self.model(), self.tokenizer)

    def context_limit(self) -> int | None:
        decoder = self.config().get_text_config(decoder=True)
        positions = getattr(decoder, "max_position_embeddings", None)
        return checkpoints.context_limit(positions, getattr(decoder, "rope_parameters", None))

    def tokenizer(self) -> Tokenizer:
        return checkpoints.tokenizer(self.name)

    def _available_device(self) -> torch.device:
        try:
            device = torch.device(self.device)
        except RuntimeError:
            raise ValueError(f"unknown device {self.device}: use cpu, cuda or cuda:N") from None
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise ValueError(f"torch finds no device {self.device}")
        placement(device)
        return device
