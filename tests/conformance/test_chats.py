"""Chats, against the template and the model as transformers itself calls them."""

import copy
import json

import pytest
import torch

import conceptlens as cl
from tests.conformance.oracle import assert_explains
from tests.conformance.test_transformers import BYTES, DECODER, built, transformers

TOKENIZER = copy.deepcopy(BYTES)
TOKENIZER.chat_template = (
    "{% if tools %}tools:{{ tools[0].function.name }}{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}:"
    "{% if m.content is string %}{{ m.content }}"
    "{% elif m.content %}{% for part in m.content %}{{ part.text }};{% endfor %}{% endif %}"
    "{% if m.tool_calls %}{{ m.tool_calls[0].function.name }}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
SETTINGS = {**DECODER, "vocab_size": len(TOKENIZER), "pad_token_id": 1, "eos_token_id": 2}
FOUR = TOKENIZER.convert_tokens_to_ids("4")
TOOLS = [{"type": "function", "function": {"name": "add"}}]
CALL = {"role": "assistant", "content": None, "tool_calls": TOOLS}
OPTIONS = {"players": cl.Spans(["two", "plus"]), "tokenizer": TOKENIZER, "progress": False}


def user(content):
    return {"role": "user", "content": content}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


# From the two sources, as they are or deleted, to messages and the options of the template.
CHATS = {
    "plain": lambda a, b: ([user(f"{a} {b} 2")], {}),
    "parts": lambda a, b: ([user(parts(f"{a} and", f"{b} 2"))], {}),
    "a tool's call": lambda a, b: ([user(f"{a}?"), CALL, {"role": "tool", "content": b}], {}),
    "tools": lambda a, b: ([user(f"{a} {b} 2")], {"tools": TOOLS}),
    "unfinished": lambda a, b: (
        [user(f"{a}?"), {"role": "assistant", "content": f"it {b} is"}],
        {"continue_final_message": True, "add_generation_prompt": False},
    ),
}


def logits(model, messages, tokenizer=TOKENIZER, **how):
    tokens = tokenizer.apply_chat_template(messages, return_dict=True, return_tensors="pt", **how)
    return model(**tokens).logits[0]


@pytest.mark.parametrize("form", CHATS)
def test_every_masked_chat_goes_through_the_template(form):
    model = built("CausalLM", "llama", SETTINGS)

    def score(mask):
        messages, how = CHATS[form]("two" * int(mask[0]), "plus" * int(mask[1]))
        return logits(model, messages, **{"add_generation_prompt": True} | how)[-1].log_softmax(0)[
            FOUR
        ]

    messages, how = CHATS[form]("two", "plus")
    x = {"messages": messages, "tools": TOOLS} if "tools" in how else messages
    assert_explains(cl.explain(model, x, target=FOUR, score="log_probability", **OPTIONS), score)


def test_a_saved_request_keeps_its_tools(command, tmp_path):
    model = built("CausalLM", "llama", SETTINGS)
    model.save_pretrained("model"), TOKENIZER.save_pretrained("model")
    request = {"model": "any", "messages": [user(parts("two plus"))], "tools": TOOLS}
    (tmp_path / "chat.json").write_text(json.dumps(request))
    asked = ["--target", "4", "--score", "log_probability", "--json"]
    found = json.loads(command("explain", "model", "--chat", "chat.json", *asked).out)
    own = logits(model, request["messages"], tools=TOOLS, add_generation_prompt=True)
    assert found["prediction"] == pytest.approx(own[-1].log_softmax(0)[FOUR].item(), abs=1e-4)


def test_a_reward_model_rates_the_chat_as_it_is():
    model = built("SequenceClassification", "llama", SETTINGS | {"num_labels": 1})

    def chat(mask):
        return [user("two" * int(mask[0])), {"role": "assistant", "content": "plus" * int(mask[1])}]

    assert_explains(cl.explain(model, chat([1, 1]), **OPTIONS), lambda m: logits(model, chat(m)))


def test_a_reply_has_the_tokens_that_the_template_gives_it():
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'user' %}[{{ m.content }}]"
        "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    model, chat = built("CausalLM", "llama", SETTINGS), [user("two plus")]
    steps = logits(model, [*chat, {"role": "assistant", "content": "4"}], tokenizer).log_softmax(1)
    own = steps[-4, tokenizer.convert_tokens_to_ids("Ġ")] + steps[-3, FOUR]
    for target in ("4", " 4"):
        e = cl.explain(model, chat, tokenizer=tokenizer, target=target, score="log_probability")
        assert e.prediction == pytest.approx(own.item(), abs=1e-4)


@pytest.mark.parametrize(
    "saved",
    [
        {"return_dict_in_generate": True},
        {"stop_strings": ["ab"]},
        {"do_sample": True, "num_return_sequences": 2},
        {"repetition_penalty": 5.0, "num_beams": 2},
    ],
)
def test_the_reply_is_greedy_whatever_settings_were_saved(saved):
    model, chat = built("CausalLM", "llama", SETTINGS), [user("two plus")]
    tokens = TOKENIZER.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    prompt, said = tokens["input_ids"], []
    while len(said) < 64 and said[-1:] != [2]:
        said.append(int(model(torch.tensor([prompt + said])).logits[0, -1].argmax()))
    model.generation_config = settings = transformers.GenerationConfig(eos_token_id=2, **saved)
    e = cl.explain(model, chat, **OPTIONS)
    assert e.target_name == TOKENIZER.decode([k for k in said if k != 2])
    assert model.generation_config is settings


def test_what_a_template_cannot_write_is_refused():
    model, tokenizer = built("CausalLM", "llama", SETTINGS), copy.deepcopy(TOKENIZER)
    with pytest.raises(cl.ConceptLensError, match="not text"):
        cl.explain(model, [user([*parts("two plus"), {"type": "image", "url": "a"}])], **OPTIONS)
    tokenizer.chat_template = "{{ raise_exception('Roles must alternate') }}"
    with pytest.raises(cl.ConceptLensError, match="Roles must alternate"):
        cl.explain(model, [user("two plus")], tokenizer=tokenizer)
