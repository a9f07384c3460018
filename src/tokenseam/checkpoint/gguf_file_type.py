"""The name of a GGUF file's mix of tensor types, such as Q4_K_M."""

from collections import Counter

from tokenseam.checkpoint.gguf_header import Header

_NAMES = {
    0: "F32",
    1: "F16",
    2: "Q4_0",
    3: "Q4_1",
    7: "Q8_0",
    8: "Q5_0",
    9: "Q5_1",
    10: "Q2_K",
    11: "Q3_K_S",
    12: "Q3_K_M",
    13: "Q3_K_L",
    14: "Q4_K_S",
    15: "Q4_K_M",
    16: "Q5_K_S",
    17: "Q5_K_M",
    18: "Q6_K",
    19: "IQ2_XXS",
    20: "IQ2_XS",
    21: "Q2_K_S",
    22: "IQ3_XS",
    23: "IQ3_XXS",
    24: "IQ1_S",
    25: "IQ4_NL",
    26: "IQ3_S",
    27: "IQ3_M",
    28: "IQ2_S",
    29: "IQ2_M",
    30: "IQ4_XS",
    31: "IQ1_M",
    32: "BF16",
    36: "TQ1_0",
    37: "TQ2_0",
    38: "MXFP4_MOE",
    39: "NVFP4",
    40: "Q1_0",
    41: "Q2_0",
}
# llama.cpp sets this bit in a type that it had to guess.
_GUESSED = 1024


def file_type(header: Header) -> str:
    """A file that does not say goes by its commonest type of tensor, as in llama.cpp."""
    if type(stated := header.metadata.get("general.file_type")) is int:
        number = stated & ~_GUESSED
        return _NAMES.get(number, f"GGUF type {number}")
    counts = Counter(tensor.type for tensor in header.tensors.values())
    commonest = max(counts, key=counts.__getitem__, default="F32")
    return next((name for name in (commonest, f"{commonest}_M") if name in _NAMES.values()), "F32")
