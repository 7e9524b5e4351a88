"""A1111's tags, comments, edits and AND; and prompts of different lengths."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import sdgraph
from sdgraph.api.prompt_editing import EditedPrompt, Timeline, plain_words, weighted_parts
from sdgraph.api.prompt_syntax import weighted_text
from sdgraph.api.prompt_tags import lora_tags, without_tags
from sdgraph.formats.lora_folder import LoraFolders, tag_names
from tests import oracle
from tests.oracle import draw
from tests.reference import assert_same_pictures


@pytest.mark.parametrize(
    "prompt, steps",
    [
        ("x [y:2]", ["x ", "x ", "x y", "x y"]),
        ("[x::.25] z", ["x z", " z", " z", " z"]),
        ("[x : y : 1]", ["x ", " y ", " y ", " y "]),
        ("[x:[y:z:2]:1]", ["x", "y", "z", "z"]),
        ("[(x:2):3]", ["", "", "", "(x:2)"]),
        ("[x|(y:1.1)|]", ["x", "(y:1.1)", "", "x"]),
        ("[x:y:0] [x:y:1.0]", ["y x"] * 4),
        ("((x][:y [z:3]", ["((x][:y "] * 3 + ["((x][:y z"]),
        (r"[x] \[y:2\] [x:y:z] [open", [r"[x] \[y:2\] [x:y:z] [open"] * 4),
    ],
)
def test_edits_by_step(prompt, steps):
    assert EditedPrompt(prompt).texts(5, Timeline(4)) == steps[:1] + steps


def test_a_hires_pass_counts_on():
    texts = EditedPrompt("[a:b:.5] [c:d:1.5] [e:f:11]").texts(5, Timeline(4, steps_before=10))
    assert texts[1:] == ["b c e", "b c f", "b d f", "b d f"]


def test_parts_and_comments():
    assert weighted_parts("a: 1.5 AND BAND <lora:x:2> # no AND\nAND c :-.5") == [
        ("a", 1.5),
        (" BAND  \n", 1),
        (" c ", -0.5),
    ]


@given(st.lists(st.sampled_from([*"[]():|\\<>#. 1x", "AND ", "BREAK", "<lora:"]), max_size=25).map("".join))
def test_any_prompt_is_read_or_refused(prompt):
    try:
        for syntax in ("auto", "a1111"):
            assert len(plain_words(prompt, syntax, "FluxPipeline")) <= len(prompt)
    except sdgraph.InputError as error:
        assert any(words in str(error) for words in ("out of range", "limit", "can't follow"))


@pytest.mark.parametrize("piece", ["1", "(", "[a:", "<a:", " "])
def test_far_more_than_the_longest_prompt_is_read(piece):
    """Quadratic work would never end."""
    prompt = "[:" + piece * 200_000
    ((text, _),) = weighted_parts(prompt + "x")
    (text,) = EditedPrompt(text).texts(1, Timeline(1))
    try:
        assert weighted_text(text)[-1][0].endswith("x")
    except sdgraph.InputError as error:
        assert piece == "(" and "out of range" in str(error)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loras")
    (folder / "styles").mkdir()
    (folder / "styles" / "back").symlink_to(folder)
    save_file({}, folder / "styles" / "ink v2.safetensors", {"ss_output_name": "trained_ink"})
    return LoraFolders([folder])


@pytest.mark.parametrize(
    "tag, wanted",
    [
        ("<lora:ink v2>", (1, 1, None)),
        ("<lyco:styles/ink v2:0.5>", (0.5, 0.5, None)),
        ("<lora:trained_ink:0.5:0.9>", (0.9, 0.5, None)),
        (r"<lora:styles\ink v2.safetensors:1:-1:4>", (-1, 1, 4)),
        ("<lora:ink v2:unet=0.3:dyn=2:te=0>", (0.3, 0, 2)),
    ],
)
def test_lora_tags(folders, tag, wanted):
    (lora,) = lora_tags(f"a {tag} fox # <lora:absent>", "", folders)
    assert (lora.path.name, *lora[1:]) == ("ink v2.safetensors", *wanted)
    assert without_tags(f"a {tag} fox") == "a  fox"


def test_a_lora_name_that_several_files_share_is_refused_with_names_that_choose_one(tmp_path):
    files = {"sd1/ink": "sd1/ink.safetensors", "sdxl/ink.pt": "sdxl/ink.pt", "sdxl/ink.ckpt": "sdxl/ink.ckpt"}
    files |= {"oil.safetensors": "oil.safetensors", "old/oil": "old/oil.safetensors", "chalk": "old/chalk.safetensors"}
    paths = {name: tmp_path / file for name, file in files.items()}
    for path in paths.values():
        path.parent.mkdir(exist_ok=True)
        save_file({}, path, {"ss_output_name": "trained"} if path.stem == "oil" else None)
    assert tag_names(tmp_path, list(paths.values())) == {path: name for name, path in paths.items()}
    (tmp_path / "sd1" / "chalk.safetensors").symlink_to(paths["chalk"])  # the same file isn't a second candidate
    folders = LoraFolders([tmp_path])
    for name, path in (paths | {"oil": paths["oil.safetensors"]}).items():
        assert lora_tags(f"<lora:{name}>", "", folders)[0].path == path
    for name, choices in (
        ("ink", "sd1/ink, sdxl/ink.ckpt, sdxl/ink.pt"),
        ("sdxl/ink", "sdxl/ink.ckpt, sdxl/ink.pt"),
        ("trained", "oil.safetensors, old/oil"),
    ):
        with pytest.raises(sdgraph.InputError, match=f"more than one LoRA is named '{name}'; choose from: {choices}$"):
            lora_tags(f"<lora:{name}>", "", folders, lenient=True)


def test_what_is_not_supported_is_announced_and_not_drawn(folders, caplog):
    prompt = "a <hypernet:x:1><lora:ink v2:1:lbw=MIDD>"
    assert len(lora_tags(prompt, "<lora:ink v2>", folders, lenient=True)) == 1 and without_tags(prompt) == "a "
    assert all(words in caplog.text for words in ("<hypernet:x:1>", "'lbw'", "negative prompt"))
    with pytest.raises(sdgraph.InputError, match="must be <lora:name>"):
        lora_tags("<lora:ink v2:much>", "", folders)


@pytest.fixture(scope="module")
def pipe(checkpoint):
    return oracle.load_ours(checkpoint)


@pytest.fixture(scope="module")
def stock(checkpoint):
    return oracle.pipeline("sd1", checkpoint("sd1"))


def draw_a1111(pipe, prompt, **options):
    return oracle.draw_ours(pipe, prompt, prompt_syntax="a1111", **options)


def embedded(stock, *chunks):
    return torch.cat([stock.encode_prompt(chunk, "cpu", 1, False)[0] for chunk in chunks], 1).detach()


def test_edits_match_embeddings_swapped_between_steps(pipe, stock):
    later = [("dull", "a fox"), ("dull", "a owl"), ("", "a fox"), ("", "")]

    def swap(pipeline, step, *_):
        return {"prompt_embeds": torch.cat([embedded(stock, text) for text in later[step]])}

    theirs = draw(stock, "a fox", negative_prompt="dull", callback_on_step_end=swap)
    assert_same_pictures(draw_a1111(pipe, "a [fox|owl]", negative_prompt="[dull::2]"), theirs)


def test_and_adds_each_parts_guidance(pipe, stock):
    forward, other = stock.unet.forward, embedded(stock, "snow")

    def composed(x, timestep, **options):
        (out,) = forward(x, timestep, **options)
        (second,) = forward(x[:1], timestep, **options | {"encoder_hidden_states": other})
        return (torch.cat([out[:1], out[1:] + 0.5 * (second - out[:1])]),)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stock.unet, "forward", composed)
        theirs = draw(stock, "a fox")
    assert_same_pictures(draw_a1111(pipe, ["a fox AND snow:0.5", "a fox"]), theirs + draw(stock, "a fox", seed=43))


def test_prompts_of_different_lengths_share_a_batch_as_long_as_the_longest(pipe, stock):
    prompts, negative, shapes = ["a BREAK b BREAK c", "d"], "e BREAK f", []
    attention = pipe._model.unet.mid_block.attentions[0].transformer_blocks[0].attn2
    with attention.to_k.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape[:2])):
        ours = draw_a1111(pipe, prompts, negative_prompt=negative)
    assert shapes == [(4, 3 * 77)] * 4
    theirs = [
        draw(
            stock, None, seed=seed, prompt_embeds=embedded(stock, *text), negative_prompt_embeds=embedded(stock, *other)
        )
        for seed, text, other in ((42, "abcabc", "efefef"), (43, "dd", "ef"))
    ]
    assert_same_pictures(ours, [picture for (picture,) in theirs])
