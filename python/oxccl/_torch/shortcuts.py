"""Blocking collectives on ordinary CPU tensors go straight to the extension, and make no plan."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import torch
from torch.distributed import Work

from oxccl._native import Shortcut
from oxccl._torch.base import BaseGroup
from oxccl._torch.options import find_layout
from oxccl._torch.reductions import TYPES
from oxccl._torch.work import FINISHED

Method = TypeVar("Method", bound=Callable[..., Work])


class Tensors(NamedTuple):
    kind: type = torch.Tensor
    strided: torch.layout = torch.strided
    types: tuple[tuple[torch.dtype, str], ...] = tuple(TYPES.items())


def shortcut(collective: str, options: type) -> Callable[[Method], Method]:
    """For a group's method that makes `collective`, and whose last argument is of the class `options`."""

    def decorate(method: Method) -> Method:
        if (layout := find_layout(options)) is None:
            return method
        attempt = Shortcut(collective, Tensors(), layout).attempt

        @functools.wraps(method)
        def short_or_planned(group: BaseGroup, *args: object, **keywords: object) -> Work:
            if not (keywords or group._left_in_batch) and attempt(group._host.comm, args):
                return FINISHED
            return method(group, *args, **keywords)

        return cast(Method, short_or_planned)

    return decorate
