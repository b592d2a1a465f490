"""Pairing the tokens of two tokenizers through the characters that they cover."""

from tokenizers import Encoding

UNALIGNED = -1


def align_tokens(student: Encoding, teacher: Encoding) -> list[int]:
    """For each real token of the student, the position of the teacher's token that holds its last character.

    Special tokens cover no characters: the first is paired with the teacher's first, and the last with its last.
    """
    owners = {
        (segment, character): position
        for position, (segment, (start, end)) in enumerate(zip(teacher.sequence_ids, teacher.offsets))
        for character in range(start, end)
    }
    positions = [
        owners.get((segment, end - 1), UNALIGNED) for segment, (_, end) in zip(student.sequence_ids, student.offsets)
    ]
    real = [position for position, is_real in enumerate(teacher.attention_mask) if is_real]
    for edge in (0, -1):
        if positions and student.sequence_ids[edge] is None and teacher.sequence_ids[real[edge]] is None:
            positions[edge] = real[edge]
    return positions
