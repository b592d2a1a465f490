"""One class for each text, or for each pair of texts."""

from transformers import AutoModelForSequenceClassification

from hf_distill.tasks.base.classifying import Classifying
from hf_distill.tasks.base.groups import is_group
from hf_distill.tasks.base.training import Example, label_of


class TextClassification(Classifying):
    name = pipeline_tag = exported_as = "text-classification"
    model_class, head = AutoModelForSequenceClassification, "SequenceClassification"
    is_one_class_for_a_text, variants = True, 3

    def suits_example(self, example: Example) -> bool:
        return not (isinstance(label_of(example), float | list) or is_group(example))
