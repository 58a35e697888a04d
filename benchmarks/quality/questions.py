"""Generates questions, each about one fact in one of several similar documents.

Similar documents are the hard case for reused document KV, because the model must attribute each
fact to the right subject.
"""

import random
from dataclasses import dataclass

SYSTEM_PROMPT = "Answer the question from the documents below."
DOCUMENTS_IN_A_PROMPT = 6
_DOCUMENTS_IN_A_CORPUS = 12


@dataclass(frozen=True)
class Fact:
    sentence: str  # In the templates, {name} is the subject and {value} is one of `values`.
    question: str
    answer_start: str
    values: str


@dataclass(frozen=True)
class Template:
    names: str
    opening: str
    facts: tuple[Fact, ...]
    filler: tuple[str, ...]


@dataclass(frozen=True)
class Question:
    documents: list[str]
    text: str
    answer_start: str
    answer: str


_CITIES = "Lisbon Oslo Dublin Vienna Cairo Madrid Boston Sydney Toronto Athens Prague Tokyo"
_COLOURS = "red blue green yellow purple orange black white pink brown grey silver"
_MONTHS = "January February March April May June July August September October November December"
_GOODS = "coffee timber wool copper salt rice cotton sugar coal tea glass paper"
_ANIMALS = "horse rabbit tiger wolf bear eagle fox lion deer whale snake monkey"

# The rule of `repair` and its default share were tuned on these templates.
TUNING = (
    Template(
        "Alder Birch Cedar Hazel Juniper Laurel Maple Olive Poplar Rowan Spruce Willow",
        "{name} House is a small hotel.",
        (
            Fact(
                "It stands in the old centre of {value}.",
                "In which city is {name} House?",
                "{name} House is in the city of",
                _CITIES,
            ),
            Fact(
                "The front door of {name} House is painted {value}.",
                "What colour is the front door of {name} House?",
                "The front door of {name} House is",
                _COLOURS,
            ),
            Fact(
                "The hotel closes for repairs every {value}.",
                "In which month does {name} House close for repairs?",
                "{name} House closes for repairs in",
                _MONTHS,
            ),
        ),
        (
            "Guests often praise the breakfast, which is served until late in the morning.",
            "The rooms are quiet, and most of them look onto a courtyard.",
            "There is no lift, so the staff carry the luggage up the stairs.",
            "A family has run the place for three generations.",
            "Bicycles can be borrowed at the desk for no charge.",
            "The lounge has a fireplace and a shelf of well-worn books.",
            "Rooms should be booked several weeks ahead.",
        ),
    ),
    Template(
        "Aurora Beacon Comet Dolphin Emerald Falcon Glory Horizon Icarus Jupiter Kestrel Liberty",
        "The {name} is a merchant ship.",
        (
            Fact(
                "The {name} carries a cargo of {value}.",
                "What cargo does the {name} carry?",
                "The {name} carries a cargo of",
                _GOODS,
            ),
            Fact(
                "Her home port is {value}.",
                "What is the home port of the {name}?",
                "The home port of the {name} is",
                _CITIES,
            ),
            Fact(
                "The flag of the {name} shows a {value}.",
                "Which animal is on the flag of the {name}?",
                "The flag of the {name} shows a",
                _ANIMALS,
            ),
        ),
        (
            "The crew sleep in narrow cabins below the main deck.",
            "Her engines were replaced after a long and stormy winter.",
            "She is slow, but has never missed a day of delivery.",
            "The captain keeps a careful log of wind and weather.",
            "Rust is scraped from the hull whenever she lies in dock.",
            "A voyage takes about three weeks in fair conditions.",
            "The cook is said to be the best in the whole fleet.",
        ),
    ),
)

HELD_OUT = (
    Template(
        "Apex Bolt Crown Delta Echo Forge Granite Harbor Iris Jade Keystone Lotus",
        "Report on the {name} company.",
        (
            Fact(
                "{name} makes most of its money by trading {value}.",
                "What does {name} trade?",
                "{name} makes its money by trading",
                _GOODS,
            ),
            Fact(
                "The firm has its head office in {value}.",
                "Where is the head office of {name}?",
                "The head office of {name} is in",
                _CITIES,
            ),
            Fact(
                "The owners of {name} meet once a year, in {value}.",
                "In which month do the owners of {name} meet?",
                "The owners of {name} meet in the month of",
                _MONTHS,
            ),
        ),
        (
            "Sales grew a little last year, though costs grew as well.",
            "The accounts were checked by an outside auditor, who found nothing amiss.",
            "Most of the staff have been there for more than a decade.",
            "A new warehouse is planned, but no site has been chosen.",
            "Customers are mainly small shops that order by telephone.",
            "The board wants to pay off its loans before it expands.",
            "Competition has become harder since the tariffs were lowered.",
        ),
    ),
    Template(
        "Ashford Brookvale Clifton Dunmore Elmwood Fairview Glendale Hilltop Kingsway Lakeside "
        "Northgate Oakridge",
        "About {name} School.",
        (
            Fact(
                "Pupils at {name} wear a {value} uniform.",
                "What colour is the uniform at {name} School?",
                "The colour of the uniform at {name} School is",
                _COLOURS,
            ),
            Fact(
                "The school's mascot is a {value}.",
                "What is the mascot of {name} School?",
                "The mascot of {name} School is a",
                _ANIMALS,
            ),
            Fact(
                "Each year the oldest class of {name} travels to {value}.",
                "Where does the oldest class of {name} School travel?",
                "The oldest class of {name} School travels to",
                _CITIES,
            ),
        ),
        (
            "Lessons begin at eight and end in the middle of the afternoon.",
            "The library was rebuilt with money that the parents raised.",
            "Classes are small, and every child learns an instrument.",
            "Lunch is cooked on the premises and eaten in the main hall.",
            "Many of the teachers were once pupils there themselves.",
            "The playing field floods whenever it rains for long.",
            "Homework is set twice a week and marked the next day.",
        ),
    ),
)


def questions(
    templates: tuple[Template, ...], count: int, seed: int, subjects: int = 1
) -> list[Question]:
    """Return `count` questions.

    Each samples its documents, in random order, from the corpus of one template. With several
    `subjects`, a question asks the same about each subject, and the answer for one of them is
    checked.
    """
    generator = random.Random(seed)
    corpora = [_corpus(template, generator) for template in templates]
    made = []
    for number in range(count):
        template, corpus = templates[number % len(templates)], corpora[number % len(templates)]
        chosen = generator.sample(corpus, DOCUMENTS_IN_A_PROMPT)
        name, values, _ = generator.choice(chosen)
        fact = generator.choice(template.facts)
        names = [name]
        for _ in range(subjects - 1):
            other = generator.choice([each for each, _, _ in chosen if each not in names])
            names.insert(generator.randrange(len(names) + 1), other)
        made.append(
            Question(
                [text for _, _, text in chosen],
                " ".join(fact.question.format(name=each) for each in names),
                fact.answer_start.format(name=name),
                " " + values[fact],
            )
        )
    return made


def _corpus(template: Template, generator: random.Random) -> list[tuple[str, dict[Fact, str], str]]:
    """Return each document's subject, fact values and text. No two documents share a value."""
    drawn = {
        fact: generator.sample(fact.values.split(), _DOCUMENTS_IN_A_CORPUS)
        for fact in template.facts
    }
    corpus = []
    for number, name in enumerate(template.names.split()):
        values = {fact: drawn[fact][number] for fact in template.facts}
        sentences = [fact.sentence.format(name=name, value=values[fact]) for fact in template.facts]
        sentences += generator.sample(template.filler, 4)
        generator.shuffle(sentences)
        corpus.append(
            (name, values, " ".join([template.opening.format(name=name), *sentences]) + "\n\n")
        )
    return corpus
