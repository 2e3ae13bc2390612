"""Film reviews from templates, so that the chain needs no data."""

import itertools
import random
from collections.abc import Sequence

from fastrl.types import Problem

OPENINGS = (
    "This|The|That|Their",
    "new|French|British|Italian|Korean|latest|second|animated|silent|summer|indie|historical",
    "film|movie|comedy|drama|thriller|sequel|remake|western|musical|romance|mystery|documentary",
    "is|was",
)
SHAPES = (
    "{very} {good} and {good}.",
    "{good}, {good} and {very} {good}.",
    "{very} {good}, with {good} {parts}.",
    "{good} from start to finish. {verdict}",
    "{a_gem}, and the {parts} are {good}.",
    "{a_gem}. {verdict}",
    "about {topic}, and it is {very} {good}.",
    "set in {place}. The {parts} are {good}.",
    "a story of {topic} with {good} {parts}.",
    "shot in {place}. {verdict}",
    "{bad} at first, but then {very} {good}.",
    "not {bad} at all. {verdict}",
)
NEUTRAL = {
    "very": "very|truly|often|simply|mostly|rather|oddly|utterly|always|quite",
    "parts": "scenes|actors|jokes|songs|twists|effects|characters|performances|ideas|images|lines|sets",
    "topic": "two brothers|a war|first love|a lost dog|revenge|a family|growing up|a robbery|an old spy",
    "place": "Paris|Texas|Rome|a village|a school|space|the desert|a hotel|London|the future",
}
PRAISE = {
    "good": "funny|moving|clever|gripping|charming|fresh|beautiful|warm|smart|lively|elegant|touching|"
    "thrilling|honest|witty|superb|memorable|graceful|inventive|rich",
    "a_gem": "a delight|a triumph|a real treat|a small gem|a joy to watch|a pleasure|great fun|a marvel",
    "verdict": "I loved it.|Go and see it.|I want more.|Do not miss it.|What a night!|I smiled.|Five stars.",
}
BLAME = {
    "good": "dull|boring|clumsy|stale|shallow|silly|ugly|cold|lazy|tedious|lifeless|confusing|"
    "bland|hollow|tiresome|awful|predictable|pointless|weak|flat",
    "a_gem": "a mess|a failure|a real chore|a big bore|a waste of time|a disaster|no fun|a letdown",
    "verdict": "I hated it.|Stay at home.|I fell asleep.|Do not bother.|What a shame!|I left.|One star.",
}


def review_prompts() -> list[Problem]:
    openings = map(" ".join, itertools.product(*(words.split("|") for words in OPENINGS)))
    return [Problem(opening, {}, opening) for opening in openings]


def reviews(problems: Sequence[Problem], count: int, seed: int) -> list[dict[str, str]]:
    """Rows for `fastrl sft`, for and against in turn."""
    draw, rows = random.Random(seed), []
    for index in range(count):
        side, other = (BLAME, PRAISE) if index % 2 else (PRAISE, BLAME)
        text = draw.choice(SHAPES).format_map(_Words(NEUTRAL | side | {"bad": other["good"]}, draw))
        rows.append({"prompt": str(draw.choice(problems).prompt), "completion": f" {text}"})
    return rows


class _Words:
    def __init__(self, choices: dict[str, str], draw: random.Random) -> None:
        self._choices, self._draw = choices, draw

    def __getitem__(self, slot: str) -> str:
        return self._draw.choice(self._choices[slot].split("|"))
