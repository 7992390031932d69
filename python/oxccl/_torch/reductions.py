"""PyTorch's types and operators, by the library's names."""

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from oxccl._errors import InvalidArgumentError, UnsupportedError
from oxccl._torch.plan import Plan
from oxccl._torch.tensors import check_like

TYPES = {
    torch.bool: "bool",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.uint16: "u16",
    torch.int32: "i32",
    torch.uint32: "u32",
    torch.int64: "i64",
    torch.uint64: "u64",
    torch.float16: "f16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "f8e4m3",
    torch.float8_e5m2: "f8e5m2",
}
# By number, since looking up one of PyTorch's names takes a microsecond.
OPERATORS = {
    ReduceOp.SUM.value: "sum",
    ReduceOp.AVG.value: "avg",
    ReduceOp.PRODUCT.value: "prod",
    ReduceOp.MIN.value: "min",
    ReduceOp.MAX.value: "max",
    ReduceOp.BAND.value: "and",
    ReduceOp.BOR.value: "or",
    ReduceOp.BXOR.value: "xor",
}
_PREMUL_SUM = ReduceOp.PREMUL_SUM.value


def add(plan: Plan, collective: str, buffers: tuple[int, int], like: Tensor, op: ReduceOp, root: int = 0) -> None:
    """Adds a reduction of as many elements as `like` has, from the first address to the second."""
    dtype, count, kind = like.dtype, like.numel(), op.op  # type: ignore[attr-defined]
    is_scaled = (number := kind.value) == _PREMUL_SUM
    operator = "sum" if is_scaled else OPERATORS.get(number)
    if operator is None:
        raise UnsupportedError(f"{plan.name}: {kind.name} is not an operator")
    if dtype.is_complex:
        if operator not in ("sum", "avg"):
            raise UnsupportedError(f"{plan.name}: {dtype} has sums and averages, but no {kind.name}")
        dtype, count = dtype.to_real(), 2 * count
    if dtype not in TYPES:
        raise UnsupportedError(f"{plan.name}: {dtype} can be moved but not reduced; convert it first")
    if is_scaled:
        if plan.calls and plan.calls[0][4] != TYPES[dtype]:
            raise InvalidArgumentError(f"{plan.name}: the tensors of a pre-multiplied sum must have one type")
        plan.scale = _scale(plan, op, dtype)
    plan.calls.append((collective, *buffers, count, TYPES[dtype], operator, root))


def _scale(plan: Plan, op: ReduceOp, dtype: torch.dtype) -> bytes | int:
    if not dtype.is_floating_point:
        raise UnsupportedError(f"{plan.name}: a pre-multiplied sum takes floats, and not {dtype}")
    # PyTorch 2.11 shows the factor only to pickle.
    factor: float | Tensor = op.__getstate__()[1]  # type: ignore[index]
    if isinstance(factor, Tensor):
        check_like(plan.name, "the factor", factor, dtype, 1)
        return plan.read(factor)
    return bytes(torch.tensor([factor], dtype=dtype, device="cpu").view(torch.uint8).tolist())
