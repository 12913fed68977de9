"""A quantised checkpoint's layers as arguments of `pack_weight`, in PyTorch or JAX.

Each function takes the checkpoint's tensors by name, and the name of a layer in it, or "" for a
layer's own state dict. Where the layer's input must be changed to match, the result has a key that
`pack_weight` refuses, so take it out and apply it: "permute_x_by" or "multiply_x_by".
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from merganser.checkpoints._layer import Layer, cast, dtype_of, fields

__all__ = ["from_awq", "from_compressed_tensors", "from_gpt_oss", "from_gptq", "from_modelopt"]

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # The nibble of each of a word's eight rows.


def from_gptq(tensors: Mapping[str, Any], name: str, *, version: Literal[1, 2]) -> dict[str, Any]:
    """Reads `qweight`, `qzeros`, `scales` and `g_idx`, of 4 bits, or of 8 if they are symmetric.

    With act-order, the columns are sorted by group, and the product takes `x[..., permute_x_by]`.

    Args:
        version: 1 if the configuration's `checkpoint_format` is "gptq" or absent, and 2 if it is
            "gptq_v2". The first stores its zero points less one.

    Example:
        >>> from merganser.checkpoints import from_gptq
        >>> layer = {
        ...     "qweight": torch.zeros(8, 8, dtype=torch.int32),
        ...     "qzeros": torch.full((2, 1), 0x77777777, dtype=torch.int32),
        ...     "scales": torch.ones(2, 8),
        ...     "g_idx": torch.arange(64) % 2,
        ... }
        >>> arguments = from_gptq(layer, "", version=1)
        >>> order = arguments.pop("permute_x_by")
        >>> mg.linear(torch.ones(64)[..., order], mg.pack_weight(**arguments))[0]
        tensor(-512.)

    See docs/quantized.md#checkpoints.
    """
    if version not in (1, 2):
        raise ValueError(f"[from_gptq] version: expected 1 or 2, got {version!r}")
    layer = Layer("from_gptq", tensors, name)
    scales = layer.take("scales", "K / G", "N")
    count, rows = scales.shape
    words = layer.take("qweight", "K / 8", rows, dtype="int32")
    zeros = layer.take("qzeros", count, "N / 8", dtype="int32")
    bits = 32 * zeros.shape[1] / rows
    if bits not in (4, 8):
        raise layer.refuse("qweight", f"weights of {bits:g} bits")
    bits = int(bits)
    if version == 1:  # GPTQModel subtracts from the whole word, so a zero borrows from the next.
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
    codes = fields(words.mT, bits)
    groups = layer.groups("g_idx", codes.shape[1], count)
    return layer.weight("qweight", bits, codes, scales.mT, groups, fields(zeros, bits).mT)


def from_awq(tensors: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Reads `qweight`, `qzeros` and `scales`, of 4 bits in AWQ's "gemm" version.

    Example:
        >>> from merganser.checkpoints import from_awq
        >>> words = torch.full((32, 1), 0x76543210, dtype=torch.int32)
        >>> layer = {"qweight": words, "qzeros": 0 * words[:1], "scales": torch.ones(1, 8)}
        >>> mg.dequantize_weight(mg.pack_weight(**from_awq(layer, "")), torch.float32)[:, 0]
        tensor([0., 4., 1., 5., 2., 6., 3., 7.])

    See docs/quantized.md#checkpoints.
    """
    layer = Layer("from_awq", tensors, name)
    words = layer.take("qweight", "K", "N / 8", dtype="int32")
    scales = layer.take("scales", "K / G", 8 * words.shape[1])
    zeros = layer.take("qzeros", len(scales), words.shape[1], dtype="int32")
    codes, zeros = (fields(x, 4, _AWQ_PLACES).mT for x in (words, zeros))
    scales, groups = layer.scales("scales", scales.mT, codes.shape)
    return layer.weight("qweight", 4, codes, scales, groups, zeros)


def from_compressed_tensors(
    tensors: Mapping[str, Any],
    name: str,
    *,
    num_bits: int,
    block_structure: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Reads `weight` or `weight_packed` and what goes with it: integers of 4 bits, or of 8 if they
    are symmetric, float8, MXFP8, MXFP4 and NVFP4.

    With `weight_g_idx`, the product takes `x[..., permute_x_by]`.

    Args:
        num_bits, block_structure: from "weights" in the layer's group of the configuration.

    Example:
        >>> from merganser.checkpoints import from_compressed_tensors
        >>> layer = {"weight": torch.ones(8, 32).char(), "weight_scale": torch.ones(8, 1)}
        >>> mg.pack_weight(**from_compressed_tensors(layer, "", num_bits=8))
        QuantizedWeight(format='int8', shape=(8, 32))

    See docs/quantized.md#checkpoints.
    """
    layer = Layer("from_compressed_tensors", tensors, name)
    part = "weight" if layer.get("weight_packed") is None else "weight_packed"
    if num_bits not in (4, 8):
        raise layer.refuse(part, f"weights of {num_bits} bits")
    if layer.get("weight_codebook") is not None:
        raise layer.refuse("weight_codebook", "a codebook")
    codes, scales = layer.take(part, "N", "K"), layer.take("weight_scale")
    zeros = layer.get("weight_zero_point")
    if part == "weight_packed" and dtype_of(codes) == "uint8" and num_bits == 4:
        if dtype_of(scales) == "uint8":
            return {"codes": codes, "scales": scales, "format": "mxfp4"}
        inverse = cast(layer.take("weight_global_scale"), "float32")
        return {"codes": codes, "scales": scales, "format": "nvfp4", "tensor_scale": 1 / inverse}
    if part == "weight_packed":
        rows, columns = layer.take("weight_shape", 2).tolist()
        words = layer.take(part, rows, -(-columns * num_bits // 32), dtype="int32")
        codes = fields(words, num_bits)[:, :columns]
        if zeros is not None and dtype_of(zeros) == "int32":
            zeros = fields(zeros.mT, num_bits).mT[:rows]
    elif dtype_of(codes) != "int8" and (dtype_of(codes), num_bits) != ("float8_e4m3fn", 8):
        raise layer.refuse(part, f"{num_bits}-bit codes in {dtype_of(codes)}")
    elif num_bits == 4 and (codes.min() < -8 or codes.max() > 7):
        raise ValueError(layer.says(part, "expected codes from -8 to 7, since num_bits is 4"))
    scales, groups = layer.scales("weight_scale", scales, codes.shape, block_structure)
    if zeros is not None:
        zeros = cast(zeros, "float32")
        zeros, _ = layer.scales("weight_zero_point", zeros, codes.shape, block_structure)
    order = layer.get("weight_g_idx")
    if order is not None and (order != -1).any():  # It starts as -1, which means no order.
        groups = layer.groups("weight_g_idx", codes.shape[1], scales.shape[1])
    return layer.weight(part, num_bits, codes, scales, groups, zeros)


def from_modelopt(
    tensors: Mapping[str, Any], name: str, *, block_structure: Sequence[int] | None = None
) -> dict[str, Any]:
    """Reads `weight`, `weight_scale` and `weight_scale_2` of a checkpoint that ModelOpt exported:
    NVFP4, MXFP4, INT4, int8, FP8 and MXFP8.

    With `pre_quant_scale`, as after AWQ or SmoothQuant, the product takes `x * multiply_x_by`.

    Args:
        block_structure: the rows and columns to a scale, for FP8 in blocks: (128, 128).

    Example:
        >>> from merganser.checkpoints import from_modelopt
        >>> codes = torch.ones(8, 32).to(torch.float8_e4m3fn)
        >>> layer = {"up.weight": codes, "up.weight_scale": torch.tensor(0.5)}
        >>> mg.pack_weight(**from_modelopt(layer, "up"))
        QuantizedWeight(format='fp8', shape=(8, 32))

    See docs/quantized.md#checkpoints.
    """
    layer = Layer("from_modelopt", tensors, name)
    if layer.get("svdquant_lora_a") is not None:
        raise layer.refuse("svdquant_lora_a", "a term of low rank")
    codes, scales = layer.take("weight", "N", "K"), layer.take("weight_scale")
    smoothing = layer.get("pre_quant_scale")
    further = {} if smoothing is None else {"multiply_x_by": smoothing}
    bits = 4 if dtype_of(codes) == "uint8" else 8
    if bits == 4 and dtype_of(scales) == "uint8":
        return {"codes": codes, "scales": scales, "format": "mxfp4", **further}
    if bits == 4 and dtype_of(scales) == "float8_e4m3fn":
        further["tensor_scale"] = cast(layer.take("weight_scale_2"), "float32")
        return {"codes": codes, "scales": scales, "format": "nvfp4", **further}
    if bits == 4:  # Two rows to a byte, in two's complement.
        codes = fields(codes.mT ^ 0x88, 4).mT
    elif dtype_of(codes) not in ("int8", "float8_e4m3fn"):
        raise layer.refuse("weight", f"codes in {dtype_of(codes)}")
    scales, groups = layer.scales("weight_scale", scales, codes.shape, block_structure)
    return layer.weight("weight", bits, codes, scales, groups) | further


def from_gpt_oss(tensors: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Reads the MXFP4 `blocks` and `scales` of all experts. Their gates are interleaved.

    Args:
        name: what comes before "_blocks", or in OpenAI's original files before ".blocks".

    Example:
        >>> from merganser.checkpoints import from_gpt_oss
        >>> blocks = torch.zeros(4, 8, 3, 16, dtype=torch.uint8)
        >>> experts = {"down_proj_blocks": blocks, "down_proj_scales": blocks[..., 0]}
        >>> mg.pack_weight(**from_gpt_oss(experts, "down_proj"))
        QuantizedWeight(format='mxfp4', shape=(4, 8, 96))

    See docs/quantized.md#checkpoints.
    """
    layer = Layer("from_gpt_oss", tensors, name, "." if f"{name}.blocks" in tensors else "_")
    scales = layer.take("scales", "E", "N", "K / 32", dtype="uint8")
    blocks = layer.take("blocks", *scales.shape, 16, dtype="uint8")
    return {"codes": blocks.reshape(*scales.shape[:2], -1), "scales": scales, "format": "mxfp4"}
