"""Moves rows between ghost atoms and their owners: with the exchange of a Kokkos build, or with mpi4py."""

from typing import Any

import numpy as np
import torch

# Adding the reverse of each edge from a ghost lets all edges be paired. With more ghosts for each owned atom
# than this, about a third of the edges come from ghosts, and the added ones cost more than pairs save.
_MAX_GHOST_RATIO = 4


class KokkosTransport:
    """The nodes are LAMMPS's atoms. `data` is the argument of `compute_forces`."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def fill_ghost_rows(self, rows: torch.Tensor) -> None:
        self._exchange(self._data.forward_exchange, rows)

    def accumulate_ghost_rows(self, rows: torch.Tensor) -> None:
        self._exchange(self._data.reverse_exchange, rows)

    def _exchange(self, function: Any, rows: torch.Tensor) -> None:
        synchronize_device(rows.device)
        function(rows, rows, rows[0].numel())
        synchronize_device(rows.device)


def synchronize_device(device: torch.device) -> None:
    """Kokkos and torch use different streams."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class MpiTransport:
    """The nodes are the owned atoms, and then one for each atom of another rank that sends to them. So all
    periodic images of an atom are one node."""

    def __init__(self, communicator: Any) -> None:
        # A duplicate, so that no message can match one of LAMMPS's.
        self.communicator = communicator.Dup()
        self._ids, self._owned_count = np.empty(0, np.int64), -1
        # The bytes that this rank has sent since the last call of `select_nodes`
        self.sent_bytes = 0

    def update_owners(self, ids: np.ndarray, owned_count: int) -> None:
        """`ids` are those of the owned atoms and then the ghosts. They change when LAMMPS rebuilds its
        neighbour lists. All ranks must call this together."""
        is_changed = owned_count != self._owned_count or not np.array_equal(ids, self._ids)
        if not self.communicator.allreduce(is_changed):
            return
        self._ids, self._owned_count = ids.copy(), owned_count
        remote_ids = np.setdiff1d(ids[owned_count:], ids[:owned_count])
        owners = self._find_owners(ids[:owned_count], remote_ids)
        order = np.argsort(owners[:, 0], kind="stable")
        self._owner_ranks, self._owner_rows = owners[order].T
        self._candidates = _find_positions(np.concatenate([ids[:owned_count], remote_ids[order]]), ids)
        self._sources = np.unique(self._owner_ranks).tolist()
        is_source = np.isin(np.arange(self.communicator.size), self._sources).tolist()
        self._destinations = np.flatnonzero(self.communicator.alltoall(is_source)).tolist()
        self._has_few_ghosts = (
            self.communicator.allreduce(_MAX_GHOST_RATIO * owned_count - len(remote_ids)) >= 0
        )

    def agree_on_symmetry(self, has_pairs: bool) -> bool:
        """Return whether all ranks should add reverse edges. They must call this together."""
        return self._has_few_ghosts and self.communicator.allreduce(has_pairs) > 0

    def _find_owners(self, owned_ids: np.ndarray, remote_ids: np.ndarray) -> np.ndarray:
        """Return the rank and the row of each of `remote_ids`. The rank `id % size` is the directory of an
        atom, so no rank holds data on all atoms."""
        communicator, size = self.communicator, self.communicator.size

        def send_to_directories(ids: np.ndarray, rows: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
            order = np.argsort(ids % size, kind="stable")
            bounds = np.cumsum(np.bincount(ids % size, minlength=size))[:-1]
            return communicator.alltoall(np.split(rows[order], bounds)), order

        rows = np.arange(len(owned_ids))
        entries = np.stack([owned_ids, np.full_like(rows, communicator.rank), rows], 1)
        directory = np.concatenate(send_to_directories(owned_ids, entries)[0])
        queries, order = send_to_directories(remote_ids, remote_ids)
        positions = _find_positions(directory[:, 0], np.concatenate(queries))
        replies = np.split(directory[positions, 1:], np.cumsum([*map(len, queries)])[:-1])
        return np.concatenate(communicator.alltoall(replies))[np.argsort(order)]

    def select_nodes(self, senders: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Keep the ghosts among `senders`, which are indices of atoms, and tell their owners. Returns an atom
        for each node, and the node of each sender."""
        owned_count = self._owned_count
        is_used = np.arange(owned_count + len(self._owner_ranks)) < owned_count
        is_used[candidates := self._candidates[senders]] = True
        ranks, rows = self._owner_ranks[is_used[owned_count:]], self._owner_rows[is_used[owned_count:]]
        bounds = np.searchsorted(ranks, [*self._sources, self.communicator.size])
        self._ghost_ranges = list(zip(self._sources, bounds, bounds[1:]))
        requests = [
            self.communicator.isend(rows[start:stop], rank) for rank, start, stop in self._ghost_ranges
        ]
        sent_rows = [self.communicator.recv(source=rank) for rank in self._destinations]
        for request in requests:
            request.wait()
        bounds = np.cumsum([0, *map(len, sent_rows)])
        self._sent_ranges = list(zip(self._destinations, bounds, bounds[1:]))
        self._sent_rows = torch.from_numpy(np.concatenate([rows[:0], *sent_rows]))
        self.sent_bytes = rows.nbytes
        atoms = np.empty(len(is_used), np.int64)
        atoms[self._candidates] = np.arange(len(self._candidates))
        return atoms[is_used], (np.cumsum(is_used) - 1)[candidates]

    def fill_ghost_rows(self, rows: torch.Tensor) -> None:
        ghosts, sent = rows[self._owned_count :], rows.index_select(0, self._sent_rows.to(rows.device))
        ghosts.copy_(self._swap(sent, self._sent_ranges, len(ghosts), self._ghost_ranges))

    def accumulate_ghost_rows(self, rows: torch.Tensor) -> None:
        ghosts = rows[self._owned_count :]
        received = self._swap(ghosts, self._ghost_ranges, len(self._sent_rows), self._sent_ranges)
        rows.index_add_(0, self._sent_rows.to(rows.device), received.to(rows.device))

    def _swap(
        self, sent: torch.Tensor, sent_ranges: Any, row_count: int, received_ranges: Any
    ) -> torch.Tensor:
        """A range is a rank, a start and a stop. A rank without atoms runs no model, so empty ones are left
        out."""
        sent, received = sent.detach().cpu(), sent.new_empty(row_count, *sent.shape[1:], device="cpu")
        transfers = (
            (self.communicator.Irecv, received, received_ranges),
            (self.communicator.Isend, sent, sent_ranges),
        )
        requests = [
            start_transfer(rows[start:stop].numpy(), rank)
            for start_transfer, rows, ranges in transfers
            for rank, start, stop in ranges
            if stop > start
        ]
        for request in requests:
            request.Wait()
        self.sent_bytes += sent.nbytes
        return received


def _find_positions(keys: np.ndarray, queries: np.ndarray) -> np.ndarray:
    order = np.argsort(keys)
    return order[np.searchsorted(keys, queries, sorter=order)]
