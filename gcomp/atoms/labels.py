"""The labels and further inputs of ASE's structures as tensors, and a fit of reference energies."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from ase import Atoms
from ase.stress import voigt_6_to_full_3x3_stress


class Labels(NamedTuple):
    """In the shapes of a batch's `Prediction`. `atom_counts` is `[graphs]`, to normalise the energies."""

    energy: torch.Tensor
    forces: torch.Tensor | None
    stress: torch.Tensor | None
    atom_counts: torch.Tensor


def batch_labels(
    frames: Sequence[Atoms],
    reference_energies: Mapping[str, float] | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    *,
    energy_key: str = "energy",
    forces_key: str | None = "forces",
    stress_key: str | None = None,
) -> Labels:
    """Read each key from a structure's calculator, `info` or `arrays`. A key of None gives no label.

    `reference_energies`, by symbol, are subtracted in float64. Constraints are not applied to the forces.
    """
    energy = _read_energies(frames, energy_key)
    if reference_energies is not None:
        if missing := [symbol for symbol in _list_symbols(frames) if symbol not in reference_energies]:
            raise ValueError(f"reference_energies has no entry for {', '.join(missing)}")
        energy -= [sum(reference_energies[symbol] for symbol in frame.symbols) for frame in frames]
    forces = stress = None
    if forces_key:
        forces = np.concatenate([_read_label(f, n, forces_key, (len(f), 3)) for n, f in enumerate(frames)])
    if stress_key:
        stress = np.stack([_read_stress(frame, n, stress_key) for n, frame in enumerate(frames)])
    arrays = energy, forces, stress, np.array([len(frame) for frame in frames])
    return Labels._make(None if x is None else copy_to_device(x, dtype, device) for x in arrays)


def batch_inputs(
    frames: Sequence[Atoms],
    names: Iterable[str],
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> dict[str, torch.Tensor]:
    """Return further inputs: a row for each structure from `info`, or for each atom from `arrays`."""
    return {name: copy_to_device(read_input(frames, name), dtype, device) for name in names}


def read_input(frames: Sequence[Atoms], name: str) -> np.ndarray:
    _require_structures(frames)
    is_per_atom = name not in frames[0].info
    sources = [frame.arrays if is_per_atom else frame.info for frame in frames]
    for index, source in enumerate(sources):
        if name not in source:
            fix = f"set atoms.info[{name!r}], or atoms.arrays[{name!r}] for a value on each atom"
            raise ValueError(f"structure {index} has no input {name!r}; {fix}")
    values = [source[name] for source in sources]
    array = np.concatenate(values) if is_per_atom else np.stack(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"the input {name!r} should hold numbers; got {sources[0][name]!r}")
    return array


def fit_reference_energies(frames: Sequence[Atoms], energy_key: str = "energy") -> dict[str, float]:
    """Return the energy of each element whose sums fit the structures' energies best, by least squares.

    If the compositions do not determine them, they are the solution of least norm.
    """
    energies, symbols = _read_energies(frames, energy_key), _list_symbols(frames)
    counts = np.array([[frame.symbols.count(symbol) for symbol in symbols] for frame in frames], float)
    return dict(zip(symbols, np.linalg.lstsq(counts, energies, rcond=None)[0].tolist()))


def copy_to_device(
    array: np.ndarray, dtype: torch.dtype | None, device: torch.device | str | None
) -> torch.Tensor:
    """Reals get `dtype`, and integers int64. The host does not wait for the device."""
    dtype = (dtype or torch.get_default_dtype()) if array.dtype.kind == "f" else torch.int64
    device = torch.get_default_device() if device is None else device
    return torch.tensor(array, dtype=dtype, device="cpu").to(device, non_blocking=True)


def _require_structures(frames: Sequence[Atoms]) -> None:
    if isinstance(frames, Atoms):
        raise TypeError("frames should be a list of structures; pass [atoms] for one")
    if not len(frames):
        raise ValueError("a batch needs at least one structure")


def _list_symbols(frames: Sequence[Atoms]) -> list[str]:
    return sorted({symbol for frame in frames for symbol in frame.symbols})


def _read_energies(frames: Sequence[Atoms], key: str) -> np.ndarray:
    _require_structures(frames)
    return np.array([_read_label(frame, index, key, ()) for index, frame in enumerate(frames)])


def _read_stress(frame: Atoms, index: int, key: str) -> np.ndarray:
    """A cell with no volume needs no label: its stress is zero, as in `predict`."""
    if frame.cell.rank < 3:
        return np.zeros((3, 3))
    stress = _read_label(frame, index, key, (6,), (9,), (3, 3))
    return voigt_6_to_full_3x3_stress(stress) if stress.shape == (6,) else stress.reshape(3, 3)


def _read_label(frame: Atoms, index: int, key: str, *shapes: tuple[int, ...]) -> np.ndarray:
    value: Any = frame.info.get(key, frame.arrays.get(key))
    # A calculator keeps its results after the structure has changed.
    if key in getattr(frame.calc, "results", ()) and not frame.calc.check_state(frame):
        value = frame.calc.results[key]
    if value is None or not np.isfinite(value := np.asarray(value, float)).all():
        raise ValueError(f"structure {index} has no finite `{key}`, in its calculator, info or arrays")
    if value.shape not in shapes:
        raise ValueError(f"`{key}` of structure {index} should have the shape {shapes[0]}; got {value.shape}")
    return value
