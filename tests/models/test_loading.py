"""Checkpoints and yamls as people have them, good and bad."""

import collections
import io
import os
import pickle
import random
import zipfile

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save, save_file

import sdgraph
from sdgraph.bench import seeded
from sdgraph.formats.config import read_config
from sdgraph.host.paths import bundled
from sdgraph.models.checkpoint import read_weights
from sdgraph.models.filling import Dtypes
from sdgraph.models.infer import identify, infer_spec
from sdgraph.models.loader import assemble
from sdgraph.models.text_encoder import layers_used
from tests import reference, seeded_weights

YAML = reference.config("sd2-v").read_text()
TENSORS = {"a": torch.arange(6.0).reshape(2, 3), "b": torch.ones(3, dtype=torch.float64), "c": torch.ones(2).bfloat16()}


def build(weights, name, spec="yaml"):
    spec = read_config(reference.config(name)) if spec == "yaml" else spec
    return assemble(weights, reference.FOLDER / "model.ckpt", spec, lambda spec: Dtypes(), None)


def parameters(model):
    return [p for part in (model.unet, model.vae, *model.text_encoders) for p in (*part.parameters(), *part.buffers())]


def manifest(name):
    rows = seeded_weights.read_manifest(reference.FOLDER / "manifests" / f"{name}.tsv")
    return {key: torch.empty(shape, device="meta") for key, shape, _ in rows if "." in key and "sigmas" not in key}


def without(weights, *parts):
    return {key: value for key, value in weights.items() if not any(part in key for part in parts)}


@pytest.mark.parametrize(
    "name, config, pruned",
    [
        ("sd1", "v1-inference.yaml", ["position_ids"]),
        ("sd2", "v2-inference-v.yaml", ["resblocks.23.", "text_projection", "logit_scale"]),
        ("sd2-inpaint", "v2-inpainting-inference.yaml", []),
        ("sdxl-base", "sd_xl_base.yaml", ["encoder.layers.11.", "final_layer_norm"]),
    ],
)
def test_full_size_layouts_load_whole_or_pruned_and_their_shapes_give_the_yaml(name, config, pruned):
    weights, spec = without(manifest(name), *pruned), read_config(bundled("configs", f"stable-diffusion/{config}"))
    assert infer_spec(weights, identify(weights, name), name) == spec
    used = [encoder.used for encoder in build(weights, name, spec).text_encoders]
    assert used == {"sd1": [12], "sdxl": [11, 31], "sd2": [23]}[spec.family]


@pytest.mark.parametrize("name, published", [("sd15", "sd1"), ("sd21", "sd2"), ("sdxl", "sdxl-base")])
def test_seeded_models_have_the_published_keys_and_shapes(name, published):
    shapes = seeded.shapes(read_config(seeded.config_of(name)), seeded.MODELS[name][1])
    real = without(manifest(published), "position_ids", "logit_scale", "cond_stage_model.model.text_projection")
    assert shapes == {key: tuple(tensor.shape) for key, tensor in real.items()}


def test_key_variations_give_the_same_weights(checkpoint):
    weights = read_weights(checkpoint("sd1"))
    varied = {key.replace("text_model.", ""): value for key, value in weights.items() if "." in key}
    varied |= {"cond_stage_model.transformer.embeddings.position_ids": torch.rand(1, 77), "logvar": torch.zeros(1000)}
    varied |= {"model_ema." + key[6:].replace(".", ""): -value for key, value in weights.items() if "diffusion_" in key}
    clean, other = build(weights, "sd1"), build(varied, "sd1")
    assert all(map(torch.equal, parameters(clean), parameters(other)))
    assert other.alphas_cumprod == pytest.approx(clean.alphas_cumprod, rel=1e-6)


def test_weights_are_not_copied(checkpoint):
    weights = read_weights(checkpoint("sd2-v"))
    stored = {tensor.untyped_storage().data_ptr() for tensor in weights.values()}
    model = build(weights, "sd2-v")
    assert all(p.untyped_storage().data_ptr() in stored for p in parameters(model) if isinstance(p, torch.nn.Parameter))


@pytest.mark.parametrize(
    "key", ["out.2.bias", "decoder.mid.attn_1.q.weight", "resblocks.1.attn.in_proj_bias", "token_embedding", "ln_final"]
)
def test_a_missing_weight_is_an_error(checkpoint, key):
    with pytest.raises(sdgraph.InputError, match=f"missing.*{key}"):
        build(without(read_weights(checkpoint("sd2-v")), key), "sd2-v")


@pytest.mark.parametrize(
    "old, new",
    [("model_channels: 64", "model_channels: 128"), ("context_dim: 128", "context_dim: 64"), ("[2, 1]", "[2]")],
)
def test_a_yaml_for_another_model_is_refused(checkpoint, tmp_path, old, new):
    (tmp_path / "other.yaml").write_text(YAML.replace(old, new))
    with pytest.raises(sdgraph.InputError, match="--config"):
        sdgraph.load(checkpoint("sd2-v"), tmp_path / "other.yaml")


def test_a_yaml_for_another_family_is_refused(checkpoint):
    with pytest.raises(sdgraph.InputError, match="SD 2.x checkpoint, but the yaml describes SD 1.x"):
        sdgraph.load(checkpoint("sd2-v"), reference.config("sd1"))


def test_without_a_config_a_yaml_beside_the_file_is_used_else_the_shapes(checkpoint, tmp_path):
    (tmp_path / "m.ckpt").symlink_to(checkpoint("sd2-v"))  # safetensors, whatever the name says
    with pytest.raises(sdgraph.InputError, match="doesn't say.*v2-inference-v.yaml.*v2-inference.yaml"):
        sdgraph.load(tmp_path / "m.ckpt")
    save_file(reference.state_dict("sd2-v"), tmp_path / "marked", {"modelspec.prediction_type": "v"})
    assert sdgraph.load(tmp_path / "marked")._model.spec == read_config(reference.config("sd2-v"))
    (tmp_path / "m.yaml").write_text(reference.config("sd2-eps").read_text())
    assert sdgraph.load(tmp_path / "m.ckpt")._model.spec.prediction == "eps"
    assert sdgraph.load(checkpoint("sdxl"))._model.spec.size_embedding_dim == 32


def test_markers_change_or_refuse_the_prediction(checkpoint):
    weights = read_weights(checkpoint("sdxl"))
    assert build(weights | {"v_pred": torch.zeros(0)}, "sdxl").spec.prediction == "v"
    with pytest.raises(sdgraph.InputError, match="edm_vpred"):
        build(weights | {"edm_vpred.sigma_max": torch.zeros(0)}, "sdxl")


def load_marked(tmp_path, name, header, config=None, keys=None):
    save_file(reference.state_dict(name) | (keys or {}), tmp_path / "marked", header)
    return sdgraph.load(tmp_path / "marked", config and reference.config(config), use_graph=False)._model.spec


@pytest.mark.parametrize(
    "name, header, prediction, zero_snr",
    [
        ("sdxl", {"modelspec.prediction_type": "v", "ss_zero_terminal_snr": "True"}, "v", True),
        ("sd1", {"ss_v_parameterization": "True", "ss_zero_terminal_snr": "False"}, "v", False),
        ("sd2-v", {"modelspec.prediction_type": "epsilon"}, "eps", False),
        ("sd2-v", {"modelspec.architecture": "stable-diffusion-v2-768-v"}, "v", False),
    ],
)
def test_marks_in_the_header_are_read(tmp_path, name, header, prediction, zero_snr):
    spec = load_marked(tmp_path, name, header)
    assert (spec.prediction, spec.zero_snr) == (prediction, zero_snr)


@pytest.mark.parametrize("name, mark", [("sd1", "v"), ("sd2-eps", "v"), ("sd2-v", "epsilon"), ("sdxl", "v")])
def test_a_yaml_that_contradicts_the_header_is_refused(tmp_path, name, mark):
    with pytest.raises(sdgraph.InputError, match="is marked as an? .*-prediction model, but the yaml says"):
        load_marked(tmp_path, name, {"modelspec.prediction_type": mark}, name)


def test_a_v_pred_key_outranks_the_header_and_an_unknown_mark_is_refused(tmp_path):
    header, keys = {"modelspec.prediction_type": "epsilon"}, {"v_pred": torch.zeros(0)}
    assert load_marked(tmp_path, "sd1", header, "sd1", keys).prediction == "v"
    with pytest.raises(sdgraph.InputError, match="predicting 'flow'"):
        load_marked(tmp_path, "sd1", {"modelspec.prediction_type": "flow"})


def test_a_trained_models_behaviour_settles_a_wrong_header(tmp_path):
    save_file(
        read_weights(bundled("ckpt", "demo.safetensors")), tmp_path / "m", {"modelspec.prediction_type": "epsilon"}
    )
    assert sdgraph.load(tmp_path / "m", bundled("configs", "demo.yaml"))._model.spec.prediction == "v"
    with pytest.raises(sdgraph.InputError, match="looks like a v-prediction model, but its header says eps"):
        sdgraph.load(tmp_path / "m")


def test_clip_skip_counts_from_the_last_layer():
    one, two = (read_config(reference.config(name)).text[0] for name in ("sd1", "sd2-v"))
    assert [layers_used(one, 12, skip) for skip in (None, 1, 2)] == [12, 12, 11]
    assert [layers_used(two, stored, skip) for stored in (23, 24) for skip in (None, 3)] == [23, 22, 23, 22]
    with pytest.raises(sdgraph.InputError, match="from 1 to 12"):
        layers_used(one, 12, 13)


class Settings(dict):
    pass


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("name", ["m.ckpt", "m.safetensors"])
def test_a_checkpoint_never_runs_code(tmp_path, zipped, name):
    extras = {"hook": MakesAFolder(tmp_path / "ran"), "callbacks": {Settings: Settings(a=collections.deque([1]))}}
    content = {"state_dict": collections.OrderedDict(TENSORS), **extras}
    torch.save(content, tmp_path / name, _use_new_zipfile_serialization=zipped)
    loaded = read_weights(tmp_path / name)
    assert loaded.keys() == TENSORS.keys() and all(torch.equal(loaded[key], TENSORS[key]) for key in TENSORS)
    assert not (tmp_path / "ran").exists()


def as_ckpt(content):
    torch.save(content, data := io.BytesIO())
    return data.getvalue()


def as_zip():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("model.ckpt", "x")
    return data.getvalue()


BAD_FILES = {
    "is empty": b"",
    "HTML page": b"\n<!DOCTYPE html><html></html>",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5214865159\n",
    "truncated or damaged": as_ckpt(TENSORS)[:-40],
    "truncated: it has": save(TENSORS)[:-4],
    "unpack it": as_zip(),
    "neither": pickle.dumps([1]),
    "no state dict": as_ckpt([1]),
    "--lora": save({"lora_unet_mid.lora_up.weight": torch.ones(1)}),
    "--vae": as_ckpt({"state_dict": {"decoder.conv_in.weight": torch.ones(1)}}),
    "model_index.json": as_ckpt({"down_blocks.0.weight": torch.ones(1)}),
    "part of a transformer model": save({"model.diffusion_model.double_blocks.0.weight": torch.ones(1)}),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_named_for_what_it_is(tmp_path, message):
    (tmp_path / "model.ckpt").write_bytes(BAD_FILES[message])
    with pytest.raises(sdgraph.InputError, match=message):
        sdgraph.load(tmp_path / "model.ckpt")


@pytest.mark.parametrize("whole", [save(TENSORS), as_ckpt(TENSORS)], ids=["safetensors", "ckpt"])
def test_damage_anywhere_gives_tensors_or_an_input_error(tmp_path, whole):
    rng, refused = random.Random(0), 0
    for number in range(150):
        data = bytearray(whole[: rng.randrange(len(whole))] if number % 3 == 0 else whole)
        for _ in range(rng.randrange(4) * bool(data)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        (path := tmp_path / str(number)).write_bytes(data)
        try:
            assert all(isinstance(tensor, torch.Tensor) for tensor in read_weights(path).values())
        except sdgraph.InputError:
            refused += 1
    assert refused >= 50


def test_half_files_compute_in_float32_on_a_cpu(tmp_path):
    save_file(reference.state_dict("sd2-v", half=True), tmp_path / "half.safetensors")
    pipe = sdgraph.load(tmp_path / "half.safetensors", reference.config("sd2-v"), device="cpu", use_graph=False)
    case = reference.case("sd2-v", "ddim")
    reference.assert_same_pictures(pipe(**reference.options("sd2-v", case)), reference.pictures("sd2-v", case), 0.2, 3)
    assert {p.dtype for p in parameters(pipe._model)} == {torch.float32}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_yamls_as_people_save_them(tmp_path, encoding, newline):
    text = "# café\n\n" + YAML.replace("0.00085", "85e-5").replace("timesteps: 1000", 'timesteps: "1000"').rstrip()
    (tmp_path / "m.yaml").write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_config(tmp_path / "m.yaml") == read_config(reference.config("sd2-v"))


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(30))
BAD_YAMLS = [
    (YAML.replace("FrozenOpenCLIPEmbedder", "BERTEmbedder"), "BERTEmbedder.* is not supported"),
    (YAML.replace("ddpm.LatentDiffusion", "ddpm.LatentUpscaleDiffusion"), "is not supported"),
    (YAML.replace("ldm.models.diffusion.ddpm.LatentDiffusion", "os.system"), "system is not supported"),
    (YAML.replace("model_channels: 64", "model_channels: many"), "unet_config.params.model_channels must be"),
    (YAML.replace("0.18215", "${oc.env:HOME}"), "scale_factor must be"),
    ("a: !!python/object/apply:os.getcwd []", "not a valid yaml"),
    ("model: [", "not a valid yaml"),
    ("", "has no model"),
    ("a: " + "[" * 40 + "]" * 40, "limits"),
    (ALIASES, "limits"),
    ("a: &a [*a]", "limits"),
    ("# x\n" * 300_000, "1 MB"),
]


@pytest.mark.parametrize("text, message", BAD_YAMLS, ids=range(len(BAD_YAMLS)))
def test_a_bad_yaml_gets_a_reason(tmp_path, text, message):
    (tmp_path / "m.yaml").write_text(text)
    with pytest.raises(sdgraph.InputError, match=message):
        read_config(tmp_path / "m.yaml")


JUNK = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)


@given(st.sampled_from(["sd1", "sdxl"]), st.randoms(), JUNK | st.lists(JUNK, max_size=3) | st.just({"a": 1}))
def test_any_value_anywhere_in_a_yaml_gives_a_spec_or_an_input_error(tmp_path_factory, name, rng, junk):
    data = yaml.safe_load(reference.config(name).read_text())
    places, pending = [], [data]
    while pending:
        holder = pending.pop()
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            pending += [holder[key]] if isinstance(holder[key], (dict, list)) else []
    holder, key = rng.choice(places)
    holder[key] = junk
    (path := tmp_path_factory.mktemp("yaml") / "m.yaml").write_text(yaml.safe_dump(data))
    try:
        assert read_config(path).family == name
    except sdgraph.InputError as error:
        assert str(path) in str(error)
