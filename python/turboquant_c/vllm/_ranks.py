"""The workers that run one model together. Each of them has to make the same calls."""

from typing import Any, TypeVar

import torch
from vllm.distributed import get_dp_group, get_pp_group, get_tp_group

T = TypeVar("T")


class Ranks:
    def __init__(self, config: Any) -> None:
        groups = [get_tp_group(), get_pp_group()]
        if not config.parallel_config.enable_elastic_ep:  # whose replicas may start later
            groups.append(get_dp_group())  # replicas of a model with experts step together
        self._groups = [group for group in groups if group.world_size > 1]
        self.is_first = all(group.is_first_rank for group in self._groups)

    def from_first(self, value: object) -> Any:
        box = [value]
        for group in self._groups:
            torch.distributed.broadcast_object_list(box, group.first_rank, group.cpu_group)
        return box[0]

    def to_first(self, own: T) -> list[T]:
        """In the order of heads, then of pipeline stages. The other ranks get nothing of use."""
        gathered = [own]
        for group in self._groups:
            parts: Any = [None] * group.world_size if group.is_first_rank else None
            torch.distributed.gather_object(gathered, parts, group.first_rank, group.cpu_group)
            gathered = [item for part in parts or () for item in part]
        return gathered

    def from_all(self, own: T) -> list[T]:
        return list(self.from_first(self.to_first(own)))
