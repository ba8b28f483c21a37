import itertools
import json
import os
import pathlib
import re
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prebatch.errors import BadRecordError, UsageError
from prebatch.report import page
from tests import tokenizing
from tests.builds import build
from tests.tokenizing import END, EOS, START, segments, sentences, unpacked, write_jsonl
from transforms import tokenising
from transforms.chat import Conversation, Template

REPOSITORY = pathlib.Path(__file__).parents[3]
ORACLE = REPOSITORY / ".cache/torch/bin/python"

# «» stand for a generation block, which each template is tried with and without.
TEMPLATES = {
    "turns": (
        "{% if tools %}{{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% if m.role == 'assistant' %}«{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call | tojson(indent=1) }}{% endfor %}{{ '<|im_end|>\\n' }}»"
        "{% else %}{{ m.content }}{{ '<|im_end|>\\n' }}{% endif %}{% endfor %}"
    ),
    "inline": (
        "{{ bos_token }}{% for m in messages %}\n  {% if m.role == 'system' %}{% continue %}{% endif %}\n"
        "{% if m.role == 'assistant' %} Bot: «{{ m.content | trim }}{{ eos_token }}»"
        "{% else %} {{ m.role | title }}: {{ m.content }}{% endif %}{% endfor %}"
    ),
    "blank lines": (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + ':\\n\\n' }}{% if m.role == 'assistant' %}"
        "«{{ m.content + '\\n\\n' }}»{% else %}{{ m.content + '\\n\\n' }}{% endif %}{% endfor %}"
    ),
}
TOKENS = {"eos_token": EOS, "bos_token": START}


def marked(template):
    return template.replace("«", "{% generation %}").replace("»", "{% endgeneration %}")


def unmarked(template):
    return re.sub("[«»]", "", template)


def chat(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


def conversation(messages, template, tools=None):
    tokenizer = tokenising.load(tokenizing.trained().encode(), "")
    return Conversation(json.dumps(messages), json.dumps(tools), Template(template, TOKENS), tokenizer)


def learnt(ids, mask):
    runs = itertools.groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
    decode = tokenizing.library().decode
    return [decode([one for one, _ in run], skip_special_tokens=False) for is_learnt, run in runs if is_learnt]


@pytest.mark.slow
def test_tokens_and_masks_are_those_of_transformers(tmp_path):
    if not any(ORACLE.parents[1].glob("lib/*/site-packages/transformers")):
        pytest.skip("needs transformers in the environment of PyTorch")
    texts = iter(sentences(200))
    rows = [{"messages": chat(*itertools.islice(texts, 2 + n % 5))} for n in range(30)]
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "é<b>", "arguments": {"a": 1}}]}
    rows += [
        {"messages": [{"role": "system", "content": "be a cat"}, *chat("the cat", "the cat", "assistant", "user")]},
        {"messages": chat(f"a {EOS} b", " 日本🙂 ", "", "\n\n𝔘x")},  # noqa: RUF001
        {"messages": [*chat("dog"), call], "tools": [{"type": "function", "function": {"name": "é"}}]},
    ]
    tokenizing.write_tokenizer(tmp_path / "tokenizer", chat_template=unmarked(TEMPLATES["turns"]), **TOKENS)
    documents = ["the cat sat on the mat and ran", f"a{EOS}"]
    asked = [str(tmp_path / "tokenizer"), {name: marked(one) for name, one in TEMPLATES.items()}, rows, documents]
    answer = subprocess.run(
        [ORACLE, "-m", "tests.chat_oracle"],
        input=json.dumps(asked),
        capture_output=True,
        text=True,
        cwd=REPOSITORY,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "USE_TORCH": "0"},
        check=False,
    )
    assert not answer.returncode, answer.stderr
    expected, with_older_tokenizers = json.loads(answer.stdout)

    assert with_older_tokenizers == [one for text in documents for one in tokenizing.own_ids(text)]
    for (name, template), form in itertools.product(TEMPLATES.items(), (marked, unmarked)):
        for row, theirs in zip(rows, expected[name], strict=True):
            ours = conversation(row["messages"], form(template), row.get("tools"))
            assert ours.ids == theirs["input_ids"]
            assert learnt(ours.ids, ours.loss_mask()) == learnt(ours.ids, theirs["assistant_masks"]), (name, form)

    input, output = write_jsonl(tmp_path / "chat.jsonl", rows), tmp_path / "out"
    build("documents", input, output, tokenizer=tmp_path / "tokenizer", sequence_length=256)
    for column, theirs in ("tokens", "input_ids"), ("loss_mask", "assistant_masks"):
        assert unpacked(output, column=column) == {f"chat:{n}": one[theirs] for n, one in enumerate(expected["turns"])}


def test_what_cannot_be_stored_is_counted(tmp_path):
    talks = {
        "good": chat("the cat", "a <dog>", "and", "the mat"),
        "same": chat("the cat", "a <dog>", "and", "the mat"),
        "long": chat("cat " * 100, "dog"),
        "unanswered": chat("cat"),
        "no content": chat("cat", None),
        "refused": chat("no", "dog"),
    }
    pq.write_table(pa.table({"key": list(talks), "talk": list(talks.values())}), tmp_path / "chat.parquet")
    refusal = "{% if messages[0].content == word %}{{ raise_exception('not that') }}{% endif %}"
    (tmp_path / "own.jinja").write_text(refusal + unmarked(TEMPLATES["turns"]))
    keys = {"messages_column": "talk", "chat_template": tmp_path / "own.jinja", "chat_variables": {"word": "no"}}
    keys |= {"tokenizer": tokenizing.write_tokenizer(tmp_path / "t"), "sequence_length": 80, "dedupe": "messages"}

    manifest = build("documents", tmp_path / "chat.parquet", output := tmp_path / "out", max_bad=2, **keys)

    split, ((ids,),) = manifest.splits["train"], segments(output).values()
    mask = unpacked(output, column="loss_mask")["good"]
    assert learnt(ids, mask) == [f"a <dog>{END}\n", f"the mat{END}\n"]
    assert split.filtered == {"duplicate": 1, "no_assistant_tokens": 1, "too_long": 1}
    assert (split.packing["tokens"]["stored"], split.packing["loss_tokens"]) == (len(ids), np.sum(mask))
    assert split.packing["tokens"]["filtered"] > len(ids) + 100
    listed = [json.loads(line) for line in (output / manifest.artifacts["quarantine"]).read_text().splitlines()]
    assert [(one["key"], one["file"]) for one in listed] == [
        (key, str(tmp_path / "chat.parquet")) for key in list(talks)[-2:]
    ]
    assert "not that" in listed[1]["reason"]
    assert "<mark>a &lt;dog&gt;&lt;|im_end|&gt;" in page.render(str(output), manifest)


def test_a_template_that_treats_the_last_turn_apart():
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}:{% if loop.last %}(thought){% endif %}{{ m.content }}"
        "<|im_end|>{% endfor %}{% if not add_generation_prompt %}{{ eos_token }}{% endif %}"
    )
    found = conversation(chat("cat", "dog", "mat", "tree"), template)
    assert learnt(found.ids, found.loss_mask()) == [f"dog{END}", f"tree{END}{EOS}"]


def test_what_follows_the_prompt_is_learnt_though_every_answer_has_it():
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% if m.role == 'assistant' %}(think){% endif %}"
        "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )
    found = conversation(chat("cat", "dog"), template)
    assert learnt(found.ids, found.loss_mask()) == [f"(think)dog{END}"]


def test_an_earlier_turn_that_ends_with_another_token_than_the_last():
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}"
        "{{ eos_token if loop.last else '<|im_end|>' }}{% endfor %}"
    )
    found = conversation(chat("cat", "dog", "mat", "tree"), template)
    assert learnt(found.ids, found.loss_mask()) == [f"dog{END}", f"tree{EOS}"]


def test_a_tools_result_is_not_learnt_where_the_call_writes_it():
    template = (
        "{% for m in messages if m.role != 'tool' %}<|im_start|>{{ m.role }}:{{ m.content }}"
        "{% for call in m.tool_calls %}(call {{ call.name }} now){% set next = messages[messages.index(m) + 1] %}"
        "{% if next and next.role == 'tool' %}<|im_start|>{{ next.content }}{% endif %}{% endfor %}"
        "<|im_end|>{% endfor %}"
    )
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "dog"}]}
    found = conversation([*chat("cat"), call, {"role": "tool", "content": "mat"}, *chat("and", "tree")], template)
    first, last = learnt(found.ids, found.loss_mask())
    assert ("(call dog now)" in first, "mat" in first, last) == (True, False, f"tree{END}")


def test_a_template_that_writes_the_date_gets_the_one_that_is_given():
    source = "{{ strftime_now('%d %b %Y') }}"
    with pytest.raises(UsageError, match=r"chat_variables\.strftime_now"):
        Template(source, {}).render([], None)
    assert Template(source, {"strftime_now": "2025-07-01"}).render([], None) == "01 Jul 2025"
    with pytest.raises(UsageError, match="must be a date"):
        Template(source, {"strftime_now": "today"})


@pytest.mark.parametrize(
    "template",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ raise_exception.__globals__['json'] }}",
        "{{ messages.append(1) }}",
        "{{ 'a' * 10**9 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    ],
)
def test_the_sandbox_stops_a_template(template):
    with pytest.raises(UsageError, match="unsafe"):
        conversation(chat("cat", "dog"), template)


@pytest.mark.parametrize(
    "messages", [[], {"role": "user"}, ["text"], [{"from": "human", "value": "a"}], chat("\ud800"), chat("\ufdd0")]
)
def test_malformed_messages(messages):
    with pytest.raises(BadRecordError):
        conversation(messages, unmarked(TEMPLATES["turns"]))
