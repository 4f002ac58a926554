"""The efforts that use gradients, a file's size as the aim, and merging."""

import itertools
import re

import pytest
import torch
import transformers
from helpers.families import FAMILIES, family_file, family_model, output
from helpers.models import TEXTS, byte_level_tokenizer, edited, exact, random_ids, run_llama_cpp, tiny_model
from helpers.support import relative_error

import torch_gguf as tg
from torch_gguf.hf.calibration import compensation, corpus, fisher, openings, sampling, tuning
from torch_gguf.hf.calibration.curvature_sums import CurvatureSums
from torch_gguf.hf.calibration.divergence import divergences
from torch_gguf.hf.calibration.matmul_hooks import hooked_matmuls, matrices_of
from torch_gguf.hf.calibration.squares import add_gradient, add_square
from torch_gguf.hf.calibration.statistics import Statistics
from torch_gguf.hf.export import calibrated
from torch_gguf.hf.loading.pipeline import open_in_float32

pytestmark = pytest.mark.filterwarnings("error:.*packed form")

TEXT, IDS = "\n".join(TEXTS) * 20, random_ids(8, 32)
SHORT = {"max_position_embeddings": 64}
CAUSAL = [name for name, (kind, _) in FAMILIES.items() if kind.endswith(("CausalLM", "LMHeadModel")) or "glm5" in name]


def blurred(model):
    """With weights that no format holds exactly."""
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.mul_(0.4).add_(torch.randn_like(weight), alpha=0.03)
    return model


@pytest.fixture(scope="module")
def model():
    return blurred(tiny_model(**SHORT))


@pytest.fixture
def save(model, tmp_path):
    def run(name="out", preset="Q4_0", **options):
        return tg.save_model(model, tmp_path / f"{name}.gguf", byte_level_tokenizer(), preset, **options)

    return run


def distance(original, path, ids=IDS):
    return float(divergences(output(original, ids), output(exact(path, dtype=torch.float32), ids)).mean())


def test_each_effort_is_nearer_than_the_last_and_leaves_only_its_file(model, save, tmp_path):
    state = torch.random.get_rng_state()
    paths = [save(effort, effort=effort, calibration=TEXT) for effort in ("quick", "high", "max")]
    ids = torch.tensor(byte_level_tokenizer().encode(" ".join(reversed(TEXTS)))[:128]).view(2, 64)
    quick, high, best = (distance(model, path, ids) for path in paths)
    assert best < high < 0.7 * quick
    assert sorted(tmp_path.iterdir()) == sorted(paths) and len({path.stat().st_size for path in paths}) == 1
    assert tg.GGUFFile(paths[2]).metadata == tg.GGUFFile(paths[0]).metadata
    assert torch.equal(state, torch.random.get_rng_state()) and torch.is_grad_enabled()


def test_llama_cpp_runs_the_file(save):
    arguments = "-m", save(effort="max"), "-p", "Hello", "-n", 4, "-no-cnv", "-t", 1
    assert run_llama_cpp("llama-completion", *arguments, until=b"Hello").startswith(b"Hello")


@pytest.mark.parametrize("text", [None, "a"])
@torch.inference_mode()
def test_with_little_or_no_text_the_model_writes_its_own(model, save, text):
    assert distance(model, save(effort="high", calibration=text)) < distance(model, save("quick"))


def test_the_chunks_are_spread_over_a_long_text_and_tuning_gets_others(save):
    model, tokenizer = open_in_float32(save()), byte_level_tokenizer()
    text = " ".join(map(str, range(9000)))
    excerpts = corpus.excerpts(model.config, tokenizer, text)
    first, second = (corpus.corpus(model, tokenizer, own, turn) for turn, own in enumerate(excerpts))
    assert (first.shape, second.shape) == ((20, 64), (150, 64))
    assert len(torch.cat([first, second]).unique(dim=0)) == 170
    places = [text.find(each) for each in tokenizer.batch_decode(first) if each in text]
    assert len(places) == 13 and max(places) > 0.9 * len(text)


@pytest.mark.parametrize("chats", [True, False])
def test_the_samples_are_of_every_kind_and_follow_their_openings(save, chats):
    model, tokenizer = open_in_float32(save()), byte_level_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template if chats else None
    starts = sampling.prompts(tokenizer, model.config.vocab_size, 12)
    texts = tokenizer.batch_decode(starts)
    for kind in openings.PROSE, openings.CODE, openings.MATHEMATICS, openings.LANGUAGES, openings.TOOL_CALLS:
        assert any(text.endswith(kind[0]) for text in texts)
    assert sum(("<|im_start|>user\n" if chats else "User:") in text for text in texts) == 2
    for start, sample in zip(starts, sampling.continued(model, starts, 64), strict=True):
        kept = start if len(start) <= 48 else start[:1] + start[-47:]
        assert len(sample) == 64 and sample[: len(kept)] == kept


def test_a_chance_outlier_is_tempered_and_an_attention_sink_is_not(save):
    matrix = next(each for each in matrices_of(open_in_float32(save())) if "attn_output" in each.name)
    x, grad, sums = torch.eye(128)[[0, 1, 2, *[3] * 97]], torch.eye(64)[[0] * 100], CurvatureSums(100)
    x[1] *= 20
    grad[:3:2] *= 20
    sums.add(matrix, x, grad, None)
    columns = sums.take()[matrix.name].columns
    first, massive, chance, usual = columns.diagonal()[:4].tolist()
    assert first == pytest.approx(massive) and first > 4 * chance and chance / usual == pytest.approx(20 / 97)
    assert float(columns.trace()) == pytest.approx((3 * 400 + 97) / 100)


def test_the_statistics_of_values_count_the_errors_that_tokens_share(tmp_path):
    """Against the gradient of the stock model's weight, over a whole chunk."""
    original, ids = family_model("llama").requires_grad_(), random_ids(1, 32)
    model = exact(family_file(tmp_path, "llama")).requires_grad_(False)
    fisher.collect(model, ids, statistics := Statistics(tmp_path / "statistics", "", None), tmp_path)
    logits = original(ids).logits
    logits.backward(fisher._probe(logits.detach(), seed=0))
    gradient = original.model.layers[0].self_attn.v_proj.weight.grad
    assert relative_error(statistics.get("blk.0.attn_v.weight").columns, gradient.T @ gradient / 32) < 0.05


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "qwen3_5", "mixtral"])
def test_the_statistics_are_those_of_plain_backpropagation(tmp_path, family):
    """Against the gradients of the stock model's weights, for one token, where their square is the exact product."""
    original, ids = family_model(family).requires_grad_(), random_ids(1, 1)
    model = exact(path := family_file(tmp_path, family)).requires_grad_(False)
    fisher.collect(model, ids, statistics := Statistics(tmp_path / "statistics", "", None), tmp_path)
    logits = original(ids).logits
    logits.backward(fisher._probe(logits.detach(), seed=0))
    for weight in original.parameters():
        weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
    is_tied = "output.weight" not in tg.GGUFFile(path).tensors
    gradients = tg.load_file(tg.save_model(original, tmp_path / "gradients.gguf", torch_only=True))
    for name in {matrix.name for matrix in matrices_of(model)} - ({"token_embd.weight"} if is_tied else set()):
        (columns, rows), expected = statistics.get(name), gradients[name]
        if expected.norm() > 1e-4:  # With one token, queries and keys have none.
            stacked = expected.flatten(0, -2)
            if columns.dim() == 3:  # One token says nothing of an expert's correlations.
                assert relative_error(columns, expected.square().sum(1).diag_embed()) < 0.1
            else:
                assert relative_error(columns, stacked.T @ stacked) < 0.05
            assert relative_error(rows, stacked @ stacked.T if rows.dim() == 2 else stacked.square().sum(1)) < 0.05


@pytest.mark.parametrize("size", [1e-10, 1, 1e10])
def test_wide_sums_are_near_the_exact_ones_and_positive_semidefinite(size):
    torch.manual_seed(0)
    x, sums = (torch.randn(64, 1100) + 30 * torch.randn(1100)) * torch.logspace(-3, 3, 1100), torch.zeros(1100, 1100)
    x[5] *= 1000  # an attention sink
    x[:, 7] = 0
    add_square(sums, kept := x * size)
    assert torch.equal(kept, x * size) and not sums[7].any()
    norms = (x * size).double().norm(dim=0).clamp_min(1e-30)
    found, expected = (each.double() / norms / norms[:, None] for each in (sums, kept.double().T @ kept.double()))
    assert (found - expected).tril().abs().max() < 1 / 254 and torch.linalg.eigvalsh(found).min() > -1e-4


@pytest.mark.parametrize("tokens, width", [(64, 1100), (63, 1100), (64, 96)])
def test_a_weights_gradient_is_near_the_exact_one_in_every_column(tokens, width):
    torch.manual_seed(0)
    grad, x = 1e-8 * torch.randn(tokens, 40), torch.randn(tokens, width) * torch.logspace(-6, 6, width)
    add_gradient(sums := (expected := grad.T @ x).clone(), grad, x)
    assert ((sums - 2 * expected).norm(dim=0) / expected.norm(dim=0)).max() < 0.02


def test_the_probe_has_the_covariance_of_the_labels():
    logits = torch.tensor([2.0, 0, -1, 1])
    noise, p = fisher._probe(logits.expand(100_000, 4), seed=1), logits.softmax(0)
    assert relative_error(noise.T @ noise / len(noise), p.diag() - p.outer(p)) < 0.01


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_the_gradient_of_the_scales_predicts_the_change(tmp_path, family):
    student = exact(family_file(tmp_path, family)).requires_grad_(False)
    matrix = next(each for each in matrices_of(student) if "blk.1.ffn_down" in each.name)
    scales, direction = tuning._Scales(matrix), torch.randn(*IDS.shape, 448, generator=torch.Generator().manual_seed(0))
    with hooked_matmuls([matrix], lambda _, *product: scales.add_gradient(*product)):
        (before := (student(IDS).logits * direction).sum()).backward()
    scales.change += 0.01 * scales.change.grad.sign()
    scales.write()
    change = float((output(student, IDS) * direction).sum() - before)
    assert change == pytest.approx(float((scales.change * scales.change.grad).sum()), rel=0.1)


SAMPLED = ("mixtral", "gpt2", "gemma4")


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=() if f in SAMPLED else pytest.mark.exhaustive) for f in CAUSAL]
)
@pytest.mark.slow
def test_each_family(tmp_path, family, monkeypatch):
    monkeypatch.setattr(corpus, "CONTEXT", 64)
    model = blurred(family_model(family))
    options = {"preset": "Q4_0", "torch_only": True}
    quick, best = (tg.save_model(model, tmp_path / f"{e}.gguf", effort=e, **options) for e in ("quick", "max"))
    assert distance(model, best) < 1.1 * distance(model, quick)  # A random model may have no correlations to use.
    ours, plain = tg.load_file(best), tg.load_file(quick)
    packed = [name for name, tensor in plain.items() if isinstance(tensor, tg.GGUFTensor)]
    unseen = [name for name in packed if torch.equal(ours[name].blocks, plain[name].blocks)]
    unused = r"|blk\.[23]\.attn_[kv]\." if family == "gemma3n" else ""  # Those layers share another's keys.
    assert all(
        re.search(f"ssm_dt|indexer|attn_[kv]_b|attn_output_a|position|per_layer_token{unused}", n) for n in unseen
    )


def test_an_expert_that_no_token_chose_is_rounded_plainly(tmp_path):
    model = blurred(family_model("gpt_oss", **SHORT))
    for layer in model.model.layers:
        layer.mlp.router.bias[0] = -1e4
    paths = [
        tg.save_model(model, tmp_path / f"{e}.gguf", None, e[1], effort=e[0])
        for e in [("quick", "F32"), ("max", "Q4_0")]
    ]
    dense, ours = (tg.load_file(path)["blk.0.ffn_down_exps.weight"][0] for path in paths)
    assert relative_error(ours.dequantize(), dense) < 1.02 * relative_error(
        tg.quantize(dense, "Q4_0").dequantize(), dense
    )


@pytest.mark.filterwarnings("ignore:.*quantized already")
def test_a_file_with_fused_tensors_keeps_them(model, save, tmp_path):
    tensors = tg.load_file(path := save("fine", "Q8_0"))
    parts = [f"blk.0.attn_{part}.weight" for part in "qkv"]
    fused = dict.fromkeys(parts) | {"blk.0.attn_qkv.weight": torch.cat([tensors[part] for part in parts])}
    source = exact(edited(path, {}, fused))
    quick, best = (tg.save_model(source, tmp_path / f"{e}.gguf", preset="Q4_0", effort=e) for e in ("quick", "max"))
    assert "blk.0.attn_qkv.weight" in tg.GGUFFile(best).tensors and distance(model, best) < distance(model, quick)


@pytest.mark.parametrize("effort", ["quick", "high"])
def test_a_size_is_met_and_spent_better_than_by_a_preset(model, save, effort):
    preset = save("preset", "Q5_0", effort=effort)
    sized = save(size=preset.stat().st_size, effort=effort)
    assert 0.98 * preset.stat().st_size < sized.stat().st_size <= preset.stat().st_size
    assert distance(model, sized) < distance(model, preset)


@pytest.mark.parametrize("outlier, pinned, block", [(0, {}, 256), (500, {}, 32), (500, {"token_embd": "Q6_K"}, 256)])
def test_a_head_with_a_huge_input_gets_small_blocks(tmp_path, monkeypatch, outlier, pinned, block):
    """llama.cpp rounds the input of a K-quant in blocks of 256, each with one scale."""
    monkeypatch.setattr(corpus, "_MOST_TOKENS", 128)
    config = transformers.GPT2Config(vocab_size=64, n_positions=64, n_embd=256, n_layer=1, n_head=4, n_inner=256)
    model = transformers.GPT2LMHeadModel(config).requires_grad_(False).eval()
    model.transformer.wte.weight.mul_(3)[:, 0], model.transformer.ln_f.bias[0] = 0, outlier
    options = {"preset": "Q4_K_M", "formats": pinned, "torch_only": True}
    quick, high = (tg.save_model(model, tmp_path / f"{e}.gguf", effort=e, **options) for e in ("quick", "high"))
    assert tg.GGUFFile(high).tensors["token_embd.weight"].format.block_size == block
    assert high.stat().st_size <= quick.stat().st_size


def test_a_size_respects_overrides_and_names_the_least(save, tmp_path):
    with pytest.raises(ValueError, match="the smallest file") as refusal:
        save(size=1000, formats={"attn_v": "F16"})
    assert not list(tmp_path.iterdir())
    least = int(re.search(r"takes ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    assert (path := save(size=least, formats={"attn_v": "F16"})).stat().st_size == least
    assert tg.GGUFFile(path).tensors["blk.0.attn_v.weight"].format.name == "F16"
    assert {info.format.name for info in tg.GGUFFile(save(size=10**9)).tensors.values()} == {"F32"}


def test_statistics_are_reused_and_only_for_their_model_and_text(save, tmp_path, monkeypatch):
    options = {"effort": "high", "statistics": tmp_path / "statistics"}
    first = save("first", calibration=TEXT, **options).read_bytes()
    monkeypatch.setattr(fisher, "collect", None)
    assert save(**options).read_bytes() == first
    with pytest.raises(ValueError, match="another text"):
        save(calibration="other", **options)
    with pytest.raises(ValueError, match="another model"):
        tg.save_model(tiny_model(**SHORT), tmp_path / "other.gguf", preset="Q4_0", **options)
    with pytest.raises(ValueError, match="other files"):
        save("new", effort="high", statistics=tmp_path)
    (tmp_path / "statistics/1.safetensors").write_bytes(b"cut")
    with pytest.raises(ValueError, match=r"1\.safetensors is damaged"):
        save(**options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "module, step, calls",
    [
        (fisher, "_through_a_layer", 24),
        (calibrated, "_with_admm", 9),
        (compensation, "_corrected", 1),
        (tuning, "_backpropagate", 17),
    ],
)
def test_an_interrupted_run_resumes_to_the_same_bytes(save, tmp_path, monkeypatch, module, step, calls):
    real, count, stop = getattr(module, step), itertools.count(), None

    def counted(*arguments):
        if next(count) == stop:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(module, step, counted)
    whole = save("whole", "Q2_0", effort="max", calibration=TEXT)
    total, count, stop = next(count), itertools.count(), calls
    with pytest.raises(KeyboardInterrupt):
        save("out", "Q2_0", effort="max", calibration=TEXT)
    count, stop = itertools.count(), None
    assert (path := save("out", "Q2_0", effort="max", calibration=TEXT)).read_bytes() == whole.read_bytes()
    assert next(count) <= total - calls * 0.8 and sorted(tmp_path.iterdir()) == [path, whole]


def test_what_another_run_left_is_not_used(save, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(calibrated, "compensate", lambda *_: 1 / 0)
        save(effort="max", calibration="other words")
    assert save(effort="high", calibration=TEXT).read_bytes() == save("b", effort="high", calibration=TEXT).read_bytes()


@pytest.mark.parametrize(
    "cause, options",
    {
        "unknown effort": {"effort": "best"},
        "is empty": {"effort": "high", "calibration": " \n"},
        "size must be": {"size": "90M"},
        "serves only the quick": {"effort": "high", "importance": tg.Importance()},
    }.items(),
)
def test_bad_arguments(save, cause, options):
    with pytest.raises(ValueError, match=cause):
        save(**options)


def test_models_that_cannot_be_calibrated(tmp_path):
    broken = tiny_model(**SHORT)
    broken.model.norm.weight.fill_(3e38)
    for cause, model, tokenizer in [
        ("no causal model", family_model("bert"), byte_level_tokenizer()),
        ("needs the model's tokenizer", broken, None),
        ("NaN or infinity", broken, byte_level_tokenizer()),
    ]:
        with pytest.raises(ValueError, match=cause):
            tg.save_model(model, tmp_path / "a.gguf", tokenizer, "Q4_0", effort="high", calibration=TEXT)
    assert not list(tmp_path.iterdir())
