"""Which layer or module of the student learns from which of the teacher."""

from collections.abc import Sequence

from hf_distill.errors import DistillError
from hf_distill.parsing import Feature, LayerMap


def layer_pairs(layer_map: LayerMap, student_depth: int, teacher_depth: int) -> Sequence[tuple[Feature, Feature]]:
    """(student, teacher) pairs. A number indexes `hidden_states`: 0 is the embedding output and k that of layer k."""
    if isinstance(layer_map, str):
        if not (student_depth and teacher_depth):
            raise DistillError(
                f"The {'teacher' if student_depth else 'student'} has no numbered layers for layer_map={layer_map!r}. "
                "Name the modules to compare, as in layer_map=[('lstm', 12)], or use no term on features."
            )
        layers, offset = range(1, student_depth + 1), teacher_depth - student_depth
        if layer_map == "uniform":
            return [(layer, -(-layer * teacher_depth // student_depth)) for layer in layers]
        return [(layer, layer + offset) for layer in layers if layer + offset > 0]
    for pair in layer_map:
        for role, layer, depth in zip(("student", "teacher"), pair, (student_depth, teacher_depth), strict=True):
            if isinstance(layer, int) and depth and not 0 <= layer <= depth:
                raise DistillError(
                    f"layer_map has the pair {pair}, but the {role} has no layer {layer}. "
                    f"Use 0 (its embeddings) to {depth} (its last layer)."
                )
    # In a model without numbered layers, such as an `nn.Sequential`, a number is a module's name.
    return [
        (ours if student_depth else str(ours), theirs if teacher_depth else str(theirs)) for ours, theirs in layer_map
    ]
