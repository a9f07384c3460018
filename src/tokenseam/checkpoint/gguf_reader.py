"""The `gguf` package's reader, with a quicker way through arrays, which in a vocabulary take it many seconds."""

import struct
from typing import Any, Literal

import numpy as np
from gguf import GGUFEndian, GGUFReader, GGUFValueType


class QuickReader(GGUFReader):
    """Each field's `contents()` is the same. The package makes several NumPy views for every item of an array."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if raw_type == GGUFValueType.ARRAY and (found := self._flat_array(orig_offs)):
            size, parts, item_type = found
            return size, parts, list(range(len(parts))), [GGUFValueType.ARRAY, item_type]
        return super()._get_field_parts(orig_offs, raw_type)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        values = super()._get(offset, dtype, count, override_order)
        if len(values) < count:
            raise ValueError("it ends early")
        return values

    def _flat_array(self, offset: int) -> tuple[int, list[Any], GGUFValueType] | None:
        data = self.data.data
        order: Literal["<", ">"] = "<" if self.endianess == GGUFEndian.LITTLE else ">"
        item_type, count = struct.unpack_from(f"{order}IQ", data, offset)
        position, parts = offset + 12, list[Any]()
        if item_type == GGUFValueType.STRING:
            read_length = struct.Struct(f"{order}Q").unpack_from
            for _ in range(count):
                start = position + 8
                position = start + read_length(data, position)[0]
                parts.append(data[start:position])
        elif item_type in self.gguf_scalar_to_np:
            dtype = np.dtype(self.gguf_scalar_to_np[item_type]).newbyteorder(order)
            parts.append(np.frombuffer(data, dtype, count, position))
            position += parts[0].nbytes
        else:
            return None
        if position > len(data):
            raise ValueError("it ends early")
        return position - offset, parts, GGUFValueType(item_type)
