"""What a model reads for one row: a text, or a pair of texts."""

Text = str | tuple[str, str]


def parts(text: Text) -> tuple[str, ...]:
    return (text,) if isinstance(text, str) else text
