"""Assigns the intermediate tensors of a program to buffers, which tensors with disjoint lifetimes share."""

from dataclasses import replace
from math import prod
from typing import NamedTuple

from gcomp.program.ir import Extent, ExternCall, KernelNode, Node, Program, ProgramCall, Value, is_call


class BufferAssignment(NamedTuple):
    """Buffer n has `shapes[n]`: a row count and a width. `buffers` maps each intermediate to its buffer."""

    buffers: dict[Value, int]
    shapes: list[tuple[Extent, int]]


def assign_buffers(program: Program) -> BufferAssignment:
    """A tensor takes the free buffer with its row count whose width is closest, and widens it if
    necessary."""
    buffers, shapes, free = dict[Value, int](), list[tuple[Extent, int]](), list[int]()
    for node in program.nodes:
        for value in node.outputs:
            if value in program.outputs:
                continue
            rows = value.shape[0] if isinstance(value.shape[0], str) else 1
            width = prod(extent for extent in value.shape if isinstance(extent, int))
            if candidates := [number for number in free if shapes[number][0] == rows]:
                free.remove(number := min(candidates, key=lambda n: abs(shapes[n][1] - width)))
                shapes[number] = rows, max(width, shapes[number][1])
            else:
                number = len(shapes)
                shapes.append((rows, width))
            buffers[value] = number
        free += [buffers[value] for value in program.list_last_uses(node) if value in buffers]
    return BufferAssignment(buffers, shapes)


def add_in_place(program: Program) -> Program:
    """Let each `add` overwrite a term that a kernel or another `add` has allocated for it alone."""

    def rewrite(node: Node) -> Node:
        if not (isinstance(node, ExternCall) and node.function == "add" and len(node.inputs) == 2):
            return node
        for first, second in (node.arguments, node.arguments[::-1]):
            producer = program.producers.get(first)
            is_fresh = isinstance(producer, KernelNode | ProgramCall) or is_call(producer, "add")
            if is_fresh and program.users[first] == [node] and first not in program.outputs:
                return replace(node, function="add_in_place", arguments=(first, second))
        return node

    return program.replace_nodes(map(rewrite, program.nodes))
