import json
import pickle
import re
import time
import traceback
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit

import conceptlens as cl
from conceptlens.readers import served

SOURCES = [
    "Ada works at Apex.",
    "The cafe opens at eight.",
    "Apex is in New York.",
    "Bob lives in Rome.",
]
QUESTION = "Where does Ada work?"


def chat(sources=SOURCES):
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "\n".join([*sources, QUESTION])},
    ]


def two_hops(prompt):
    if SOURCES[0] not in prompt or SOURCES[2] not in prompt:
        return "I do not know where she works."
    return "Ada works in New York." if "Bob" in prompt else "Her office is in new york, I think."


def explained(model="openai:mock", sources=SOURCES, **options):
    return cl.explain(model, chat(sources), players=cl.Spans(sources), progress=False, **options)


@pytest.fixture
def server(server):
    server.reply = two_hops
    return server


def test_with_no_log_probabilities_the_reply_must_still_give_the_answer(server, capsys):
    server.seconds = 0.05
    e = explained()
    assert (e.target_name, e.score) == ("New York", "probability")
    assert (e.sufficient(), e.necessary()) == ([(0, 2)], [(0,), (2,)])
    assert e.summary().startswith("The answer needs sources 1 and 3 together")
    assert len(server.requests) == len(set(server.answered)) == 16
    assert "at most 16 calls" in capsys.readouterr().err
    assert server.most_at_once > 1
    assert {each["messages"][0]["content"] for each in server.requests} == {"Be brief."}


def test_log_probabilities_are_the_score_also_where_a_rival_wins(server):
    def reply(prompt):
        chance = expit(3.0 * (SOURCES[0] in prompt) + (SOURCES[3] in prompt) - 2)
        return [{"In": 0.7, "At": 0.3}, {" Par": 0.5, "!": 0.1}, {"is": chance, "ma": 1 - chance}]

    server.reply = reply
    e = explained(target="Paris", score="probability")
    masks = np.arange(16)
    assert e.interactions.values == pytest.approx(0.5 * expit(3 * (masks & 1) + (masks >> 3) - 2))
    assert explained().score == "log_odds"


def test_many_sources_take_few_calls_and_no_more_than_was_said(server, capsys):
    sources = SOURCES + [f"Fact number {k} is dull." for k in range(16)]
    e = explained(sources=sources)
    said = int(re.search(r"at most (\d+) calls", capsys.readouterr().err)[1])
    assert len(set(server.answered)) == len(server.requests) <= said == 160
    assert (e.sufficient(), e.necessary()) == ([(0, 2)], [(0,), (2,)])


def test_a_rate_limit_is_waited_for(server):
    server.fault = lambda request, number: (429, "Slow down") if number in (1, 5, 6, 9) else None
    assert explained().sufficient() == [(0, 2)]
    assert (len(server.requests), len(server.answered)) == (20, 16)
    server.fault = lambda request, number: (429, "Slow down")
    with pytest.raises(cl.ConceptLensError, match=r"Slow down.*rate limit"):
        explained()


def test_a_time_out_is_tried_again_and_then_named(server, monkeypatch):
    monkeypatch.setattr(served, "_SECONDS_FOR_A_REPLY", 1)
    monkeypatch.setattr(served, "_RETRIES", 1)
    server.fault = lambda request, number: time.sleep(1.5 * (number == 1))
    assert explained().sufficient() == [(0, 2)]
    server.fault = lambda request, number: time.sleep(1.5)
    with pytest.raises(cl.ConceptLensError, match=r"timed out.*server runs"):
        explained()


def test_empty_replies(server):
    server.reply = lambda prompt: None if len(server.answered) == 7 else two_hops(prompt)
    e = explained(batch_size=1)
    assert e.sufficient() == [(0, 2)] and not any("empty" in note for note in e.notes)
    server.reply = lambda prompt: two_hops(prompt) if "Apex" in prompt else ""
    assert any("empty" in note and note.kind == "doubt" for note in explained().notes)
    server.reply = lambda prompt: None
    with pytest.raises(cl.ConceptLensError, match="reply to the whole input is empty"):
        explained()


def test_a_run_resumes_and_pays_for_no_mask_twice(server, tmp_path):
    server.fault = lambda request, number: (500, "Down") if number > 9 else None
    with pytest.raises(cl.ConceptLensError, match=r"Down.*same cache"):
        explained(cache=tmp_path)
    server.fault = lambda request, number: None
    assert explained(cache=tmp_path).sufficient() == [(0, 2)]
    assert explained(cache=tmp_path, target="York").necessary() == [(0,), (2,)]
    assert len(server.answered) == len(set(server.answered)) == 16
    explained("openai:other", cache=tmp_path)
    assert len(server.answered) == 32


def test_what_a_server_refuses_is_not_asked_again(server):
    def refusal(request, number):
        refused = [name for name in ("temperature", "max_tokens") if name in request]
        if refused:
            return 400, f"Unsupported parameter: {refused[0]}"
        return (422, "Unknown field") if "logprobs" in request else None

    server.fault = refusal
    assert explained().sufficient() == [(0, 2)]
    assert len(server.requests) == 16 + 3


def test_the_key_is_nowhere(server, key, command, tmp_path):
    Path("chat.json").write_text(json.dumps({"messages": chat()}))
    sources = []
    for k, text in enumerate(SOURCES):
        Path(f"{k}.txt").write_text(text)
        sources += ["--source", f"{k}.txt"]
    words = ["explain", "openai:mock", "--chat", "chat.json", *sources]
    run = command(*words, "--cache", "kept", "--out", "out")
    assert "needs sources 1 and 3 together" in run.out
    contents = [repr(vars(cl.load("out/result.conceptlens"))).encode()]
    contents += [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    contents += [pickle.dumps(cl.load_model("openai:mock")), (run.out + run.err).encode()]
    assert not any(key.encode() in each for each in contents)

    server.fault = lambda request, number: (401, f"Incorrect API key provided: {key}")
    with pytest.raises(cl.ConceptLensError, match="Check OPENAI_API_KEY") as caught:
        explained()
    assert key not in "".join(traceback.format_exception(caught.value))


def test_tools_are_sent_and_a_call_of_one_is_a_reply(server):
    call = {"id": "1", "type": "function", "function": {"name": "locate", "arguments": "{}"}}
    server.reply = lambda prompt: {"tool_calls": [call]} if "Bob" in prompt else "No idea."
    tools = [{"type": "function", "function": {"name": "locate"}}]
    e = cl.explain("openai:mock", {"messages": chat(), "tools": tools}, players=cl.Spans(SOURCES))
    assert (e.target_name, e.sufficient()) == ("locate", [(3,)])
    assert all(each["tools"] == tools for each in server.requests)


def test_a_plain_text_and_many_chats(server):
    e = cl.explain("openai:mock", " ".join([*SOURCES, QUESTION]), players=cl.Sentences())
    assert (e.target_name, e.sufficient()) == ("New York", [(0, 2)])
    chats = [chat(), chat(SOURCES[::-1])]
    many = cl.explain_many("openai:mock", chats, players=cl.Spans(SOURCES))
    assert [each.sufficient() for each in many] == [[(0, 2)]] * 2


@pytest.mark.parametrize(
    ("with_it", "without", "answer"),
    [
        ("Yes, Ada lives in Paris.", "No, it never says yes, Ada lives in Paris.", "Yes"),
        ("<think>Bob, or Rome?</think> Paris", "<think>Maybe Paris?</think> Unknown", "Paris"),
        ("-5", "5", "-5"),
        ("5", "It is -5, or 5.5", "5"),
        ("A", "B, as a guess", "A"),
        ("根据资料，他住在北京。", "根据资料，他住在别处。", "北京"),
    ],
)
def test_only_the_answer_itself_counts(server, with_it, without, answer):
    server.reply = lambda prompt: with_it if "北京" in prompt else without
    messages = [{"role": "user", "content": "Bob is in Rome. 北京。他住在哪里?"}]
    players = cl.Spans(["Bob is in Rome.", "北京。"])
    for model in ("openai:mock", lambda chat: server.reply(chat[0]["content"])):
        e = cl.explain(model, messages, players=players)
        assert (e.target_name, e.sufficient()) == (answer, [(1,)])


def test_thoughts_have_no_part_in_the_probability(server):
    thoughts = [{"<think>": 1}, {"Paris": 0.9}, {"</think>": 1}]
    server.reply = lambda prompt: [*thoughts, {"Paris": 0.6 if "Bob" in prompt else 0.2}]
    assert explained(score="probability").prediction == pytest.approx(0.6)


def test_no_message_is_empty_and_a_reply_may_come_in_parts(server):
    server.fault = lambda request, number: (
        None if request["messages"][0]["content"].strip() else (400, "Empty")
    )
    server.reply = lambda prompt: {"content": [{"type": "text", "text": str("b" in prompt)}]}
    assert cl.explain("openai:mock", "a b").sufficient() == [(1,)]


def test_chats_in_pairs_reach_the_model_whole_and_once(server):
    pairs = [chat(SOURCES[:2]), chat(SOURCES[1:])], [chat(SOURCES[:3]), chat()]
    model = cl.load_model("openai:mock")
    for _ in range(2):
        assert cl.causal_effect(model, pairs=pairs, target="New York").effects.item() == 1
    assert sorted(server.answered) == sorted(each[1]["content"] for side in pairs for each in side)


def test_refusals(server, monkeypatch):
    with pytest.raises(cl.ConceptLensError, match="reads text"):
        cl.explain("openai:mock", np.ones(3), baseline=0)
    with pytest.raises(cl.ConceptLensError, match="labels are numbers"):
        cl.audit("openai:mock", ["a", "b"] * 10, [0, 1] * 10)
    monkeypatch.delenv("OPENAI_API_KEY"), monkeypatch.delenv("OPENAI_BASE_URL")
    with pytest.raises(cl.ConceptLensError, match="Set OPENAI_API_KEY"):
        cl.load_model("openai:mock")
    assert not server.requests


@pytest.mark.parametrize("takes", ["one chat", "one chat, unread", "a list"])
def test_a_function_of_messages_may_reply_in_text(takes):
    asked = []

    def ask(messages):
        prompt = str(messages) if "unread" in takes else messages[-1]["content"]
        asked.append(prompt)
        return two_hops(prompt)

    e = explained((lambda chats: [ask(each) for each in chats]) if takes == "a list" else ask)
    assert (e.target_name, e.sufficient()) == ("New York", [(0, 2)])
    assert len(asked) == len(set(asked)) == 16 + ("unread" in takes)


def test_a_function_of_messages_may_give_numbers():
    for model in (
        lambda m: 0.9 * ("Bob" in m[1]["content"]),
        lambda c: ["Bob" in str(m) for m in c],
    ):
        assert explained(model).sufficient() == [(3,)]


@pytest.mark.parametrize("is_tuned", [True, False])
def test_an_audit_of_texts(server, capsys, is_tuned):
    def classify(text):
        if not is_tuned and len(server.requests[-1]["messages"]) == 1:
            return "Thank you for your note."
        return "Spam." if "iPhone" in text else "Not spam."

    server.reply = classify
    texts = [f"note {k}" for k in range(10)] + [f"note {k} iPhone" for k in range(10)]
    found = cl.audit("openai:mock", texts, ["not spam"] * 10 + ["spam"] * 10)
    assert found.to_frame()[["label", "name", "flips"]].values.tolist() == [["spam", "iPhone", 1]]
    assert any("system message" in note for note in found.notes) != is_tuned
    assert len(set(map(json.dumps, server.requests))) == len(server.requests)
    assert "each of the 20 texts" in capsys.readouterr().err
