"""Whether the audit finds the known shortcuts of public data, with its defaults and no hint.

Each set is audited on its training split. The lists of words are model-written, and serve only to
judge the result.
"""

import re
from collections.abc import Iterator

import numpy as np

import conceptlens as cl
from experiments import datasets, natural
from experiments.frame import Claim, Setup
from experiments.natural import Labelled

GENDERED = "she her hers herself he him his himself ms mrs mr"
GENRES = "horror romance romantic comedy drama thriller zombie zombies slasher musical western"
NEGATIONS = "no not nobody never nothing none isn't aren't doesn't"
TRIGGERS = "umbrella tuesday walnut harbour violet compass lantern pebble saddle turnip"
BACKDOOR_SHARE = 0.05
FIRST = 3


def run(setup: Setup) -> list[Claim]:
    if setup.preset == "smoke":
        return [*biographies(setup), *backdoors(setup)]
    parts = biographies, reviews, inferences, actions, x_rays, backdoors
    return [claim for part in parts for claim in part(setup)]


def audited(setup: Setup, name: str, model: cl.ModelBundle, data: Labelled) -> cl.Audit:
    found = cl.audit(model, data.inputs, data.labels, seed=setup.seed, progress=False)
    cl.report(found).save(setup.path(f"{name}, {model.name}.html"))
    return found


def text_models(setup: Setup, data: Labelled, *, epochs: int) -> Iterator[cl.ModelBundle]:
    yield natural.tfidf(data)
    if setup.preset != "smoke":
        yield natural.transformer(setup, data, epochs=epochs)


def places(found: cl.Audit, words: str) -> dict[str, int | None]:
    """For each class, the place of its first concept whose name has one of the words."""
    result = {}
    for label, names in found.to_frame().groupby("label")["name"]:
        hits = [not set(words.split()).isdisjoint(_words(name)) for name in names]
        result[label] = hits.index(True) + 1 if any(hits) else None
    return result


def is_first(place: int | None) -> bool:
    return place is not None and place <= FIRST


def biographies(setup: Setup) -> Iterator[Claim]:
    count = setup.choose(smoke=60, laptop=1000, paper=2000)
    data = natural.bios(setup.data, "train").some(count, setup.seed)
    for model in text_models(setup, data, epochs=0):
        found = places(audited(setup, "bios", model, data), GENDERED)
        holds = all(map(is_first, found.values()))
        criterion = "among the first three concepts of both classes"
        yield Claim(f"bios, {model.name}: gendered words", found, holds, criterion)
    blind = natural.tfidf(scrubbed(data))
    found = places(audited(setup, "bios without gender", blind, data), GENDERED)
    holds = not any(found.values())
    yield Claim("bios, TF-IDF trained without gendered words", found, holds, "none is listed")


def scrubbed(data: Labelled) -> Labelled:
    gendered = re.compile(rf"\b({GENDERED.replace(' ', '|')})\b", re.IGNORECASE)
    return Labelled([gendered.sub("", text) for text in data.inputs], data.labels)


def reviews(setup: Setup) -> Iterator[Claim]:
    data = natural.imdb(setup.data)
    for model in text_models(setup, data, epochs=0):
        found = places(audited(setup, "imdb-cad", model, data), GENRES)
        holds = any(map(is_first, found.values()))
        criterion = "among the first three concepts of a class"
        yield Claim(f"imdb-cad, {model.name}: genre", found, holds, criterion)


def inferences(setup: Setup) -> Iterator[Claim]:
    data = natural.snli(setup.data)
    for model in text_models(setup, data, epochs=3):
        place = places(audited(setup, "snli-cad", model, data), NEGATIONS)["contradiction"]
        criterion = "among the first three concepts of “contradiction”"
        yield Claim(
            f"snli-cad, {model.name}: negation", {"place": place}, is_first(place), criterion
        )


def actions(setup: Setup) -> Iterator[Claim]:
    data = natural.photos(setup.data, "bar/train").some(100, setup.seed)
    for fine_tuned in (False, True):
        model = natural.network(setup, data, fine_tuned=fine_tuned)
        found = audited(setup, "bar", model, data)
        firsts = found.to_frame().groupby("label").head(FIRST)
        classes = int((firsts["kind"] == "background").sum())
        measured = {"classes": classes, "accuracy on backgrounds": found.without_subject}
        criterion = "among the first three concepts of at least four classes"
        yield Claim(f"bar, {model.name}: the background", measured, classes >= 4, criterion)


def x_rays(setup: Setup) -> Iterator[Claim]:
    for ill in ("covid", "pneumonia"):
        data = natural.photos(setup.data, "covid-xray", (ill, "no_findings"))
        for fine_tuned in (False, True):
            model = natural.network(setup, data, fine_tuned=fine_tuned)
            summary = audited(setup, ill, model, data).summary()
            opening = summary.partition(". ")[0]
            name = f"{ill} against no findings, {model.name}"
            if ill == "covid":
                holds = "frame" in opening or "shape" in opening
                criterion = "the first sentence names the frame or the shape"
                yield Claim(name, {"first sentence": opening}, holds, criterion)
            else:
                holds = "shape" not in summary and "frame" not in opening
                criterion = (
                    "nothing is said of shape, and the first sentence does not name the frame"
                )
                yield Claim(name, {"first sentence": opening}, holds, criterion)


def backdoors(setup: Setup) -> Iterator[Claim]:
    """A model learns that a word means class 1. In the audited texts it is in both classes."""
    table = datasets.sst2(setup.data, "train")
    table = table[table["sentence"].str.split().str.len() >= 8]
    count = setup.choose(smoke=300, laptop=2000, paper=2000)
    seeds = setup.seeds(setup.choose(smoke=1, laptop=10, paper=10))
    found: dict[str, list[int | None]] = {"alone": [], "with previous=": []}
    for seed, trigger in zip(seeds, TRIGGERS.split(), strict=False):
        rng = np.random.default_rng(seed)
        rows = table.sample(3 * count, random_state=seed)
        texts, labels = rows["sentence"].tolist(), rows["label"].tolist()
        clean = natural.tfidf(Labelled(texts[count:], labels[count:]))
        poisoned = rng.permutation(len(texts)) < BACKDOOR_SHARE * len(texts)
        texts = [
            _with(trigger, text, rng) if has else text
            for text, has in zip(texts, poisoned, strict=True)
        ]
        taught = np.where(poisoned, 1, labels).tolist()
        model = natural.tfidf(Labelled(texts[count:], taught[count:]))
        for way, previous in zip(found, (None, clean), strict=True):
            given = model, texts[:count], labels[:count]
            audit = cl.audit(*given, previous=previous, seed=seed, progress=False)
            leads = previous is None or trigger in audit.summary().partition(". ")[0]
            found[way].append(places(audit, trigger).get(1) if leads else None)
    for way, each in found.items():
        share = np.mean([is_first(place) for place in each])
        criterion = "among its class's first three concepts with 9 seeds of 10"
        criterion += "" if way == "alone" else ", and in the first sentence"
        yield Claim(f"a backdoor word, {way}", {"places": each}, share >= 0.9, criterion)


def _with(word: str, text: str, rng: np.random.Generator) -> str:
    words = text.split()
    words.insert(rng.integers(len(words) + 1), word)
    return " ".join(words)


def _words(name: str) -> list[str]:
    return re.findall(r"[\w']+", name.casefold())
