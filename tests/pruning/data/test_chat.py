"""Conversations are rendered as transformers renders them, and only their answers are scored."""

import json

import pyarrow
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch
import torch.nn.functional as F
from tokenizers import processors

from prunery.errors import InputError
from pruning.data.overlap import found_in
from pruning.scoring import Rows
from pruning.tasks.prepared_data import stored_rows
from pruning.training.batches import training_batches
from tests.pruning.data.networks import dense_metric, everything, prepare, prepare_whole
from tests.pruning.data.samples import byte_tokenizer, text_network
from tests.pruning.data.test_padding import NextByte, carrying, records

PLAIN = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls[0].name }}(){% endif %}|{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)
MARKED = (
    "{{ bos_token }}\n{% for m in messages %}\n  {% if m.role == 'assistant' %}\n"
    "[a]{% generation %}{{ m.content }}{% endgeneration %}|{% else %}{{ m.content }}?{% endif %}\n{% endfor %}"
)


def talk(*texts, system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + turns


TALKS = [talk("Hi", "Hello", system="Be kind"), talk("2+2", "4", "And Zoë?", " Who 好")]


def tokenizer():
    """It adds the opening token by itself, as Llama's does."""
    made = byte_tokenizer()
    made.post_processor = processors.TemplateProcessing("^ $A", special_tokens=[("^", made.token_to_id("^"))])
    return made


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return text_network(NextByte())


def chatting(model, template=PLAIN, **settings):
    return carrying(model, tokenizer(), chat_template=template, special_tokens={"bos_token": "^"}, **settings)


def shown(dataset):
    """Each row's text, with the scored tokens in braces."""
    batch, texts = everything(dataset), []
    for ids, real, scored in zip(batch.inputs[0], batch.mask, batch.answers.roll(1, 1), strict=True):
        kinds, counts = scored[real].unique_consecutive(return_counts=True)
        parts = (byte_tokenizer().decode(part.tolist()) for part in ids[real].split(counts.tolist()))
        texts.append("".join(f"{{{part}}}" if kind else part for kind, part in zip(kinds, parts, strict=True)))
    return texts


def read(network, folder, rows, **options):
    return prepare_whole(network, records(folder / "chat.jsonl", rows), **options)


@pytest.mark.parametrize("template", [PLAIN, MARKED], ids=["plain", "marked"])
def test_the_perplexity_is_that_of_the_answers_under_apply_chat_template(model, tmp_path, template):
    transformers = pytest.importorskip("transformers")
    library = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer(), bos_token="^", chat_template=template)
    losses = []
    for messages in TALKS:
        whole = library.apply_chat_template(messages, return_assistant_tokens_mask=template is MARKED)
        ids = torch.tensor(whole["input_ids"])
        scored = torch.tensor(whole.get("assistant_masks", [0] * len(ids))).bool()
        for turn in (at for at, message in enumerate(messages) if message["role"] == "assistant" and template is PLAIN):
            start = len(library.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"])
            scored[start : len(library.apply_chat_template(messages[: turn + 1])["input_ids"])] = True
        logits = model(ids[None], torch.ones_like(ids)[None])[0][0]
        losses.append(F.cross_entropy(logits[:-1], ids[1:], reduction="none")[scored[1:]])
    network = chatting(model, template, padding_side="left")
    splits = read(network, tmp_path, [{"id": at, "messages": messages} for at, messages in enumerate(TALKS)])
    assert splits.task.name == "language-modelling"
    assert dense_metric(network, splits) == pytest.approx(torch.cat(losses).mean().exp().item(), rel=1e-5)


def test_the_divergence_counts_only_the_answers_and_fine_tuning_is_told_which(model, tmp_path):
    splits = read(chatting(model), tmp_path, [{"messages": messages} for messages in TALKS])
    assert shown(splits.test) == ["^[s]Be kind|[u]Hi|[a]{Hello|}", "^[u]2+2|[a]{4|}[u]And Zoë?|[a]{ Who 好|}"]

    class Models:
        teacher = model

        def run_teacher(self, batch):
            return model(*batch.inputs)

    rows = Rows.sample(splits.train, 2, 2, None, 0)
    step = next(training_batches(rows, Models(), False, 0, 0, {}))
    batch, (dense,) = step.batch, step.teacher_outputs
    ours = torch.zeros_like(dense, requires_grad=True)
    splits.task.divergence([ours], [dense], batch).backward()
    assert torch.equal(ours.grad.abs().sum(2) > 0, everything(splits.train).answers)


PARTS = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]}
FORMS = {
    "texts": ({"completion": "Yo", "prompt": "Hi"}, "^[u]Hi|[a]{Yo|}"),
    "examples in the prompt": (
        {"prompt": talk("1", "one", "2"), "completion": talk("", "two")[1:]},
        "^[u]1|[a]one|[u]2|[a]{two|}",
    ),
    "sharegpt": (
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]},
        "^[u]Hi|[a]{Yo|}",
    ),
    "parts and a last question": ({"prompt": "Hi", "messages": talk(PARTS, "Yo", "So?")}, "^[u]Hi|[a]{Yo|}"),
    "a greeting": ({"messages": talk("", "Yo", "Hi", "So")[1:]}, "^[a]{Yo|}[u]Hi|[a]{So|}"),
    "tools": (
        {"messages": [*talk("2"), CALL, {"role": "tool", "content": "4"}, *talk("", "4")[1:]], "tools": ["<é>"]},
        '^["<é>"][u]2|[a]{add()|}[t]4|[a]{4|}',
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_conversation_is_rendered(model, tmp_path, form):
    row, expected = FORMS[form]
    assert shown(read(chatting(model), tmp_path, [row]).test) == [expected]


def test_parquet_and_csv_give_what_json_gives(model, tmp_path):
    conversations = [talk("Hi", "Yo"), [*talk("2"), CALL]]
    first = [{"tool_calls": None, **message} for message in conversations[0]]
    pyarrow.parquet.write_table(pyarrow.table({"messages": [first, conversations[1]]}), tmp_path / "a.parquet")
    cells = [json.dumps(conversations[0]), repr(conversations[1])]
    pyarrow.csv.write_csv(pyarrow.table({"id": [1, 2], "messages": cells}), tmp_path / "a.csv")
    for name in ("a.parquet", "a.csv"):
        assert shown(prepare_whole(chatting(model), tmp_path / name).test) == ["^[u]Hi|[a]{Yo|}", "^[u]2|[a]{add()|}"]


def test_generation_blocks_leave_out_the_examples_in_a_prompt(model, tmp_path):
    splits = read(chatting(model, MARKED), tmp_path, [FORMS["examples in the prompt"][0]])
    assert shown(splits.test) == ["^\n1?[a]one|2?[a]{two}|"]


def test_an_answer_that_the_template_later_rewrites_is_scored_as_it_was_written(model, tmp_path):
    forgets = "{% for m in messages %}{{ m.content if loop.last else m.content.split('#')[-1] }}|{% endfor %}"
    forgets += "{% if add_generation_prompt %}Think:{% endif %}"
    rows = [{"messages": talk(f"q{at}", "hm#A", "r", "so#B")} for at in range(10)]
    splits = prepare(chatting(model, forgets), records(tmp_path / "chat.jsonl", rows))
    first, second = shown(splits.test)[:2]
    assert (first[2:], second) == ("|{hm#A|}", first[:2] + "|A|r|{so#B|}")


def test_without_a_template_texts_are_joined_and_messages_are_refused(model, tmp_path):
    network = carrying(model, tokenizer())
    assert shown(read(network, tmp_path, [{"prompt": "1, 2,", "completion": " 3"}]).test) == ["^1, 2,{ 3}"]
    named = read(network, tmp_path, [{"q": "1+", "a": "one"}], input_columns="q", label_column="a")
    assert shown(named.test) == ["^1+{one}"]
    with pytest.raises(InputError, match="has no chat template"):
        read(network, tmp_path, [{"messages": TALKS[0]}])


def test_long_and_unanswered_conversations_are_cut_or_left_out_and_counted(model, tmp_path):
    conversations = [talk("Hi", "Yo"), talk("Hi"), talk("Hi", "a long answer"), talk("a long question", "Yo")]
    rows = [{"messages": messages} for messages in conversations]
    splits = read(chatting(model), tmp_path, rows, max_length=14)
    assert shown(splits.test) == ["^[u]Hi|[a]{Yo|}", "^[u]Hi|[a]{a lo}"]
    assert splits.test.places.tolist() == [0, 2]
    for words, line in (("no answer", 2), ("were cut", 3), ("beyond max_length", 4)):
        assert any(words in warning and f"line {line} " in warning for warning in splits.warnings)
    left = read(chatting(model, truncation_side="left"), tmp_path, rows[3:], max_length=14)
    assert shown(left.test) == ["uestion|[a]{Yo|}"]
    with pytest.raises(InputError, match="Raise max_length"):
        read(chatting(model), tmp_path, rows[3:], max_length=14)


@pytest.mark.parametrize(
    ("template", "messages", "words"),
    [
        ("{{ raise_exception('No system role') }}", TALKS[0], "line 2 of chat.jsonl: No system role"),
        ("{% if %}", TALKS[0], "chat template fails"),
        ("{{ messages.__class__.__mro__ }}", TALKS[0], "unsafe"),
        ("{{ messages.append(1) }}", TALKS[0], "unsafe"),
        ("{{ namespace(__class__=1) }}", TALKS[0], "may not hold"),
        ("{{ 'a' * (messages | length * 12000000) }}", TALKS[0], "writes more than"),
        (PLAIN, talk([{"type": "image"}], "A cat"), "line 2 of chat.jsonl has a part that is not text"),
        (PLAIN, [{"text": "Hi"}], "line 2 of chat.jsonl cannot be read"),
    ],
)
def test_a_faulty_template_or_conversation_is_named(model, tmp_path, template, messages, words):
    with pytest.raises(InputError, match=words):
        read(chatting(model, template), tmp_path, [{"messages": []}, {"messages": messages}])


def test_a_template_that_runs_away_is_stopped(model, tmp_path, monkeypatch):
    monkeypatch.setattr("pruning.data.text.templates.SECONDS", 0.1)
    endless = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
    with pytest.raises(InputError, match="does not end"):
        read(chatting(model, endless), tmp_path, [{"messages": TALKS[0]}])


def test_a_shared_system_prompt_does_not_make_a_test_row_seen(model, tmp_path):
    def conversations(name, numbers):
        return records(
            tmp_path / name, [{"messages": talk(str(n), "ok", system="Be very kind. " * 3)} for n in numbers]
        )

    prepare(chatting(model), conversations("a.jsonl", range(5)), test=conversations("b.jsonl", [7, 3, 8]))
    (folder,) = (path for path in tmp_path.iterdir() if path.is_dir())
    train, validation, test = stored_rows(folder).values()
    assert found_in(test, [train, validation], folder).tolist() == [False, True, False]
