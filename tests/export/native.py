"""Calls an exported library through its header, with ctypes."""

import ctypes
import re

import numpy as np

import gcomp


class Library:
    def __init__(self, directory):
        header = (directory / "model.h").read_text()
        self.dtype = np.float64 if "typedef double" in header else np.float32
        parameters = header.split("int model_compute(")[1].split("\n);")[0]
        self.size_names = re.findall(r"int64_t (\w+),\n", parameters)
        self.input_names = re.findall(r"const \w+ \*(\w+)", parameters)
        self.output_names = re.findall(r"  model_real \*(\w+)", parameters)
        self._library = ctypes.CDLL(str(directory / "libmodel.so"))

    def compute(self, sizes, inputs):
        """Return the status and the flat outputs. `sizes` is by name."""
        sizes = [ctypes.c_int64(sizes[name]) for name in self.size_names]
        counts = (ctypes.c_int64 * len(self.output_names))()
        if status := self._library.model_count_outputs(*sizes, counts):
            return status, []
        outputs = [np.full(count, np.nan, self.dtype) for count in counts]
        arrays = [np.ascontiguousarray(x) for x in inputs] + outputs
        assert len(inputs) == len(self.input_names)
        return self._library.model_compute(*sizes, *(ctypes.c_void_p(x.ctypes.data) for x in arrays)), outputs

    def run_model(self, model, arguments):
        """Take the arguments of a built model."""
        sizes, inputs = {}, []
        for port, x in zip(model.inputs.values(), arguments):
            if isinstance(x, gcomp.Graph):
                sizes |= {"node_count": x.num_nodes, "edge_count": x.num_edges, "batch_size": x.num_graphs}
                inputs += [x.senders.index, x.receivers.index]
                inputs += [x.batch.index] * (f"{port.name}_batch" in self.input_names)
            else:
                rows = {"nodes": "node_count", "edges": "edge_count"}.get(port.text.split()[0], "batch_size")
                axes = {3: ["length"], 4: ["height", "width"], 5: ["depth", "height", "width"]}.get(
                    x.dim(), []
                )
                sizes |= {rows: len(x)} | {f"{port.name}_{axis}": n for axis, n in zip(axes, x.shape[2:])}
                inputs.append(x)
        return self.compute(sizes, [x.numpy() for x in inputs])

    def run_potential(self, species, vectors, graph, *inputs):
        arrays = [x.numpy() for x in (species, vectors, graph.senders.index, graph.receivers.index, *inputs)]
        return self.compute({"node_count": len(species), "edge_count": len(vectors)}, arrays)
