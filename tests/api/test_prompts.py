"""Long prompts, weights, and prompt files."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdgraph
from sdgraph.api.prompt_editing import weighted_parts
from sdgraph.api.prompt_markup import as_markup
from sdgraph.api.prompt_syntax import weighted_chunks, weighted_text
from sdgraph.host.text import decode
from sdgraph.jobs.prompt_file import clean_lines, parse_lines
from sdgraph.models import tokenizer
from tests import oracle, reference


def prompts_in(path):
    return [line.changes.item["prompt"] for line in parse_lines(clean_lines(path), path)]


LONG = reference.facts("sd1")["prompts"]["long"]


@pytest.mark.parametrize(
    "prompt, runs",
    [
        ("a (red:1.5) fox", [("a ", 1), ("red", 1.5), (" fox", 1)]),
        ("((a)) [b]", [("a", 1.21), (" ", 1), ("b", 1 / 1.1)]),
        ("(a (b:2) c:.5)", [("a ", 0.5), ("b", 1), (" c", 0.5)]),
        (r"\(a\) 3:2) ]", [("(a) 3:2) ]", 1)]),
        ("(open", [("open", 1.1)]),
        ("a BREAK b", [("a ", 1), (None, 1), (" b", 1)]),
    ],
)
def test_weights(prompt, runs):
    assert weighted_text(prompt) == [(text, pytest.approx(weight)) for text, weight in runs]


def test_a_full_chunk_ends_at_a_near_comma_and_loses_nothing():
    chunks = [[token for token, _ in chunk] for chunk in weighted_chunks(LONG, tokenizer.encode)]
    assert len(chunks) == 2 and chunks[0][-1:] == tokenizer.encode(",")
    assert chunks[0] + chunks[1] == tokenizer.encode(LONG)


@pytest.fixture(scope="module")
def pipe(checkpoint):
    return sdgraph.load(checkpoint("sd1"), reference.config("sd1"), device="cpu", use_graph=False)


def test_only_the_plain_syntax_cuts_a_prompt(pipe, caplog):
    whole = oracle.draw_ours(pipe, LONG, steps=1)
    reference.assert_same_pictures(whole, oracle.draw_ours(pipe, LONG, steps=1, prompt_syntax="a1111"), 0, 0)
    assert "was cut" not in caplog.text
    cut = oracle.draw_ours(pipe, LONG, steps=1, prompt_syntax="plain")
    assert "was cut" in caplog.text and cut[0].tobytes() != whole[0].tobytes()


PROSE = [
    "a fox (Vulpes vulpes) in [deep] snow",
    "salt AND pepper, a BREAK in the clouds",
    "Tom AND Jerry, episode:3",
    "a poster (16:9) of a clock (10:30), film (1:1.85) (2.39:1) [12:30:45]",
    "a man (age: 25) (year:1920) (rating: 4.5) [verse: 2]",
    "the #1 fan <3 (smile :3) :) <note: none>",
    "a fox (in snow (deep)), scale:0.5",
]
MARKUP = [
    "a (red:1.3) fox, [snow]",
    "a (red: 1.3) fox BREAK snow",
    "(score_9:1.2), (year 2023:.5), (fox:2)",
    "((red)) fox",
    r"a fox \(animal\)",
    "a [fox:owl:0.5]",
    "a [fox : owl : 1]",
    "a [fox|owl]",
    "a fox AND snow:0.5",
]


@pytest.mark.parametrize("text, syntax", [*((text, "plain") for text in PROSE), *((text, "a1111") for text in MARKUP)])
def test_by_default_prose_is_plain_and_markup_is_followed(pipe, text, syntax):
    def draw(**options):
        negative = "" if "AND" in text else text
        return oracle.draw_ours(pipe, text, negative_prompt=negative, steps=2, scale=2, **options)[0].tobytes()

    assert (as_markup(text, "auto") is None) == (syntax == "plain")
    assert draw() == draw(prompt_syntax=syntax)


def test_beside_markup_a_hash_and_a_ratio_stay_words():
    ((text, weight),) = weighted_parts(as_markup("(red:1.5) #1 fan (16:9) <lora:a:1>, at 10:30", "auto"))
    assert weight == 1 and weighted_text(text) == [("red", 1.5), (" #1 fan ", 1), ("16:9", 1.1), (" , at 10:30", 1)]


def test_long_prose_keeps_its_brackets_and_its_end(pipe):
    prose, escaped = f"{LONG} (an owl)", LONG.replace("(", "\\(").replace(")", "\\)") + r" \(an owl\)"
    wanted = oracle.draw_ours(pipe, "a fox", negative_prompt=escaped, steps=2, prompt_syntax="a1111")
    reference.assert_same_pictures(oracle.draw_ours(pipe, "a fox", negative_prompt=prose, steps=2), wanted, 0, 0)


def test_a_neighbour_in_the_batch_changes_no_bit_of_a_short_prompts_picture(pipe):
    prompts = ["a fox", LONG, "a fox AND snow:0.5"]
    first = [oracle.draw_ours(pipe, prompts, steps=2, prompt_syntax=syntax)[0] for syntax in ("auto", "plain")]
    assert first[0].tobytes() == first[1].tobytes()


@pytest.mark.parametrize(
    "prompt, negative, message",
    [
        ("a fox <lora:absent:0.8>", "", "no LoRA named 'absent'"),
        ("a #1 fox <LoRA:absent>", "", "no LoRA named 'absent'"),
        ("a fox", "<lora:absent>", "from a negative prompt"),
        ("a fox <hypernet:x:1>", "", "neither a lora nor a lyco"),
        ("a fox <lora:x:1:lbw=IN>", "", "'lbw' in <lora:x:1:lbw=IN> is not supported"),
    ],
)
def test_a_tag_that_cannot_be_followed_is_an_error(pipe, prompt, negative, message):
    with pytest.raises(sdgraph.InputError, match=message):
        oracle.draw_ours(pipe, prompt, negative_prompt=negative)


@torch.no_grad()
def test_chunks_and_weights_match_embeddings_built_by_hand(checkpoint, pipe):
    stock = oracle.pipeline("sd1", checkpoint("sd1"))
    first, second, empty = (stock.encode_prompt(text, "cpu", 1, False)[0] for text in ("a red fox", "snow", ""))
    weighted = first.clone()
    weighted[:, 2] *= 1.4
    embeds = torch.cat([weighted * first.mean() / weighted.mean(), second], 1)
    theirs = oracle.draw(stock, None, prompt_embeds=embeds, negative_prompt_embeds=empty.repeat(1, 2, 1))
    reference.assert_same_pictures(oracle.draw_ours(pipe, "a (red:1.4) fox BREAK snow", prompt_syntax="a1111"), theirs)


LINES = st.lists(st.text("abc ,é€“", max_size=12).map(lambda text: f"a {text}".strip()), min_size=1, max_size=5)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])


@given(LINES, ENCODINGS, st.sampled_from(["\n", "\r\n", "\r", "\n \n", " \r\n\r\n"]), st.booleans())
def test_prompt_files_as_people_save_them(tmp_path_factory, lines, encoding, newline, ends):
    path = tmp_path_factory.mktemp("prompts") / "prompts.txt"
    path.write_bytes((newline.join(lines) + newline * ends).encode(encoding))
    assert list(prompts_in(path)) == lines


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufeff")))
def test_any_utf8_is_read_as_utf8(text):
    assert decode(text.encode()) == text


@pytest.mark.parametrize(
    "data, message",
    [
        (b"\x89PNG\r\n\x1a\nabcdefgh\0", "not a text"),
        (b"a\n" + b"x" * 10_001, "line 2"),
        ("a café".encode("utf-16-le"), "without a byte-order mark"),
        ("a café".encode("utf-16-be"), "without a byte-order mark"),
    ],
)
def test_bad_prompt_files(tmp_path, data, message):
    (tmp_path / "prompts.txt").write_bytes(data)
    with pytest.raises(sdgraph.InputError, match=message):
        list(prompts_in(tmp_path / "prompts.txt"))
