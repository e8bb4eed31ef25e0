"""The entry of a `state_dict` that records the types and constants that give its weights their meaning.

Users clone, cast, average and rescale a `state_dict`, and save it in formats that hold only tensors. So the
entry is a floating-point tensor, and its key, `_schema_<digest>`, alone decides whether two schemas are
equal. The value holds the schema as JSON, and is read only if the keys differ.
"""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

KEY_PREFIX = "_schema_"
# Each ASCII code over this is exact in bfloat16 and float16, and no larger than a typical weight.
_CODE_SCALE = 128
_MAX_REPORTED_DIFFERENCES = 5
# A constant that has passed through float32 is still the same constant.
_RELATIVE_TOLERANCE = 1e-7

# From a layer's label to the values of its fields
Entries = Mapping[str, Mapping[str, str | float]]


@dataclass(frozen=True)
class Schema:
    """An `optional` entry is compared only if both schemas have it. `sources` quote the spec in messages."""

    required: Entries
    optional: Entries = field(default_factory=dict)
    sources: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def encoded(self) -> bytes:
        data = json.loads(json.dumps([self.required, self.optional]), parse_float=_round_number)
        return json.dumps(data, separators=(",", ":")).encode("ascii")

    @cached_property
    def key(self) -> str:
        return _compute_key(self.encoded)

    def list_differences(self, checkpoint: "Schema") -> Iterator[str]:
        for label in {**self.required, **checkpoint.required, **self.optional}:
            expected = self.required.get(label, self.optional.get(label))
            stored = checkpoint.required.get(label, checkpoint.optional.get(label))
            location = f"{label}, `{self.sources[label]}`" if label in self.sources else label
            if expected is not None and stored is not None:
                for name in {**expected, **stored}:
                    old, new = stored.get(name, "the default"), expected.get(name, "the default")
                    if not _are_equal(old, new):
                        yield f"{location}: {name} is {old} in the checkpoint and {new} in the model"
            elif label not in self.optional:
                yield f"{location}: only the {'checkpoint' if expected is None else 'model'} has it"


class _MismatchedKey(str):
    """Equals the key. It prints with the differences, because `load_state_dict` raises every other kind of
    error even with `strict=False`, and reports unexpected keys by formatting them."""

    description = ""

    def __format__(self, format_spec: str) -> str:
        return format(f"{self!s} ({self.description})", format_spec)


class SchemaModule(torch.nn.Module):
    """A module that writes its schema into its `state_dict`, and checks the schema of one that it loads."""

    def _get_schema(self) -> Schema:
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        schema = self._get_schema()
        codes = torch.tensor(np.frombuffer(schema.encoded, np.uint8) / _CODE_SCALE, device="cpu")
        weight = next(self.parameters(), None)
        dtype, device = (torch.float32, "cpu") if weight is None else (weight.dtype, weight.device)
        destination[prefix + schema.key] = codes.to(device, dtype, non_blocking=True)
        # `torch.distributed.checkpoint` resolves each key as an attribute.
        vars(self).setdefault(schema.key, None)

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        for key in [key for key in unexpected_keys if key.startswith(prefix + KEY_PREFIX)]:
            unexpected_keys.remove(key)
            if description := _describe_mismatch(self._get_schema(), key[len(prefix) :], state_dict[key]):
                mismatched_key = _MismatchedKey(key)
                mismatched_key.description = description
                unexpected_keys.append(mismatched_key)


def _describe_mismatch(schema: Schema, key: str, value: torch.Tensor) -> str:
    """Empty if the checkpoint's entry fits `schema`."""
    if key == schema.key:
        return ""
    codes = [] if value.is_meta else (value.detach().float().flatten() * _CODE_SCALE).round().byte().tolist()
    if _compute_key(bytes(codes)) == key:
        differences = list(schema.list_differences(Schema(*json.loads(bytes(codes)))))
    else:
        differences = ["the differences cannot be listed, because the value of this key was modified"]
    if not differences:
        return ""
    if (omitted_count := len(differences) - _MAX_REPORTED_DIFFERENCES) > 0:
        differences[_MAX_REPORTED_DIFFERENCES:] = [f"and {omitted_count} more"]
    listing = "; ".join(differences)
    return f"the checkpoint is of another model: {listing}. Pass strict=False to load it anyway"


def _compute_key(encoded: bytes) -> str:
    return KEY_PREFIX + hashlib.sha256(encoded).hexdigest()[:12]


def _round_number(text: str) -> float:
    """`2.0` and `2` must give one key, and so must results that differ in their last bits."""
    number = float(f"{float(text):.10g}")
    return int(number) if number.is_integer() else number


def _are_equal(first: str | float, second: str | float) -> bool:
    if isinstance(first, str) or isinstance(second, str):
        return first == second
    return math.isclose(first, second, rel_tol=_RELATIVE_TOLERANCE)
