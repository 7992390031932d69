"""The all-reduce with RMSNorm, from arrays of any library to the native call."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oxccl._buffers import Arguments, length

if TYPE_CHECKING:
    from oxccl._native import View, _NormedCall


def normed_call(
    call: Arguments,
    data: object,
    weight: object,
    eps: float,
    *,
    residual: object,
    residual_out: object,
    out: object,
    scale: object,
) -> _NormedCall:
    send = call.write("data", data) if out is None else call.read("data", data)
    recv, weights = send if out is None else call.write("out", out), call.read("weight", weight)
    count, hidden = length(send), length(weights)
    if not hidden or count % hidden:
        raise call.invalid(f"data has {count} elements, which are no whole number of tokens of the weight's {hidden}")

    def address(name: str, view: View | None, dtype: str = send.dtype, needed: int = count) -> int:
        if view is not None and (view.dtype, length(view)) != (dtype, needed):
            raise call.invalid(f"{name} has {length(view)} elements of {view.dtype}, but needs {needed} of {dtype}")
        return 0 if view is None else view.address

    old = None if residual is None else (call.write if residual_out is None else call.read)("residual", residual)
    new = old if residual_out is None else call.write("residual_out", residual_out)
    buffers = (
        send.address,
        address("out", recv, recv.dtype),
        address("residual", old),
        address("residual_out", new),
        address("weight", weights, needed=hidden),
        address("scale", None if scale is None else call.read("scale", scale), "f32", 1),
    )
    return buffers, count // hidden, hidden, float(eps), send.dtype, recv.dtype
