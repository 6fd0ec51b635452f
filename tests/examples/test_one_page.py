"""The one-page examples, from their command lines to their files."""

import re
import runpy

import numpy as np
import pytest
import torch
from PIL import Image

from .support import EXAMPLES


@pytest.mark.slow
def test_whitening_few_sentence_embeddings_does_retrieval_no_harm(tmp_path, capsys):
    hub = pytest.importorskip("huggingface_hub")
    pytest.importorskip("transformers")
    example = runpy.run_path(str(EXAMPLES / "sentence_embeddings.py"))
    try:
        hub.hf_hub_download(example["MODEL"], "config.json")
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip("offline: the model is not cached and Hugging Face cannot be reached")
    corpus = tmp_path / "corpus.txt"
    corpus.write_text("\r\n\r\n".join(sorted(set(example["manual"]()), key=len)[:400]), encoding="utf-8-sig")
    example["main"]([str(corpus), "--out", str(tmp_path / "spectrum.png")])

    printed = capsys.readouterr().out
    unwhitened, exact, default = map(float, re.findall(r"recall@1 (\S+)", printed))
    assert "400 sentences span 382 of 384" in printed and default >= unwhitened > 2 * exact
    assert Image.open(tmp_path / "spectrum.png").size == (900, 525)


@pytest.mark.parametrize(("patch", "style_mode"), [(1, "RGB"), (2, "RGBA"), (1, "L")])
def test_recolouring_gives_the_styles_mean_and_covariance(tmp_path, patch, style_mode):
    random = np.random.default_rng(0)
    content = random.integers(256, size=(41, 50, 3), dtype=np.uint8)
    style = (random.uniform(size=(30, 30, 3)) @ [[40, 30, 0], [0, 30, 10], [0, 0, 60]] + 80).astype(np.uint8)
    paths = [str(tmp_path / f"{name}.png") for name in ("content", "style", "result")]
    Image.fromarray(content).save(paths[0])
    Image.fromarray(style).convert(style_mode).save(paths[1])
    runpy.run_path(str(EXAMPLES / "recolouring.py"))["main"](
        [*paths[:2], "--out", paths[2], f"--patch={patch}"]
    )

    given, wanted, found = (np.asarray(Image.open(path).convert("RGB"), float) for path in paths)
    assert found.shape == (41 - 41 % patch, 50, 3)
    assert np.corrcoef(found.sum(2).ravel(), given[: len(found)].sum(2).ravel())[0, 1] > 0.9
    wanted, found = wanted.reshape(-1, 3).T, found.reshape(-1, 3).T
    np.testing.assert_allclose(found.mean(1), wanted.mean(1), atol=0.1)
    np.testing.assert_allclose(np.cov(found), np.cov(wanted), atol=2)


def test_each_image_gets_its_own_style_differentiably():
    recolour = runpy.run_path(str(EXAMPLES / "recolouring.py"))["recolour"]
    content = torch.randn(2, 3, 6, 5, dtype=torch.float64, requires_grad=True)
    styles = (torch.randn(2, 3, 4, 4) * torch.tensor([1.0, 5.0]).view(2, 1, 1, 1) + 2).double()
    for found, style in zip(recolour(content, styles).flatten(2), styles.flatten(2), strict=True):
        torch.testing.assert_close(found.mean(1), style.mean(1))
        torch.testing.assert_close(found.cov(), style.cov(correction=0) * 30 / 29, rtol=1e-3, atol=1e-3)
    assert torch.autograd.gradcheck(recolour, (content, styles.requires_grad_()), fast_mode=True)
