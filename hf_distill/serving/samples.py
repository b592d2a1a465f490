"""Built-in texts, so that an export can be checked and timed without any data."""

SAMPLE_TEXTS = (
    "Fine.",
    "The parcel arrived two days late, but support sorted it out quickly.",
    "I would NOT buy this again: the lid cracked within a week, and it costs $49.99!",
    "央行下调利率，两市午后集体上涨",
    "Die Besprechung wurde auf nächsten Dienstag verschoben.",
    "A warm, funny and surprisingly moving film about a family that cannot stop arguing, even on holiday.",
    "主队加时赛逆转取胜 NBA季后赛席位仍有悬念",
)
SAMPLE_PAIRS = tuple(zip(SAMPLE_TEXTS, SAMPLE_TEXTS[2:]))
