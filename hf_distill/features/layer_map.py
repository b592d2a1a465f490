"""Which layer of the student learns from which layer of the teacher."""

from collections.abc import Sequence

from hf_distill.errors import DistillError

LayerMap = str | Sequence[tuple[int, int]]


def layer_pairs(layer_map: LayerMap, student_depth: int, teacher_depth: int) -> list[tuple[int, int]]:
    """(student, teacher) indices into `hidden_states`: 0 is the embedding output and k the output of layer k."""
    layers = range(1, student_depth + 1)
    if layer_map == "uniform":
        return [(layer, -(-layer * teacher_depth // student_depth)) for layer in layers]
    if isinstance(layer_map, str):
        offset = teacher_depth - student_depth
        return [(layer, layer + offset) for layer in layers if layer + offset > 0]
    for pair in layer_map:
        for role, layer, depth in zip(("student", "teacher"), pair, (student_depth, teacher_depth), strict=True):
            if not 0 <= layer <= depth:
                raise DistillError(
                    f"layer_map has the pair {pair}, but the {role} has no layer {layer}. "
                    f"Use 0 (its embeddings) to {depth} (its last layer)."
                )
    return list(layer_map)
